"""Runs llama.cpp's programs, so that they obey a stop and never outlive the engine."""

import http.client
import json
import os
import re
import secrets
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import psutil

from nodeagent.engine.job import Ending
from nodeagent.protocol.errors import Refusal
from nodeagent.protocol.exporting import LLAMA_QUANTIZE, LLAMA_SERVER
from nodeagent.protocol.messages import Result

Tick = Callable[[], None]  # called while waiting; it may raise to give up
LOOPBACK = "127.0.0.1"
# Its input closes however the engine ends, SIGKILL included, on any system.
WATCHDOG = ["sh", "-c", 'read _; kill -9 "$0"']


class DeclinedError(Ending):
    """The server is well, and answered a request with an error."""


def program(name: str) -> str:
    if path := shutil.which(name):
        return path
    raise Refusal(
        f"This machine has no {name}. Install llama.cpp there (conda-forge and Homebrew have it), and start "
        "the node agent again."
    )


def version() -> str:
    """Of the llama.cpp on this machine, as its build number and commit."""
    if not (path := shutil.which(LLAMA_SERVER)):
        return "unknown"
    said = subprocess.run([path, "--version"], capture_output=True, text=True, errors="replace")
    match = re.search(r"^version: (.+)", said.stderr + said.stdout, re.MULTILINE)
    return match[1] if match else "unknown"


def threads() -> int:
    """llama.cpp's threads spin as they wait, so one more than there are cores slows it many times over."""
    if (asked := os.environ.get("OMP_NUM_THREADS", "")).isdigit():
        return max(1, int(asked))
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, psutil.cpu_count(logical=False) or allowed)


@dataclass
class Child:
    name: str
    process: subprocess.Popen[bytes]
    output: IO[bytes]

    def failure(self, what: str) -> Ending:
        self.output.seek(0)
        lines = self.output.read().decode(errors="replace").splitlines()[-8:]
        detail = "\n".join([f"{self.name} {what}. Its last lines:", *lines])
        return Ending(Result(outcome="crashed", cause="llama.cpp", detail=detail))


@contextmanager
def running(name: str, arguments: Sequence[object], **variables: str) -> Iterator[Child]:
    # llama.cpp takes any option from the environment, where the machine's owner may have set their own.
    environment = {
        key: value for key, value in os.environ.items() if not key.startswith("LLAMA_")
    } | variables
    command = [program(name), *map(str, arguments)]
    with tempfile.TemporaryFile("a+b") as output:
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=environment
        )
        with process, subprocess.Popen([*WATCHDOG, str(process.pid)], stdin=subprocess.PIPE) as watchdog:
            try:
                yield Child(name, process, output)
            finally:
                watchdog.kill()
                process.kill()


def quantize(source: Path, target: Path, quant: str, tick: Tick) -> None:
    with running(LLAMA_QUANTIZE, [source, target, quant.upper(), threads()]) as child:
        while child.process.poll() is None:
            tick()
            time.sleep(0.05)
        if child.process.returncode:
            raise child.failure("failed")


class Server:
    def __init__(self, child: Child, port: int, key: str, pulse: Tick) -> None:
        self.child, self.port, self.key, self.pulse = child, port, key, pulse
        self._thread = ThreadPoolExecutor(1)

    def is_ready(self) -> bool:
        if self.child.process.poll() is not None:
            raise self.child.failure("could not load the file")
        with suppress(OSError, http.client.HTTPException):
            return self._request("GET", "/props", None)[0] == http.client.OK
        return False

    def post(self, path: str, **fields: Any) -> Any:
        """A long prompt can take minutes on a CPU, so the pulse goes on for as long as the server works."""
        reply = self._thread.submit(self._request, "POST", path, json.dumps(fields).encode())
        used = 0.0
        while not wait([reply], timeout=2).done:
            with suppress(psutil.Error):
                before, used = used, sum(psutil.Process(self.child.process.pid).cpu_times()[:2])
                if used > before:
                    self.pulse()
        try:
            status, body = reply.result()
        except (OSError, http.client.HTTPException) as error:
            raise self.child.failure("stopped answering") from error
        if status != http.client.OK:
            raise DeclinedError(
                self.child.failure(f"refused {path}: {body[:300].decode(errors='replace')}").result
            )
        return json.loads(body.decode(errors="replace"))

    def tokenize(self, text: str) -> list[int]:
        return self.post("/tokenize", content=text, add_special=False, parse_special=True)["tokens"]

    def _request(self, method: str, path: str, body: bytes | None) -> tuple[int, bytes]:
        connection = http.client.HTTPConnection(LOOPBACK, self.port)
        try:
            headers = {"Authorization": f"Bearer {self.key}", "Content-Type": "application/json"}
            connection.request(method, path, body, headers)
            response = connection.getresponse()
            return response.status, response.read()
        finally:
            connection.close()


@contextmanager
def serving(
    file: Path,
    context: int,
    options: Sequence[object] = (),
    tick: Tick = lambda: None,
    pulse: Tick = lambda: None,
) -> Iterator[Server]:
    """On loopback, behind a key, since others may use this computer."""
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        port, key = probe.getsockname()[1], secrets.token_hex()
    arguments = ["--model", file, "--host", LOOPBACK, "--port", port, "--ctx-size", context, "--parallel", 1]
    # With Gemma's short window alone in the cache, no prompt's beginning could be reused.
    arguments += ["--threads", threads(), "--swa-full", "--cache-ram", 0, "--no-warmup", *options]
    with running(LLAMA_SERVER, arguments, LLAMA_API_KEY=key) as child:
        server = Server(child, port, key, pulse)
        while not server.is_ready():
            tick()
            time.sleep(0.02)
        yield server
