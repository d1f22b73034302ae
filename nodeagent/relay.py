"""Carries a chat's messages between the machine's socket and its engine. Neither side waits for the other."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, Pipe
from queue import SimpleQueue

from nodeagent.protocol.messages import Ask


class Relay:
    def __init__(self, to_hub: Callable[[str], None]) -> None:
        self.to_hub, self.is_open = to_hub, False
        self._asks: SimpleQueue[Ask | None] = SimpleQueue()  # they wait here while the engine loads

    def put(self, ask: Ask) -> None:
        self._asks.put(ask)

    @contextmanager
    def open(self) -> Iterator[int]:
        """Gives the descriptor that the engine is to inherit."""
        own, engines = Pipe()
        threads = [threading.Thread(target=work, args=[own], daemon=True) for work in (self._down, self._up)]
        for thread in threads:
            thread.start()
        try:
            self.is_open = True
            yield engines.fileno()
        finally:
            self.is_open = False
            self._asks.put(None)
            engines.close()
            for thread in threads:
                thread.join(5)

    def _down(self, engine: Connection) -> None:
        with suppress(OSError):
            while ask := self._asks.get():
                engine.send_bytes(ask.model_dump_json().encode())

    def _up(self, engine: Connection) -> None:
        with suppress(OSError, EOFError):
            while True:
                self.to_hub(engine.recv_bytes().decode())
