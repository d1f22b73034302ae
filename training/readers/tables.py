"""Rows of cells, from a CSV or a sheet, as records: finds the header and names the cells under it."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

from .mapping import Mapping
from .names import KNOWN, RAW, plain
from .records import BadRow, Notes, Records

# A cell is text, or the BadRow to raise if that cell is used.
Rows = Iterator[tuple[int, Sequence[Any] | BadRow]]
HEADER_WITHIN = 30


class Header(NamedTuple):
    line: int
    cells: list[str]
    recognised: bool


def find_header(rows: Rows, mapping: Mapping) -> Header | None:
    """The first row with names that we know or were given, else the first that is as wide as the table."""
    chosen = {plain(mapping.prompt_column), plain(mapping.answer_column)} - {""}
    seen: list[tuple[Header, set[str]]] = []
    filled = ((line, cells) for line, cells in rows if not isinstance(cells, BadRow) and _is_filled(cells))
    for line, cells in islice(filled, HEADER_WITHIN):
        header = Header(line, [cell.strip() if isinstance(cell, str) else "" for cell in cells], False)
        names = {plain(cell) for cell in header.cells if cell}
        if chosen and chosen <= names:
            return header._replace(recognised=True)
        seen.append((header, names))
    if not seen:
        return None
    for header, names in seen:
        if len(names & KNOWN) > 1:
            return header._replace(recognised=True)
    if seen[0][1] & set(RAW):
        return seen[0][0]
    widths = Counter(sum(map(bool, header.cells)) for header, _ in seen)
    width = min(2, max(widths, key=lambda width: (widths[width], width)))
    wide = [(header, names) for header, names in seen if sum(map(bool, header.cells)) >= width]
    if width < 2:
        return next((header for header, names in wide if names & set(RAW)), wide[0][0])
    # "Exported on:,2024-05-01" is a detail above the table, and so is a row much narrower than it.
    usual = widths.most_common(1)[0][0]
    likely = (h for h, names in wide if len(names) >= usual - 1 and not h.cells[0].endswith(":"))
    return next(likely, wide[0][0])


def records(rows: Rows, header: Header, notes: Notes, ragged: bool) -> Records:
    """In a `ragged` table a cell past the header is a remark; in another, cells have slipped."""
    names = _distinct(header.cells)
    named = [(index, name) for index, name in enumerate(names) if name]
    width = named[-1][0] + 1 if named else 0
    for line, cells in rows:
        if line == header.line or not (isinstance(cells, BadRow) or _is_filled(cells)):
            continue
        if line < header.line:
            notes.add("Text above the header was skipped.", line)
        elif isinstance(cells, BadRow):
            yield line, cells
        elif not ragged and len(cells) > len(names) and _is_filled(cells[width:]):
            yield line, BadRow("more cells than the header has (a cell with a separator in it needs quotes)")
        elif len(named) > 1 and list(cells[:width]) == header.cells[:width]:
            yield line, BadRow("repeats the header")
        else:
            record = {name: cells[index] if index < len(cells) else "" for index, name in named}
            if max(len(cells), len(names)) > len(named):
                for index, cell in enumerate(cells):
                    if cell and (index >= len(names) or not names[index]):
                        record.setdefault(f"column {index + 1}", cell)
            yield line, record


def _is_filled(cells: Sequence[Any]) -> bool:
    return any(not isinstance(cell, str) or cell.strip() for cell in cells)


def _distinct(cells: list[str]) -> list[str]:
    counts: Counter[str] = Counter()
    names = []
    for cell in cells:
        counts[plain(cell)] += 1
        names.append(f"{cell} ({counts[plain(cell)]})" if cell and counts[plain(cell)] > 1 else cell)
    return names
