"""`roundhouse requests`."""

from typing import Annotated, Any, Literal

import typer

from nodeagent.protocol import units
from nodeagent.protocol.rows import answer_text
from webapp.cli import output
from webapp.cli.output import AsJson, Id, brief, table
from webapp.cli.projects import path
from webapp.cli.session import hub

app = typer.Typer(help="List, correct and delete the requests that a project keeps.", no_args_is_help=True)
Filter = Literal["review", "disagreements", "waiting", "accepted", "secrets", "all"]
Ids = Annotated[list[int] | None, typer.Argument(metavar="[ID]...")]
Every = Annotated[bool, typer.Option("--all", help="Every request, instead of ids.")]


def cells(found: dict[str, Any]) -> list[object]:
    turns = (found[f"{who}_turn"] for who in ("teacher", "adapter", "corrected"))
    teacher, adapter, correction = (turn and brief(answer_text(turn)) for turn in turns)
    said = found["feedback"] and f"{correction or ('good' if found['good'] else 'bad')} ({found['feedback']})"
    return [found["id"], brief(found["prompt"]), teacher, adapter, units.percent(found["confidence"]), said]


@app.command("list")
def list_requests(
    project: str,
    show: Annotated[
        Filter, typer.Option(help="Which to list. review puts disagreements first, then the least sure.")
    ] = "all",
    search: Annotated[str, typer.Option(metavar="TEXT", help="In prompts and answers.")] = "",
    limit: Annotated[int, typer.Option(min=1, help="The most to list.")] = 50,
    as_json: AsJson = False,
) -> None:
    """List kept requests."""
    found: list[dict[str, Any]] = []
    asked: dict[str, Any] = {"show": show, "search": search, "offset": 0}
    while len(found) < limit:
        asked["limit"] = min(limit - len(found), 500)
        page = hub().call("GET", f"{path(project)}/requests", params=asked)
        found += page["items"]
        if len(page["items"]) == asked["limit"]:
            asked["offset"] += asked["limit"]
        elif page["older"]:
            asked |= {"before": page["older"], "offset": 0}
        else:
            break
    headings = ["ID", "PROMPT", "TEACHER", "ADAPTER", "SURE", "FEEDBACK"]
    output.show(found, as_json, table(headings, map(cells, found), "None."))


def act(project: str, action: str, ids: list[int] | None, every: bool) -> dict[str, Any]:
    if bool(ids) == every:
        raise typer.BadParameter("Give the ids of some requests, or --all.")
    return hub().call(
        "POST", f"{path(project)}/requests/{action}", json={"ids": ids} if ids else {"show": "all"}
    )


@app.command()
def rm(project: str, ids: Ids = None, every: Every = False, as_json: AsJson = False) -> None:
    """Delete requests, and name the datasets that still hold them."""
    found = act(project, "delete", ids, every)
    named = ", ".join(f"dataset:{pk}" for pk in found["datasets"])
    still = f" These still hold some, and later ones will not: {named}." if named else ""
    output.show(found, as_json, f"Deleted: {found['deleted']:,}.{still}")


@app.command()
def accept(project: str, ids: Ids = None, every: Every = False, as_json: AsJson = False) -> None:
    """Let apps' feedback enter training and exams."""
    output.show(found := act(project, "accept", ids, every), as_json, f"Accepted: {found['count']:,}.")


@app.command()
def reject(project: str, ids: Ids = None, every: Every = False, as_json: AsJson = False) -> None:
    """Drop apps' feedback that waits."""
    output.show(found := act(project, "reject", ids, every), as_json, f"Rejected: {found['count']:,}.")


@app.command()
def feedback(
    id: Id,
    good: Annotated[
        bool | None, typer.Option("--good/--bad", help="Whether the answer that was given is good.")
    ] = None,
    correction: Annotated[str, typer.Option(metavar="TEXT", help="The right answer.")] = "",
    as_json: AsJson = False,
) -> None:
    """Mark a request's answer, or correct it."""
    found = hub().call("POST", f"requests/{id}/feedback", json={"good": good, "correction": correction})
    output.show(found, as_json, table([], [cells(found)]))
