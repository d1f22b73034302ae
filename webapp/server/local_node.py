"""Joins the hub's own computer, through the same node script as any other."""

import os
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

from django.conf import settings

from machines.fleet import joining, script
from machines.models import Machine
from webapp.accounts.models import Hub, User
from webapp.accounts.secrets import digest
from webapp.server import tether

HUBS_OWN = ("ROUNDHOUSE_SECRET_KEY", "DATABASE_URL", "REDIS_URL", "AWS_SECRET_ACCESS_KEY")


def start(owner: User, local_url: str) -> subprocess.Popen[bytes]:
    home = Path(os.environ.get("ROUNDHOUSE_NODE_HOME") or settings.HOME / "node").expanduser()
    token = home / Hub.get().uid.hex / "token"
    code = ""
    if not (token.exists() and Machine.objects.active().filter(digest=digest(token.read_text())).exists()):
        code = joining.mint(owner, name="local", lasts=timedelta(minutes=10))[1]
    path = settings.HOME / "local-node.py"
    path.write_text(script.render(local_url, code, "shell"), "utf-8")
    env = {name: value for name, value in os.environ.items() if name not in HUBS_OWN}
    return tether.start(
        [sys.executable, path], env=env | {"ROUNDHOUSE_NODE_HOME": str(home)}, stdout=sys.stderr
    )
