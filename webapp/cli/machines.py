"""`roundhouse machines`."""

import time
from enum import StrEnum
from typing import Annotated, Any

import typer

from nodeagent.protocol import units
from nodeagent.protocol.errors import Refusal
from webapp.cli import launches
from webapp.cli.output import AfterOutput, AsJson, note, progress_bar, show, table
from webapp.cli.progress import POLL_SECONDS, UNFINISHED
from webapp.cli.session import hub, patient

app = typer.Typer(help="Join, launch, list, check, share and revoke machines.", no_args_is_help=True)
for command in (launches.launch, launches.launches, launches.stop, launches.credentials, launches.budget):
    app.command()(command)


class Kind(StrEnum):
    shell = "shell"
    colab = "colab"
    kaggle = "kaggle"
    modal = "modal"


def find(name: str) -> str:
    me = hub().call("GET", "me")["username"]
    for machine in hub().call("GET", "machines"):
        if f"{machine['owner']}/{machine['name']}" in (name, f"{me}/{name}"):
            if machine["versions"] is None and machine["owner"] != me and machine["shared"]:
                raise Refusal(f"{name} is only shared with you. That is for its owner to do.")
            return f"machines/{machine['id']}"
    raise Refusal(f"No machine is named {name}. `roundhouse machines list` shows them.")


@app.command()
def join(
    name: Annotated[str, typer.Option(help="The machine's name.")] = "",
    kind: Annotated[Kind, typer.Option(help="Where the line will be pasted.")] = Kind.shell,
    hours: Annotated[float | None, typer.Option(help="How long the code is good for.")] = None,
    reusable: Annotated[
        bool | None, typer.Option("--reusable/--once", help="Whether the code works more than once.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Mint a join code, and print the line to paste on the machine."""
    code = hub().call(
        "POST", "join-codes", json={"name": name, "kind": kind, "hours": hours, "reusable": reusable}
    )
    if code["loopback"]:
        note("This line works only on the hub's own computer. The Machines page says how to mend that.")
    show(code, as_json, code["line"])


def describe_devices(machine: dict[str, Any]) -> str:
    offered = [device for device in machine["devices"] if device["offered"]]
    return ", ".join(f"{device['name']} ({units.mib(device['free_mib'])} free)" for device in offered)


@app.command("list")
def list_machines(as_json: AsJson = False) -> None:
    """List machines, with their devices and jobs."""
    machines = hub().call("GET", "machines")
    rows = [
        [
            m["name"],
            m["owner"],
            ", ".join(dict.fromkeys([m["state"], *(flag for flag in ("paused", "shared") if m[flag])])),
            units.price(m["price"]),
            units.money(m["cost"]),
            describe_devices(m),
            ", ".join(d["job"] for d in m["devices"] if d["job"]),
        ]
        for m in machines
    ]
    empty = "No machines yet. `roundhouse machines join` prints the line that adds one."
    show(
        machines,
        as_json,
        table(["NAME", "OWNER", "STATE", "AN HOUR", "COST", "DEVICES", "JOBS"], rows, empty),
    )


@app.command()
def check(
    name: str,
    student: Annotated[
        str, typer.Option(help="The model to check with. Default: your latest round's, or a small one.")
    ] = "",
    as_json: AsJson = False,
) -> None:
    """Compare the engine's fast paths and a resumed run with the plain ones, on a machine's own device."""
    found = hub().call("POST", f"{find(name)}/check", json={"student": student})
    path = f"checks/{found['id']}"
    note(f"Checking {name} with {found['student']}.")
    try:
        with progress_bar() as update:
            while found["state"] in UNFINISHED:
                update(found["news"])
                time.sleep(POLL_SECONDS)
                found = patient(hub()).call("GET", path)
    except KeyboardInterrupt:
        hub().keep_trying = lambda *_: False
        found = hub().call("POST", f"{path}/cancel")
    if as_json or found["report"]:
        show(found, as_json, found["report"])
    if found["state"] != "passed":
        raise AfterOutput(found["news"] or f"{name} has failed its check.")


@app.command()
def revoke(name: str, as_json: AsJson = False) -> None:
    """End a machine's token. Its agent exits, and its jobs go back to the queue."""
    show(hub().call("POST", f"{find(name)}/revoke"), as_json, f"Revoked {name}.")


@app.command()
def pause(name: str, as_json: AsJson = False) -> None:
    """Have a machine snapshot its jobs and take no more."""
    machine = hub().call("POST", f"{find(name)}/pause")
    show(
        machine,
        as_json,
        f"Paused {name}." + " It bills until its launch is stopped." * machine["bills_while_paused"],
    )


@app.command()
def unpause(name: str, as_json: AsJson = False) -> None:
    """Let a paused machine take jobs again."""
    show(
        hub().call("POST", f"{find(name)}/pause", params={"paused": False}),
        as_json,
        f"{name} takes jobs again.",
    )


@app.command("set")
def set_terms(
    name: str,
    price: Annotated[str | None, typer.Option(help="The machine's hourly price, or `none`.")] = None,
    leaves_in: Annotated[str | None, typer.Option(help="The hours until it goes away, or `none`.")] = None,
    shared: Annotated[
        bool | None,
        typer.Option(
            "--shared/--private",
            help="Shared, it takes everyone's jobs at your expense, and you could read their data.",
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Set a machine's price or time limit, or share it with everyone on the hub."""
    amounts = {"price": price, "leaves_in_hours": leaves_in}
    terms = {key: launches.amount(text) for key, text in amounts.items() if text is not None}
    machine = hub().call("PATCH", find(name), json=terms | {"shared": shared})
    facts = [
        ["Price of an hour", units.price(machine["price"])],
        ["Time limit", machine["leaves_at"]],
        ["Takes the jobs of", "everyone" if machine["shared"] else machine["owner"]],
    ]
    show(machine, as_json, table([], facts))
