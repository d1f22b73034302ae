"""What commands print: a JSON document or text on standard output, progress on standard error."""

import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from nodeagent.protocol import units
from nodeagent.protocol.errors import Refusal

Id = Annotated[int, typer.Argument(min=1, metavar="ID")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]
Follow = Annotated[bool, typer.Option("--follow", "-f", help="Wait for the end, and show progress.")]
Target = Annotated[Path | None, typer.Option("--output", "-o", help="A file, or a folder.")]
CONTROL = re.compile(r"[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
Update = Callable[..., None]


class AfterOutput(Refusal):
    """The command has printed its document, and what was asked for did not happen."""


def safe(text: str) -> str:
    """Logs and answers come from other people's files and models, and must not drive the terminal."""
    return CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def note(text: str) -> None:
    print(safe(text), file=sys.stderr, flush=True)


def show(document: Any, as_json: bool, text: str) -> None:
    print(json.dumps(document) if as_json else safe(text), flush=True)


def brief(value: object, width: int = 40) -> str:
    """For a table's cell."""
    text = " ".join(str("" if value is None else value).split())
    return text if len(text) <= width else f"{text[: width - 1]}…"


def table(headings: list[str], rows: Iterable[Iterable[object]], empty: str = "") -> str:
    cells = [[units.DASH if cell in (None, "") else str(cell) for cell in row] for row in rows]
    if not cells:
        return empty
    cells = [headings, *cells] if headings else cells
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


@contextmanager
def progress_bar() -> Iterator[Update]:
    """Gives `update(description, done, total, detail)`. Without a terminal it says each new description."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

    console, said = Console(stderr=True), ""
    columns = [TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()]
    columns.append(TextColumn("{task.fields[detail]}", markup=False))
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("", total=None, detail="")

        def update(
            description: str, done: float | None = None, total: float | None = None, detail: str = ""
        ) -> None:
            nonlocal said
            if not console.is_terminal and description != said:
                note(said := description)
            progress.tasks[0].total = total
            progress.update(task, description=safe(description), completed=done or 0, detail=detail)

        yield update
