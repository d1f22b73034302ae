"""`roundhouse serve` and `web`: one process, from its first socket to its end."""

import gc
import os
import socket
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

from webapp.server.embedded import EmbeddedServer  # isort: skip  (before anything imports Twisted)

from django.db import connection

from nodeagent.lifetime import on_leave_signals
from nodeagent.protocol.errors import Refusal
from webapp.accounts import first_account
from webapp.accounts.models import Hub, User
from webapp.asgi import application
from webapp.server import database, local_node, tunnel
from webapp.server.daphne import BoundedServer

CHILD_EXIT_SECONDS = 120


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


class Serving:
    def __init__(self, host: str, port: int, background: bool = True) -> None:
        """Without `background` it is one of a scaled hub's web processes, and runs no worker and no beat."""
        self.background = background
        self._lock = database.hold_home() if background else None
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            with socket.create_server((host, port), family=family) as probe:
                self.host, self.port = probe.getsockname()[:2]
        except OSError as error:
            raise Refusal(f"Cannot listen on {host}:{port}: {error.strerror}. Try another --port.") from None
        local = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host)
        self.url = f"http://[{local}]:{self.port}" if ":" in local else f"http://{local}:{self.port}"
        self.children: list[subprocess.Popen[Any]] = []
        self._stopping = threading.Event()

    def run(self, then: Callable[[], int | None]) -> NoReturn:
        """Serves until a signal comes, or until `then`, which runs beside it, returns an exit status."""
        if self.background:
            Hub.set(tunnel_url="")
        connection.close()
        interface = self.host.replace(":", r"\:")
        server = (EmbeddedServer if self.background else BoundedServer)(
            application,
            endpoints=[f"tcp:port={self.port}:interface={interface}:backlog=512"],
            signal_handlers=False,
            ready_callable=lambda: threading.Thread(target=self._beside, args=[then], daemon=True).start(),
        )
        on_leave_signals(lambda: threading.Thread(target=self.stop, args=[0]).start())
        gc.freeze()  # what is loaded by now stays
        # A thread that has waited for the database or a socket gets the interpreter back this soon. At the
        # default 5 ms, a page's dozens of queries take tenths of a second beside a busy thread.
        sys.setswitchinterval(0.001)
        server.run()
        self.stop(1)
        os._exit(1)

    def _beside(self, then: Callable[[], int | None]) -> None:
        try:
            status = then()
        except Refusal as refusal:
            say(str(refusal))
            status = 1
        except Exception:  # or the hub would run on, with nothing left to end it
            traceback.print_exc()
            status = 1
        connection.close()
        if status is not None:
            self.stop(status)

    def stop(self, status: int) -> None:
        if self._stopping.is_set():
            return
        self._stopping.set()
        for child in reversed(self.children):
            child.terminate()
            with suppress(subprocess.TimeoutExpired):
                child.wait(CHILD_EXIT_SECONDS)
            child.kill()
        sys.stdout.flush()
        # Nothing needs a gentler end: all that was acknowledged is committed, and the sweep finds the rest.
        os._exit(status)

    def setup_link(self) -> str | None:
        return self.url + first_account.path() if first_account.is_wanted() else None

    def open_tunnel(self) -> None:
        def opened(address: str) -> None:
            Hub.set(tunnel_url=address)
            say(f"Other computers reach it at {address}")

        def closed(last_words: str) -> None:
            Hub.set(tunnel_url="")
            if not self._stopping.is_set():
                say(f"cloudflared has ended, so the tunnel is closed. It said: {last_words}")

        self.children.append(tunnel.start(self.url, opened, closed))

    def join_own_computer(self, owner: User | None = None) -> subprocess.Popen[bytes]:
        """A machine needs an owner, so on a new hub this waits for the first account."""
        while not (owner := owner or User.objects.filter(is_active=True).order_by("-is_staff", "pk").first()):
            time.sleep(0.5)
        self.children.append(local_node.start(owner, self.url))
        return self.children[-1]
