"""`roundhouse exams`."""

from typing import Annotated, Any
from urllib.parse import quote

import typer

from nodeagent.protocol.errors import Refusal
from webapp.cli import datasets, exports
from webapp.cli.data import (
    AcceptSkipped,
    AnswerColumn,
    Encoding,
    GroupColumn,
    HeaderRow,
    InputColumn,
    PromptColumn,
    Sheet,
    chosen,
)
from webapp.cli.output import AsJson, Target, show, table
from webapp.cli.projects import describe_exam, path
from webapp.cli.session import hub, patient

app = typer.Typer(
    help="List and download a project's exams, go back to one, and add guards.", no_args_is_help=True
)


def kind_of(exam: dict[str, Any]) -> str:
    return f"{exam['kind']} {exam['guard']}".strip()


@app.command("list")
def list_exams(project: str, as_json: AsJson = False) -> None:
    """List the versions of a project's exam and guards, newest first."""
    exams = hub().call("GET", f"{path(project)}/exams")
    rows = [
        [
            e["version"],
            kind_of(e),
            "yes" * e["present"],
            f"{e['rows']:,}",
            e["scorer"],
            e["source"] or "drawn",
        ]
        for e in exams
    ]
    headings = ["VERSION", "KIND", "IN USE", "ROWS", "SCORER", "FROM"]
    show(exams, as_json, table(headings, rows, "No exam yet. A round draws one."))


@app.command()
def download(
    project: str,
    target: Target = None,
    version: Annotated[
        int | None, typer.Option(min=1, help="That version instead of the present one.")
    ] = None,
    guard: Annotated[str, typer.Option(metavar="NAME", help="That guard, in place of the exam.")] = "",
    as_json: AsJson = False,
) -> None:
    """Save the exam's rows as JSON lines, each with its source's id and line."""
    present = [e for e in hub().call("GET", f"{path(project)}/exams") if e["present"] and e["guard"] == guard]
    if not (version or present):
        raise Refusal(f"{project} has no {f'guard {guard}' if guard else 'exam'}.")
    version = version or min(present, key=kind_of)["version"]
    saved = exports.save_rows(f"{path(project)}/exams/{version}/download", target, f"exam-{version}.jsonl")
    show(saved | {"version": version}, as_json, f"Saved version {version} as {saved['path']}.")


@app.command()
def use(project: str, version: Annotated[int, typer.Argument(min=1)], as_json: AsJson = False) -> None:
    """Go back to a version. Rounds sit it from now on."""
    exam = hub().call("POST", f"{path(project)}/exams/{version}/use")
    show(exam, as_json, f"Rounds now sit {describe_exam(exam)}.")


@app.command()
def guard(
    project: str,
    name: str,
    file: Annotated[str, typer.Argument(metavar="FILE|dataset:ID")] = "",
    off: Annotated[bool, typer.Option("--off", help="Remove the guard.")] = False,
    scorer: Annotated[str, typer.Option(help="exact, json, tool_call, number, chrf or bits.")] = "",
    prompt_column: PromptColumn = "",
    answer_column: AnswerColumn = "",
    group_column: GroupColumn = "",
    input_column: InputColumn = "",
    sheet: Sheet = "",
    encoding: Encoding = "",
    header_row: HeaderRow = None,
    accept_skipped: AcceptSkipped = False,
    as_json: AsJson = False,
) -> None:
    """Add or replace a further exam, on which a round must not get significantly worse."""
    if off == bool(file):
        raise Refusal("Give the guard's file, or else --off.")
    route = f"{path(project)}/guards/{quote(name, safe='')}"
    if off:
        hub().call("DELETE", route)
        show({"guard": name, "removed": True}, as_json, f"{name} is no longer a guard.")
        return
    mapping = chosen(prompt_column, answer_column, group_column, input_column, sheet, encoding, header_row)
    datasets.require_readable([file])
    how: dict[str, Any] = {
        "mapping": mapping.model_dump(),
        "accept_skipped": accept_skipped,
        "project": project,
    }
    new = {"dataset": datasets.bring(patient(hub()), file, **how), "scorer": scorer}
    exam = hub().call("PUT", route, json=new, timeout=600)
    show(exam, as_json, f"The guard {name} is {describe_exam(exam)}.")
