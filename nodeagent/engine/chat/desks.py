"""Where a chat job gets its questions and leaves its answers: a wire to its agent, or else its folder."""

import time
from collections.abc import Iterator
from multiprocessing.connection import Connection

from nodeagent.engine.job import Job
from nodeagent.protocol.chat import GONE, QUESTION
from nodeagent.protocol.events import Piece
from nodeagent.protocol.messages import Ask, Said


class Wire:
    paced = True  # its askers say how much they have read

    def __init__(self, descriptor: int) -> None:
        self.connection = Connection(descriptor)

    def arrivals(self, wait: float) -> Iterator[Ask]:
        while self.connection.poll(wait):
            yield Ask.model_validate_json(self.connection.recv_bytes())
            wait = 0

    def send(self, piece: Piece) -> None:
        self.connection.send_bytes(Said(piece=piece).model_dump_json(exclude={"piece": {"at"}}).encode())


class Folder:
    paced = False

    def __init__(self, job: Job) -> None:
        self.send, self.inputs = job.emit, job.folder.inputs
        self.seen: set[str] = set()

    def arrivals(self, wait: float) -> Iterator[Ask]:
        """Questions oldest first, and then who has gone."""
        time.sleep(wait)
        for start in (QUESTION, GONE):
            new = (path for path in self.inputs.glob(f"{start}*") if path.name not in self.seen)
            for path in sorted(new, key=lambda path: path.stat().st_mtime_ns):
                self.seen.add(path.name)
                key, text = path.name.removeprefix(start), path.read_text("utf-8")
                yield Ask(attempt=0, key=key, part=text, last=start == QUESTION, gone=start == GONE)
