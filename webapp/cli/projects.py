"""`roundhouse projects`, `promote` and `rollback`."""

import time
from typing import Annotated, Any
from urllib.parse import quote

import typer

from nodeagent.protocol import units
from webapp.cli import output
from webapp.cli.output import AsJson, Follow, Id, progress_bar, table
from webapp.cli.progress import POLL_SECONDS
from webapp.cli.session import everything, hub, patient
from webapp.cli.teaching import Judge, Rubric, judging

app = typer.Typer(help="List, share and serve projects.", no_args_is_help=True)
Reason = Annotated[str, typer.Option(help="Why, for the record.")]


def path(project: str) -> str:
    owner, _, name = project.rpartition("/")
    return f"projects/{quote(owner or hub().call('GET', 'me')['username'], safe='')}/{quote(name)}"


def describe_exam(exam: dict[str, Any] | None) -> str:
    return f"version {exam['version']}, {exam['rows']:,} rows, scored by {exam['scorer']}" if exam else ""


def describe_live(project: dict[str, Any]) -> str:
    unit = project["exam"]["unit"] if project["exam"] else ""
    return f"round {project['live']}, {units.score(project['score'], unit)}" if project["live"] else ""


def outcome(check: dict[str, Any]) -> str:
    return "note" if check["caution"] else "pass" if check["passed"] else "FAIL"


def describe_verdict(verdict: dict[str, Any]) -> str:
    checks = [[outcome(c), c["name"], c["sentence"]] for c in verdict["checks"]]
    lines = [f"Against {verdict['rival']}: {verdict['verdict']}", table([], checks)]
    if verdict["smallest_gain_text"]:
        lines.append(
            f"This exam can detect a gain of about {verdict['smallest_gain_text']}. "
            f"Rounds that have sat it: {verdict['rounds_sat']}."
        )
    return "\n".join(filter(None, [*lines, verdict.get("caution"), verdict.get("sat_on")]))


@app.command("list")
def list_projects(as_json: AsJson = False) -> None:
    """List projects, with what is live."""
    projects = everything("projects")
    rows = [
        [f"{p['owner']}/{p['name']}", p["student"], describe_live(p), describe_exam(p["exam"])]
        for p in projects
    ]
    output.show(projects, as_json, table(["PROJECT", "STUDENT", "LIVE", "EXAM"], rows, "No projects yet."))


@app.command()
def show(project: str, as_json: AsJson = False) -> None:
    """Show a project, with its promotions."""
    found = hub().call("GET", path(project))
    facts = [
        ["Project", f"{found['owner']}/{found['name']}"],
        ["Student", found["student"]],
        ["Exam", describe_exam(found["exam"])],
        ["Live", describe_live(found)],
    ]
    history = [
        [
            p["at"][:16],
            p["by"],
            "rollback" if p["rollback"] else "override" if p["overridden"] else "promotion",
            p["round"],
            p["reason"],
        ]
        for p in found["promotions"]
    ]
    text = "\n\n".join(
        filter(None, [table([], facts), table(["WHEN", "WHO", "WHAT", "LIVE", "WHY"], history)])
    )
    output.show(found, as_json, text)


@app.command("refresh-exam")
def refresh_exam(project: str, as_json: AsJson = False) -> None:
    """Draw the exam again, with the rows that have been held out since."""
    exam = hub().call("POST", f"{path(project)}/refresh-exam")
    output.show(exam, as_json, f"The exam is now {describe_exam(exam)}.")


@app.command()
def scorer(
    project: str, name: str, judge: Judge = "", rubric: Rubric = None, as_json: AsJson = False
) -> None:
    """Score the exam by exact, json, tool_call, number, chrf, bits or judge. That makes it a new version."""
    exam = hub().call("POST", f"{path(project)}/scorer", params={"scorer": name}, json=judging(judge, rubric))
    output.show(exam, as_json, f"The exam is now {describe_exam(exam)}.")


@app.command()
def share(
    project: str,
    user: str,
    role: Annotated[str, typer.Option(metavar="viewer|editor|none", show_default=False)],
    requests: Annotated[
        bool | None, typer.Option(help="Share its kept requests too.", show_default=False)
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Give a user a role in the project, or take it away. Editors use your machines and endpoints."""
    sharing = {"user": user, "role": role.lower(), "requests": requests}
    member = hub().call("PUT", f"{path(project)}/members", json=sharing) or sharing | {"requests": False}
    now = f"{member['role']} of {project}, {'with' if member['requests'] else 'without'} its requests"
    output.show(
        member,
        as_json,
        f"{user} is {f'no member of {project}' if member['role'] == 'none' else f'now {now}'}.",
    )


@app.command()
def members(project: str, as_json: AsJson = False) -> None:
    """List those with whom a project is shared."""
    found = hub().call("GET", f"{path(project)}/members")
    rows = [[each["user"], each["role"], "yes" if each["requests"] else "no"] for each in found]
    output.show(found, as_json, table(["USER", "ROLE", "REQUESTS"], rows, "It is shared with nobody."))


def gate_when_ready(round_id: int) -> dict[str, Any]:
    """Queues the sittings that the gate lacks, and waits for them."""
    if not (verdict := hub().call("GET", path := f"rounds/{round_id}/gate"))["sitting"]:
        verdict = hub().call("POST", path)
    with progress_bar() as update:
        while verdict["pending"]:
            update("Waiting for a sitting that the gate needs")
            time.sleep(POLL_SECONDS)
            verdict = patient(hub()).call("GET", path)
    return verdict


def promote(
    id: Id,
    request: Annotated[bool, typer.Option("--request", help="Ask staff to promote it.")] = False,
    override: Annotated[
        str | None, typer.Option(metavar="REASON", help="Promote though the gate refuses.")
    ] = None,
    reason: Reason = "",
    follow: Follow = False,
    as_json: AsJson = False,
) -> None:
    """Make a round's adapter live, if the gate passes it. For staff; an owner adds --request."""
    if request and override is not None:
        raise typer.BadParameter("--request and --override do not go together.")
    if request:
        verdict = hub().call("POST", f"rounds/{id}/request", json={"reason": reason})
        output.show(verdict, as_json, f"Round {id} is in the staff's queue.\n{describe_verdict(verdict)}")
        return
    if follow:
        gate_when_ready(id)
    decision = {"reason": reason if override is None else override, "override": override is not None}
    promotion = hub().call("POST", f"rounds/{id}/promote", json=decision)
    output.show(promotion, as_json, f"{describe_verdict(promotion['evidence'])}\nRound {id} is live.")


def rollback(project: str, reason: Reason = "", as_json: AsJson = False) -> None:
    """Undo a project's newest promotion. For staff."""
    record = hub().call("POST", f"{path(project)}/rollback", json={"reason": reason})
    output.show(
        record, as_json, f"Round {record['round']} is live." if record["round"] else "No adapter is live."
    )
