"""One pass over a file: its kept rows as they are read, and then its report."""

import gzip
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path

from nodeagent.protocol.errors import Refusal
from nodeagent.protocol.rows import Example

from . import threads
from .containers import open_records
from .examples import example_of
from .layouts import Layouts, sample_of
from .limits import Limits
from .mapping import Mapping
from .names import Record, offered
from .records import BadRow, Notes, Records
from .report import Report
from .row import Row
from .source import Source
from .tally import Tally

SAMPLE_ROWS = 20
BROKEN_TEXT = (
    "has bytes that are not text in the file's encoding, or half an emoji "
    "(save the file as UTF-8, or name its encoding)"
)
MIXED_TEXT = "is in UTF-8, unlike the rest of the file (save it all as UTF-8)"


class Reading:
    report: Report
    most_records: int | None = None  # for a preview, which must not search a whole file for a good row
    every_line = False  # the report lists each that was left out, however many

    def __init__(self, path: Path, name: str, mapping: Mapping, limits: Limits) -> None:
        self.path, self.name, self.mapping, self.limits = path, name, mapping, limits
        self.fraction = 0.0

    def __iter__(self) -> Iterator[Example]:
        notes, tally = Notes(), Tally(self.every_line)
        with _opened(self.path, self.name, self.mapping, self.limits, notes) as (container, source, records):
            first, records = _first(records, tally)
            layouts = Layouts(first, self.mapping, notes)
            converted = self._converted(source, records, layouts)
            plain_answers = layouts.main.answer and not (layouts.main.rejected or layouts.main.rated)
            if link := threads.link_of(layouts.sample) if plain_answers else None:
                converted = threads.joined(converted, link, not layouts.main.group, notes, self.limits)
            for line, _, example in converted:
                if isinstance(example, BadRow):
                    tally.leave_out(line, str(example))
                    continue
                try:
                    tally.keep(example)
                except UnicodeEncodeError:
                    tally.leave_out(line, BROKEN_TEXT)
                else:
                    yield example
        layouts.note_unused(but=link or ())
        self.report = Report(
            container=container,
            shape=layouts.main.name,
            kind=layouts.main.kind,
            columns=offered(layouts.sample),
            mapping=layouts.main.resolve(self.mapping),
            notes=notes.sentences(),
        )
        tally.fill(self.report)
        if not self.report.kept:
            raise _nothing_kept(self.report)
        self.fraction = 1.0

    def _converted(self, source: Source, records: Records, layouts: Layouts) -> threads.Converted:
        for count, (line, record) in enumerate(islice(records, self.most_records)):
            if count % 64 == 0:
                self.fraction = source.fraction
            if isinstance(record, BadRow):
                yield line, {}, record
                continue
            try:
                example = example_of(record, layouts.shape_of(record), Row(line, source.notes, self.limits))
            except BadRow as bad:
                yield line, record, bad
            except UnicodeEncodeError:
                yield line, record, BadRow(BROKEN_TEXT)
            else:
                yield line, record, BadRow(MIXED_TEXT) if source.garbles(example) else example


def columns(path: Path, name: str, limits: Limits, mapping: Mapping | None = None) -> list[str]:
    with _opened(path, name, mapping or Mapping(), limits, Notes()) as (_, _, records):
        return offered(sample_of(_first(records, Tally())[0]))


@contextmanager
def _opened(
    path: Path, name: str, mapping: Mapping, limits: Limits, notes: Notes
) -> Iterator[tuple[str, Source, Records]]:
    try:
        with Source(path, name, limits, notes, mapping.encoding) as source:
            container, records = open_records(source, mapping)
            yield container, source, records
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise Refusal("The gzip file is damaged or cut short. Download or compress it again.") from error
    except UnicodeError as error:
        raise Refusal(
            "The file's text is damaged or cut short. Save it as UTF-8, or name its encoding (--encoding)."
        ) from error


def _first(records: Records, tally: Tally) -> tuple[list[Record], Records]:
    """The first few good records, and all records from the first good one on."""
    for line, record in records:
        if not isinstance(record, BadRow):
            break
        tally.leave_out(line, str(record))
    else:
        tally.fill(report := Report(container="", shape="", kind="chat"))
        raise _nothing_kept(report)
    first = [(line, record), *islice(records, SAMPLE_ROWS - 1)]
    return [record for _, record in first if not isinstance(record, BadRow)], chain(first, records)


def _nothing_kept(report: Report) -> Refusal:
    if not report.left_out:
        return Refusal(
            "The file has no rows of data. A table needs a row of column names, and rows under it."
        )
    reasons = "; ".join(f"{reason.where()}: {reason.reason}" for reason in report.left_out[:3])
    return Refusal(f"None of the file's rows can be trained on. {reasons[0].upper()}{reasons[1:]}.")
