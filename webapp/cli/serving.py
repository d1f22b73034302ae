"""`roundhouse projects serve`, `schedule`, `hold`, and the commands for apps' tokens."""

from typing import Annotated, Any, Literal

import typer

from nodeagent.protocol import units
from nodeagent.protocol.shapes import Shape
from webapp.cli import output
from webapp.cli.output import AsJson, Id, table
from webapp.cli.projects import app, path
from webapp.cli.session import hub
from webapp.cli.teaching import Choices, Schema, student_name, teaching


def chosen(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def describe_schedule(found: dict[str, Any]) -> str:
    when = f"Next at {found['next_at'][:16].replace('T', ' ')} UTC." if found["next_at"] else "It is off."
    return f"{when} {found['outcome']}".strip()


def describe(found: dict[str, Any]) -> str:
    hour, live = found["last_hour"], found["live"]
    kept = f"round {live} is kept loaded" if live else "what is promoted will be kept loaded"
    times = f", half within {units.number(hour['median_ms'])} ms" if hour["median_ms"] else ""
    facts = [
        ["Serving", kept if found["on"] else "off"],
        ["Base URL", found["base_url"]],
        ["Last hour", f"{units.many(hour['requests'], 'request')}, {hour['errors']:,} failed{times}"],
    ]
    if found["teacher"]:
        cap = f" of {units.money(found['daily_cap'])}" if found["daily_cap"] else ""
        facts.append(["Teacher", f"{found['teacher']}, {units.money(found['spent_today'])}{cap} today"])
    facts.append(["Route", f"{found['route']}. {found['standing']}"])
    facts.append(["Requests", f"kept for {found['keep_days']:,} days" if found["keep_days"] else "not kept"])
    if found["schedule"]:
        facts.append(["Schedule", describe_schedule(found["schedule"])])
    rows = [[each["machine"] or "any", each["state"], each["reason"]] for each in found["replicas"]]
    return f"{table([], facts)}\n\n{table(['REPLICA', 'STATE', ''], rows)}".strip()


@app.command()
def serve(
    project: str,
    teacher: Annotated[
        str | None, typer.Option(metavar="endpoint:NAME", help="Answers what the adapter does not; or none.")
    ] = None,
    route: Annotated[
        Literal["student", "teacher", "shadow", "sure"] | None, typer.Option(help="Who answers.")
    ] = None,
    max_error: Annotated[
        float | None,
        typer.Option(metavar="E", help="Under sure: the share of all requests that may be wrong."),
    ] = None,
    check_share: Annotated[
        float | None,
        typer.Option(help="Under sure: the share of requests that both models answer, as a check."),
    ] = None,
    daily_cap: Annotated[
        float | None, typer.Option(help="The most that the teacher may cost in a day; 0 for no cap.")
    ] = None,
    fallback: Annotated[
        Literal["error", "unsure"] | None, typer.Option(help="The answer when the teacher is capped or down.")
    ] = None,
    keep_days: Annotated[
        int | None,
        typer.Option(metavar="N", help="Keep requests for N days. 0 keeps none, and deletes those kept."),
    ] = None,
    mask: Annotated[
        bool | None, typer.Option(help="Mask e-mail addresses and phone numbers in kept requests.")
    ] = None,
    machine: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Keep a replica there. Repeat it for more.")
    ] = None,
    replicas: Annotated[
        int | None, typer.Option(help="How many copies to keep loaded, on any of your machines.")
    ] = None,
    give_way: Annotated[
        bool | None, typer.Option(help="Unload for a round that does not fit in memory beside it.")
    ] = None,
    accept_shared: Annotated[
        bool, typer.Option("--accept-shared", help="A named machine's owner may read the traffic.")
    ] = False,
    off: Annotated[bool, typer.Option("--off", help="Unload it, and ask no teacher.")] = False,
    as_json: AsJson = False,
) -> None:
    """Answer an app with what is live, or with a teacher. What is not given stays as it was."""
    new = chosen(machines=machine, replicas=replicas, gives_way=give_way, keep_days=keep_days, masks=mask)
    new |= chosen(route=route, max_error=max_error, check_share=check_share, fallback=fallback)
    new |= chosen(teacher="" if teacher == "none" else teacher)
    new |= {} if daily_cap is None else {"daily_cap": daily_cap or None}
    found = hub().call(
        "PUT", f"{path(project)}/serving", json=new | {"on": not off, "accept_shared": accept_shared}
    )
    output.show(found, as_json, describe(found))


@app.command()
def serving(project: str, as_json: AsJson = False) -> None:
    """Show how a project is served, and change nothing."""
    found = hub().call("GET", f"{path(project)}/serving")
    output.show(found, as_json, describe(found))


@app.command()
def schedule(
    project: str,
    cron: Annotated[str | None, typer.Option(metavar="EXPR", help="When, in the hub's time zone.")] = None,
    min_rows: Annotated[
        int | None, typer.Option(metavar="N", help="The fewest new labels to run for. Default: 100.")
    ] = None,
    max_cost: Annotated[
        float | None, typer.Option(metavar="X", help="The most that each round may cost.")
    ] = None,
    hours: Annotated[float | None, typer.Option(help="Each round's time on machines.")] = None,
    launch: Annotated[str | None, typer.Option(help="Start a machine on modal or kaggle.")] = None,
    student: Annotated[str | None, typer.Option(help="Train this student instead of the project's.")] = None,
    epochs: Annotated[float | None, typer.Option(help="As for train.")] = None,
    max_steps: Annotated[int | None, typer.Option(help="As for train.")] = None,
    lr: Annotated[float | None, typer.Option(help="As for train.")] = None,
    now: Annotated[bool, typer.Option("--now", help="Run once now, too.")] = False,
    off: Annotated[bool, typer.Option("--off", help="Start no more rounds.")] = False,
    as_json: AsJson = False,
) -> None:
    """Train on the kept requests at set times, and ask for promotion when the gate passes."""
    new = chosen(cron=cron, min_rows=min_rows, max_cost=max_cost, hours=hours, launch=launch)
    new |= chosen(student=student and student_name(student), epochs=epochs, max_steps=max_steps, lr=lr)
    found = hub().call("PUT", f"{path(project)}/schedule", json=new | {"now": now, "off": off})
    output.show(found, as_json, describe_schedule(found))


@app.command()
def hold(
    project: str,
    choices: Choices = None,
    schema: Schema = None,
    off: Annotated[bool, typer.Option("--off", help="Let answers be free again.")] = False,
    as_json: AsJson = False,
) -> None:
    """Restrict answers to a list of classes or a JSON schema: those given, or those of its rounds."""
    found = hub().call(
        "PUT", f"{path(project)}/shape", json=teaching("", None, choices, schema) | {"off": off}
    )
    shape = Shape(**found)
    output.show(
        found, as_json, f"Sittings and answers are held to {shape}." if shape else "Answers are free."
    )


@app.command()
def token(
    project: str,
    name: Annotated[str, typer.Argument(help="A name for the app.")],
    per_minute: Annotated[int | None, typer.Option(help="Requests allowed a minute. Default: 600.")] = None,
    as_json: AsJson = False,
) -> None:
    """Print a new token that can only chat with this project and send feedback."""
    found = hub().call("POST", f"{path(project)}/tokens", json=chosen(name=name, per_minute=per_minute))
    output.show(found, as_json, found["token"])


@app.command()
def tokens(project: str, as_json: AsJson = False) -> None:
    """List the tokens of a project's apps."""
    found = hub().call("GET", f"{path(project)}/tokens")
    rows = [[each["id"], each["name"], each["per_minute"], (each["used_at"] or "")[:16]] for each in found]
    output.show(found, as_json, table(["ID", "APP", "A MINUTE", "LAST USED"], rows, "No tokens yet."))


@app.command()
def revoke(id: Id, as_json: AsJson = False) -> None:
    """Revoke an app's token."""
    hub().call("DELETE", f"app-tokens/{id}")
    output.show({"id": id}, as_json, f"Token {id} is revoked.")
