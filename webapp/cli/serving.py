"""`roundhouse projects serve`, `hold`, and the commands for apps' tokens."""

from typing import Annotated, Any

import typer

from nodeagent.protocol import units
from nodeagent.protocol.shapes import Shape
from webapp.cli import output
from webapp.cli.output import AsJson, Id, table
from webapp.cli.projects import app, path
from webapp.cli.session import hub
from webapp.cli.teaching import Choices, Schema, teaching


def chosen(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def describe(found: dict[str, Any]) -> str:
    hour, live = found["last_hour"], found["live"]
    kept = f"round {live} is kept loaded" if live else "what is promoted will be kept loaded"
    times = f", half within {units.number(hour['median_ms'])} ms" if hour["median_ms"] else ""
    facts = [
        ["Serving", kept if found["on"] else "off"],
        ["Base URL", found["base_url"]],
        ["Last hour", f"{hour['requests']:,} requests, {hour['errors']:,} failed{times}"],
    ]
    rows = [[each["machine"] or "any", each["state"], each["reason"]] for each in found["replicas"]]
    return f"{table([], facts)}\n\n{table(['REPLICA', 'STATE', ''], rows)}".strip()


@app.command()
def serve(
    project: str,
    machine: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Keep a replica there. Repeat it for more.")
    ] = None,
    replicas: Annotated[int | None, typer.Option(help="So many, on any of your machines.")] = None,
    give_way: Annotated[
        bool | None, typer.Option(help="Unload for a round that does not fit in memory beside it.")
    ] = None,
    accept_shared: Annotated[
        bool, typer.Option("--accept-shared", help="A named machine's owner may read the traffic.")
    ] = False,
    off: Annotated[bool, typer.Option("--off", help="Keep it loaded no longer.")] = False,
    as_json: AsJson = False,
) -> None:
    """Keep what is live loaded, for an app. What is not given stays as it was."""
    new = chosen(machines=machine, replicas=replicas, gives_way=give_way)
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
def hold(
    project: str,
    choices: Choices = None,
    schema: Schema = None,
    off: Annotated[bool, typer.Option("--off", help="Let answers be free again.")] = False,
    as_json: AsJson = False,
) -> None:
    """Hold sittings and answers to classes or a schema: those given, or else those of its rounds."""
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
    name: Annotated[str, typer.Argument(help="The app's.")],
    per_minute: Annotated[int | None, typer.Option(help="The most requests; 600 by default.")] = None,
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
