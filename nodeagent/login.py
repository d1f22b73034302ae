"""Which hub an owner's commands and scripts talk to, and as whom."""

import json
import os
from pathlib import Path

from nodeagent.client import Client
from nodeagent.protocol.errors import Refusal


def saved_path() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "roundhouse" / "login.json"


def find(url: str = "", token: str = "") -> Client:
    """What is not given comes from the environment, and else from what `roundhouse login` saved."""
    saved = json.loads(saved_path().read_text()) if saved_path().exists() else {}
    url = (url or os.environ.get("ROUNDHOUSE_URL", "")).rstrip("/") or saved.get("url", "")
    token = (token or os.environ.get("ROUNDHOUSE_TOKEN", "")).strip()
    if not token and url == saved.get("url"):  # a saved token goes only to the hub that it was saved for
        token = saved.get("token", "")
    if not (url and token):
        raise Refusal("Run `roundhouse login URL` first, or set ROUNDHOUSE_URL and ROUNDHOUSE_TOKEN.")
    return connect(url, token)


def connect(url: str, token: str) -> Client:
    if not url.startswith(("http://", "https://")):
        raise Refusal(f"The hub's address starts with http:// or https://, and {url} does not.")
    if not (token.isascii() and token.isprintable()):
        raise Refusal("That is not an API token.")
    return Client(url.rstrip("/"), {"Authorization": f"Bearer {token}"})
