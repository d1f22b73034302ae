"""`roundhouse data`: check or convert a dataset on this computer, with no hub."""

import io
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TYPE_CHECKING, Annotated

import typer

from nodeagent.protocol.errors import Refusal
from nodeagent.protocol.rows import as_downloaded, dump_line, with_system
from nodeagent.protocol.units import many
from webapp.cli.output import AsJson, safe

if TYPE_CHECKING:
    from rich.console import Console

    from training.readers import Bar, Mapping, Reading, Report

app = typer.Typer(help="Check or convert a dataset, with no hub.", no_args_is_help=True)

File = Annotated[str, typer.Argument(metavar="FILE", help="A file, or hf:OWNER/NAME[:SPLIT].")]
PromptColumn = Annotated[str, typer.Option("--prompt-column", help="The column with what the user says.")]
AnswerColumn = Annotated[str, typer.Option("--answer-column", help="The column with the model's answer.")]
GroupColumn = Annotated[
    str, typer.Option("--group-column", help="Rows that share its value stay on one side of a split.")
]
InputColumn = Annotated[str, typer.Option("--input-column", help="A column to put after the prompt.")]
Sheet = Annotated[str, typer.Option("--sheet", help="The sheet of a workbook to read.")]
Encoding = Annotated[
    str, typer.Option("--encoding", metavar="NAME", help="A text file's encoding, such as gbk or cp1251.")
]
HeaderRow = Annotated[
    int | None,
    typer.Option("--header-row", metavar="N", min=1, max=1 << 20, help="The line of a table's column names."),
]
SystemFile = Annotated[
    Path | None, typer.Option("--system-file", help="A text file with the system prompt for every row.")
]
AcceptSkipped = Annotated[
    bool, typer.Option("--accept-skipped", help="Go on even if many rows are left out.")
]

BAR_WIDTH = 24


@app.command()
def check(
    file: File,
    prompt_column: PromptColumn = "",
    answer_column: AnswerColumn = "",
    group_column: GroupColumn = "",
    input_column: InputColumn = "",
    sheet: Sheet = "",
    encoding: Encoding = "",
    header_row: HeaderRow = None,
    system_file: SystemFile = None,
    accept_skipped: AcceptSkipped = False,
    all_lines: Annotated[bool, typer.Option("--all-lines", help="List every line that is left out.")] = False,
    as_json: AsJson = False,
) -> None:
    """Say what would be trained, what would be left out, and why."""
    from rich.console import Console

    mapping = chosen(prompt_column, answer_column, group_column, input_column, sheet, encoding, header_row)
    report = _read(file, mapping, system_file, every_line=all_lines)
    if as_json:
        sys.stdout.buffer.write(dump_line(report.model_dump()))
    else:
        print_report(report, Console())
    _confirm(report, accept_skipped)


@app.command()
def convert(
    file: File,
    prompt_column: PromptColumn = "",
    answer_column: AnswerColumn = "",
    group_column: GroupColumn = "",
    input_column: InputColumn = "",
    sheet: Sheet = "",
    encoding: Encoding = "",
    header_row: HeaderRow = None,
    system_file: SystemFile = None,
    accept_skipped: AcceptSkipped = False,
    as_json: AsJson = False,
) -> None:
    """Print the rows as JSON lines, and what was left out on standard error."""
    from rich.console import Console

    mapping = chosen(prompt_column, answer_column, group_column, input_column, sheet, encoding, header_row)
    # Rows wait on disk, so that a refusal near the end leaves no output that looks whole.
    with tempfile.TemporaryFile() as rows:
        report = _read(file, mapping, system_file, rows)
        print_remarks(report, Console(stderr=True))
        _confirm(report, accept_skipped)
        rows.seek(0)
        out = sys.stdout.buffer
        if as_json:
            out.write(b'{"report":' + dump_line(report.model_dump()).rstrip() + b',"rows":[')
            out.writelines(b"," * bool(index) + row.rstrip() for index, row in enumerate(rows))
            out.write(b"]}\n")
        else:
            shutil.copyfileobj(rows, out)


def chosen(*options: str | int | None) -> "Mapping":
    """The data options, which every command takes in the order of the mapping's fields."""
    from training.readers import Mapping

    given = zip(Mapping.model_fields, options, strict=False)
    return Mapping.model_validate({name: value for name, value in given if value})


def _read(
    file: str,
    mapping: "Mapping",
    system_file: Path | None,
    out: IO[bytes] | None = None,
    every_line: bool = False,
) -> "Report":
    system = read_system(system_file)
    replaced = 0
    with _reading(file, mapping) as reading:
        reading.every_line = every_line
        for example in reading:
            if messages := example.get("messages"):
                replaced += messages[0]["role"] == "system" and messages[0]["content"] != system
                example["messages"] = with_system(messages, system)
            if out:
                out.write(dump_line(as_downloaded(example)))
    if system and reading.report.kind != "chat":
        reading.report.notes.append("The system prompt is not used, because the rows are not conversations.")
    elif system and replaced:
        reading.report.notes.append(f"The system prompt replaces the row's own in {_rows(replaced)}.")
    return reading.report


@contextmanager
def _reading(file: str, mapping: "Mapping") -> Iterator["Reading"]:
    from training.readers import Limits, Reading, hub

    limits = Limits.from_env()
    with tempfile.TemporaryDirectory() as folder:
        path, name = Path(file), Path(file).name
        if dataset := hub.parse_source(file):
            path, name = hub.fetch(*dataset, Path(folder), limits, signed_in=True)
        elif path.exists() and not path.is_file():
            raise Refusal(f"{file} is a folder or a pipe. Give the path of one file.")
        try:
            yield Reading(path, name, mapping, limits)
        except (FileNotFoundError, PermissionError, NotADirectoryError) as error:
            raise Refusal(f"Cannot read {file}: {error.strerror}.") from error


def _confirm(report: "Report", accepted: bool) -> None:
    if report.needs_confirmation and not accepted:
        raise Refusal(
            f"{report.read - report.kept:,} of {_rows(report.read)} would be left out. "
            "Mend them, or add --accept-skipped to go on without them."
        )


def read_system(path: Path | None) -> str:
    return read_text(path, "the system prompt", "--system-file")


def read_text(path: Path | None, what: str, flag: str) -> str:
    """Without the white space around it."""
    from training.readers.decoding import OtherEncoding, encoding_of

    if path is None:
        return ""
    try:
        saved = path.read_bytes()
        text = io.TextIOWrapper(io.BytesIO(saved), encoding_of(io.BytesIO(saved))).read()
        text = text.removeprefix("\ufeff").strip()
    except OSError as error:
        raise Refusal(f"Cannot read {what} in {path}: {error.strerror}.") from error
    except (UnicodeError, OtherEncoding) as error:
        raise Refusal(f"{path} is not Unicode text. Save {what} as UTF-8.") from error
    if not text:
        raise Refusal(f"{path} is empty. Write {what} in it, or leave out {flag}.")
    return text


def print_report(report: "Report", console: "Console") -> None:
    mapping = report.mapping
    lines = [f"{report.container}; {report.shape}"]
    if mapping.prompt_column != mapping.answer_column:
        lines.append(f'Prompts from "{mapping.prompt_column}", answers from "{mapping.answer_column}"')
    groups = many(report.groups, "group")
    lines += [f"{_rows(report.read)} read, {report.kept:,} kept, in {groups}", *_remarks(report)]
    if report.duplicates.count:
        lines.append(f"Duplicates, kept: {_rows(report.duplicates.count)} ({report.duplicates.where()})")
    if report.conflicts.count:
        conflicts = report.conflicts
        lines.append(f"One prompt, different answers: {_rows(conflicts.count)} ({conflicts.where()})")
    lines += _chart("Prompt length, in characters", report.prompt_lengths)
    titles = {"chat": "Answer length, in characters", "text": "Length, in characters"}
    lines += _chart(titles.get(report.kind, "Length, in tokens"), report.answer_lengths)
    repeated = [bar for bar in report.answers if report.classes or bar.count > 1]
    lines += _chart(f"Commonest of {report.distinct_answers:,} answers", repeated)
    _print_lines(lines, console)


def print_remarks(report: "Report", console: "Console") -> None:
    _print_lines(_remarks(report), console)


def _remarks(report: "Report") -> list[str]:
    lines = [f"Left out {_rows(bad.count)}: {bad.reason} ({bad.where()})" for bad in report.left_out]
    lines += [] if report.lists_every_line else ["`roundhouse data check FILE --all-lines` lists them all."]
    lines += [f"Note: {note}" for note in report.notes]
    if report.secrets.count:
        lines.append(
            f"Warning: text that looks like a key or password, which a model can learn to repeat, is in "
            f"{_rows(report.secrets.count)} ({report.secrets.where()})"
        )
    return lines


def _chart(title: str, bars: list["Bar"]) -> list[str]:
    if not bars:
        return []
    most = max(bar.count for bar in bars)
    drawn = [f"{'#' * -(-bar.count * BAR_WIDTH // most):<{BAR_WIDTH}} {bar.count:>9,}" for bar in bars]
    return ["", title, *(f"  {line}  {bar.label}" for line, bar in zip(drawn, bars, strict=True))]


def _rows(count: int) -> str:
    return many(count, "row")


def _print_lines(lines: list[str], console: "Console") -> None:
    for line in lines:
        text = safe(line).replace("\n", "\\n").replace("\t", "\\t")
        console.out(
            text.encode(console.encoding, "backslashreplace").decode(console.encoding), highlight=False
        )
