"""`roundhouse endpoints`."""

import sys
from typing import Annotated, Any
from urllib.parse import quote

import typer

from nodeagent.protocol import units
from webapp.cli.output import AsJson, note, show, table
from webapp.cli.session import hub

app = typer.Typer(help="Store the OpenAI-compatible services that teach and judge.", no_args_is_help=True)
Price = Annotated[
    float | None, typer.Option(metavar="X", help="The price of a million tokens, read (in) or written (out).")
]


def describe(endpoints: list[dict[str, Any]]) -> str:
    rows = [
        [
            f"endpoint:{each['name']}",
            each["url"],
            each["model"],
            "stored" if each["has_key"] else "none",
            *(units.price(each[price]) for price in ("price_in", "price_out")),
        ]
        for each in endpoints
    ]
    return table(["NAME", "URL", "MODEL", "KEY", "PRICE IN", "PRICE OUT"], rows, "No endpoints yet.")


@app.command()
def add(
    name: str,
    url: Annotated[str, typer.Argument(help="Such as https://api.openai.com/v1.")],
    model: Annotated[str, typer.Option(help="As the service names it.")],
    price_in: Price = None,
    price_out: Price = None,
    as_json: AsJson = False,
) -> None:
    """Store an endpoint, or replace one. Its key is asked for, or read from standard input."""
    if sys.stdin.isatty():
        key = typer.prompt("Key (Enter for none)", "", hide_input=True, show_default=False, err=True)
    else:
        key = sys.stdin.readline()
    new = {"name": name, "url": url, "model": model, "key": key, "price_in": price_in, "price_out": price_out}
    stored = hub().call("POST", "endpoints", json=new)
    note("A provider's terms may limit training on its answers.")
    show(stored, as_json, describe([stored]))


@app.command("list")
def list_endpoints(as_json: AsJson = False) -> None:
    """List your endpoints."""
    endpoints = hub().call("GET", "endpoints")
    show(endpoints, as_json, describe(endpoints))


@app.command()
def test(name: str, as_json: AsJson = False) -> None:
    """Have the hub ask it one short question."""
    tested = hub().call("POST", f"endpoints/{quote(name, safe='')}/test")
    show(tested, as_json, tested["result"])


@app.command()
def rm(name: str, as_json: AsJson = False) -> None:
    """Remove an endpoint, with its key. What it has answered stays."""
    hub().call("DELETE", f"endpoints/{quote(name, safe='')}")
    show({"name": name, "removed": True}, as_json, f"Removed {name}.")
