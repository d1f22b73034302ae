"""The commands of `roundhouse machines` that concern launches."""

import math
import sys
import time
from typing import Annotated, Any

import typer

from nodeagent.protocol import units
from nodeagent.protocol.errors import Refusal
from webapp.cli.output import AfterOutput, AsJson, note, show, table
from webapp.cli.session import everything, hub, patient

POLL_SECONDS = 1


def amount(text: str) -> float | None:
    try:
        value = None if text.lower() == "none" else float(text)
    except ValueError:
        value = math.nan
    if value is not None and not 0 <= value < math.inf:
        raise Refusal(f"`{text}` is neither a number from 0 up nor `none`.")
    return value


def sentence(launch: dict[str, Any]) -> str:
    state = f"joined as {launch['machine']}" if launch["state"] == "joined" else launch["state"]
    parts = [f"Launch {launch['id']} ({launch['wish']}): {state}.", launch["reason"], launch["news"]]
    return " ".join(filter(None, parts))


def wait_while(launch: dict[str, Any], *states: str) -> dict[str, Any]:
    client, said = patient(hub()), ""
    while launch["state"] in states:
        if sentence(launch) != said:
            note(said := sentence(launch))
        time.sleep(POLL_SECONDS)
        launch = client.call("GET", f"launches/{launch['id']}")
    return launch


def launch(
    platform: Annotated[str, typer.Argument(metavar="modal|kaggle")],
    gpu: Annotated[str, typer.Option(help="T4 if left out; A10:2 is two. `budget` lists them.")] = "",
    hours: Annotated[float | None, typer.Option(help="Its time limit; 2 if left out.")] = None,
    wait: Annotated[bool, typer.Option(help="Wait until it has joined.")] = True,
    as_json: AsJson = False,
) -> None:
    """Start a machine on Modal or Kaggle. It leaves after 15 idle minutes, or at its time limit."""
    made = hub().call("POST", "launches", json={"platform": platform, "gpu": gpu, "hours": hours})
    note(f"It runs for {units.duration(made['seconds_allowed'])} at most, or until you run:")
    note(f"  roundhouse machines stop {made['id']}")
    made = wait_while(made, "starting") if wait else made
    show(made, as_json, sentence(made))
    if made["state"] not in ("starting", "joined"):
        raise AfterOutput("No machine has joined.")


def launches(
    every: Annotated[bool, typer.Option("--all", help="Include launches that have ended.")] = False,
    as_json: AsJson = False,
) -> None:
    """List the launches that may be billing."""
    found = everything("launches", ended=every)
    rows = [
        [
            *(each[key] for key in ("id", "wish", "state", "machine")),
            f"{units.duration(each['seconds'])} of {units.duration(each['seconds_allowed'])}",
            units.money(each["cost"]),
            f"{each['reason']} {each['news']}".strip(),
        ]
        for each in found
    ]
    empty = "No launches yet." if every else "No launch is running. --all lists those that have ended."
    show(found, as_json, table(["ID", "GPU", "STATE", "MACHINE", "TIME", "COST", "WHY"], rows, empty))


def stop(
    ids: Annotated[list[int] | None, typer.Argument(metavar="[ID]...")] = None,
    every: Annotated[bool, typer.Option("--all", help="Every launch of yours.")] = False,
    wait: Annotated[bool, typer.Option(help="Wait until the platform confirms the end.")] = True,
    as_json: AsJson = False,
) -> None:
    """Stop launches. Their jobs take a snapshot first, and a round that one was launched for stops too."""
    if bool(ids) == every:
        raise Refusal("Give the ids that `roundhouse machines launches` lists, or else --all.")
    if every:
        me = hub().call("GET", "me")["username"]
        ids = [each["id"] for each in everything("launches", ended=False) if each["owner"] == me]
    stopped = [hub().call("POST", f"launches/{pk}/stop") for pk in ids or []]
    stopped = [wait_while(each, "stopping") if wait else each for each in stopped]
    show(stopped, as_json, "\n".join(map(sentence, stopped)) or "No launch is running.")


def credentials(
    service: Annotated[str, typer.Argument(metavar="[modal|kaggle|huggingface]")] = "",
    forget: Annotated[bool, typer.Option("--forget", help="Remove them from the hub.")] = False,
    as_json: AsJson = False,
) -> None:
    """Store a service's credentials, which are asked for, or read from standard input, one on each line."""
    services = {each["service"]: each for each in hub().call("GET", "credentials")}
    if (service or forget) and service not in services:
        raise Refusal(f"Name one of these services: {', '.join(services)}.")
    if forget:
        hub().call("DELETE", f"credentials/{service}")
    elif service:
        hub().call("PUT", f"credentials/{service}", json={"values": ask(services[service])})
    stored = hub().call("GET", "credentials")
    rows = [[each["service"], (each["stored_at"] or "")[:10]] for each in stored]
    show(stored, as_json, table(["SERVICE", "STORED"], rows))


def ask(service: dict[str, Any]) -> dict[str, str]:
    if not sys.stdin.isatty():
        return {name: sys.stdin.readline() for name in service["fields"]}
    note(service["hint"])
    return {
        name: typer.prompt(label, hide_input=name != "username", err=True)
        for name, label in service["fields"].items()
    }


def budget(
    daily_hours: Annotated[float | None, typer.Option(help="Your cap on launched hours in any 24.")] = None,
    price: Annotated[
        list[str] | None, typer.Option(metavar="PLATFORM:GPU=PRICE", help="A GPU's hourly price, or `none`.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show or set your daily cap on launched hours, and your price for each platform's GPUs."""
    if not all("=" in each for each in price or []):
        raise Refusal("A price is given as PLATFORM:GPU=PRICE, such as modal:T4=0.65.")
    prices = {card: amount(text) for card, _, text in (each.partition("=") for each in price or [])}
    now = hub().call("PATCH", "budget", json={"daily_hours": daily_hours, "prices": prices})
    cap = f"Your daily cap of {now['daily_hours']:g} hours leaves {units.duration(now['hours_left'] * 3600)}."
    rows = [[card, units.money(each)] for card, each in now["prices"].items()]
    show(now, as_json, f"{cap}\n\n{table(['GPU', 'AN HOUR'], rows)}")
