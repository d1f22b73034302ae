"""Reads a job's events file as numbered events, and remembers how far the hub has stored them.

The file is the spool. An event's number is its place among the lines that are not blank, so numbers
survive a restart of the agent with nothing else written down.
"""

import re
import threading
from collections import deque
from pathlib import Path

from pydantic import ValidationError

from nodeagent.protocol.events import EVENT, Event, Log, cut_line

LINE_BYTES = 200_000
BATCH_BYTES = 200_000  # with one more line, still within a WebSocket message
TERMINAL_CODES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


def parse(line: bytes) -> Event:
    try:
        event = EVENT.validate_json(line)
    except ValidationError:
        # Something that a library printed. Of a progress bar's redraws, the last one counts.
        event = Log(text=TERMINAL_CODES.sub("", line.decode(errors="replace")).rstrip().rpartition("\r")[2])
    event.text = cut_line(event.text)
    return event


class Spool:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.stored = 0
        self._offset = 0
        self._unsent: deque[tuple[Event, int]] = deque()  # those after `stored`, each with its size
        self._lock = threading.Lock()

    def batch(self) -> tuple[int, list[Event]]:
        """The oldest events that the hub lacks, and the number of the first."""
        with self._lock:
            self._fill()
            return self.stored + 1, [event for event, _ in self._unsent]

    def acknowledge(self, stored: int) -> None:
        with self._lock:
            if stored < self.stored:  # the hub was put back to an earlier backup
                self.stored, self._offset, self._unsent = 0, 0, deque()
            while self.stored < stored and (self._unsent or self._fill()):
                self._unsent.popleft()
                self.stored += 1

    def _fill(self) -> bool:
        size = sum(size for _, size in self._unsent)
        try:
            file = self.path.open("rb")
        except FileNotFoundError:
            return False
        with file:
            file.seek(self._offset)
            while size < BATCH_BYTES:
                line = rest = file.readline(LINE_BYTES)
                while len(rest) == LINE_BYTES and not rest.endswith(b"\n"):
                    rest = file.readline(LINE_BYTES)
                if not rest.endswith(b"\n"):
                    break  # still being written
                self._offset = file.tell()
                if line.strip():
                    event = parse(line)
                    self._unsent.append((event, len(event.model_dump_json().encode())))
                    size += self._unsent[-1][1]
        return bool(self._unsent)


def last_lines(path: Path, count: int = 8) -> list[str]:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 20_000))
        return [text for line in file if (text := parse(line).text.strip())][-count:]
