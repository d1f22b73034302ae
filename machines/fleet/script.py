"""The line that an owner pastes, and the node script that it fetches."""

import json
import shlex
from collections.abc import Mapping

from django.template.loader import render_to_string
from django.urls import reverse

from machines.models.fleet import Kind
from webapp.accounts.models import Hub

FILE = "roundhouse-node.py"
RENTED_IDLE_MINUTES = 15


def line(url: str, code: str, kind: str) -> str:
    # Not piped into Python, which would exit 0 after a failed download and leave an orphan after Stop.
    fetch = f"curl -fsS {shlex.quote(url + reverse('join', args=[code]))} -o {FILE}"
    # In a notebook `exec` lets Stop reach the agent; in a terminal it would close the user's shell.
    return f"{fetch} && python3 {FILE}" if kind == Kind.SHELL else f"!{fetch} && exec python3 {FILE}"


def render(url: str, code: str, kind: str) -> str:
    idle_minutes = 0 if kind == Kind.SHELL else RENTED_IDLE_MINUTES
    values = {"url": url, "hub": Hub.get().uid.hex, "code": code, "idle_minutes": idle_minutes}
    return fill("node/node.py", values)


def program(url: str, code: str, seconds: float, idle_minutes: float) -> str:
    """What a platform runs in place of the line, since its image may have no curl."""
    values = {
        "url": url + reverse("join", args=[code]),
        "seconds": int(seconds),
        "idle_minutes": idle_minutes,
    }
    return fill("node/launch.py", values)


def fill(template: str, values: Mapping[str, object]) -> str:
    # One string literal holds every value, so none of them can become code.
    return render_to_string(template, {"values": json.dumps(json.dumps(values))[1:-1]})
