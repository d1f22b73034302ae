"""Which hub the client commands talk to, and as whom."""

import json
import os
import sys
from functools import cache
from typing import TYPE_CHECKING, Any

import typer

from nodeagent.protocol.errors import Refusal
from webapp.cli.output import AsJson, note, show

if TYPE_CHECKING:
    from nodeagent.client import Client, Unreachable

PATIENCE_SECONDS = 600


@cache
def hub() -> "Client":
    from nodeagent.login import find

    return find()


def patient(client: "Client") -> "Client":
    """Once the hub has answered, a long command rides out its restart or a cut line."""

    def keep_trying(seconds: float, error: "Unreachable") -> bool:
        if seconds < 0.01 and error.status != 507:
            note(f"{error} Trying again for up to {PATIENCE_SECONDS // 60} minutes.")
        return seconds < PATIENCE_SECONDS and error.status != 507

    client.keep_trying = keep_trying
    return client


def everything(path: str, **params: Any) -> list[dict[str, Any]]:
    items: list[dict[str, Any]] = []
    while True:
        page = hub().call("GET", path, params=params | {"offset": len(items)})
        items += page["items"]
        if not page["items"] or len(items) >= page["count"]:
            return items


def login(url: str, as_json: AsJson = False) -> None:
    """Save a hub's address and an API token, which is asked for, or read from standard input."""
    from nodeagent.login import connect, saved_path

    if sys.stdin.isatty():
        token = typer.prompt(f"API token (make one at {url.rstrip('/')}/account/)", hide_input=True, err=True)
    else:
        token = sys.stdin.readline().strip() or os.environ.get("ROUNDHOUSE_TOKEN", "")
    if not token.strip():
        raise Refusal("No token was given. Make one on the hub's Account page.")
    client = connect(url, token.strip())
    me = client.call("GET", "me")
    saved_path().parent.mkdir(parents=True, exist_ok=True)
    saved_path().touch(mode=0o600)
    saved_path().write_text(json.dumps({"url": client.url, "token": token.strip()}))
    show(me | {"url": client.url}, as_json, f"Signed in to {client.url} as {me['username']}.")
