"""A real Ollama on loopback, with a models folder of its own."""

import os
import shutil
import signal
import socket
import subprocess
import time
from contextlib import contextmanager

import httpx

from tests.support import missing


class Ollama:
    def __init__(self, home):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.host = f"127.0.0.1:{probe.getsockname()[1]}"
        own = {"OLLAMA_HOST": self.host, "OLLAMA_NO_CLOUD": "1", "OLLAMA_MODELS": str(home / "models")}
        self.environment = os.environ | own | {"HOME": str(home)}
        self.log = home / "ollama.log"
        self.client = httpx.Client(base_url=f"http://{self.host}", trust_env=False, timeout=90)

    def said(self):
        return self.log.read_text(errors="replace")

    def post(self, path, **fields):
        response = self.client.post(path, json=fields | {"stream": False})
        assert response.is_success, (response.text, self.said()[-2000:])
        return response.json()

    def create(self, tag, folder):
        """From the Modelfile in `folder`, as its user would."""
        command = ["ollama", "create", tag, "-f", "Modelfile"]
        done = subprocess.run(command, cwd=folder, env=self.environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-2000:]

    def chat(self, tag, messages, options=None, **fields):
        options = {"num_thread": 1} | (options or {})
        return self.post("/api/chat", model=tag, messages=messages, options=options, **fields)

    def rendered(self, tag, messages, tools=None):
        reply = self.chat(tag, messages, tools=tools, _debug_render_only=True)
        return reply["_debug_info"]["rendered_template"]

    def wait(self, process):
        while process.poll() is None:
            try:
                return self.client.get("/api/version")
            except httpx.ConnectError:
                time.sleep(0.05)
        raise AssertionError(self.said())


@contextmanager
def serving(home):
    if not shutil.which("ollama"):
        missing("Ollama is not on PATH")
    ollama = Ollama(home)
    with ollama.log.open("wb") as log:
        process = subprocess.Popen(
            ["ollama", "serve"], env=ollama.environment, stdout=log, stderr=log, start_new_session=True
        )
    try:
        ollama.wait(process)
        yield ollama
    finally:
        ollama.client.close()
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)  # with the runners that it started
        process.wait()
