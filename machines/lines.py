"""Carries a question to a chat job over its machine's socket, and the answer back. Nothing is stored.

The asker and the socket may be in different processes, and the layer between them may lose a message. So
the socket numbers what it passes on, and an asker who hears nothing checks that its question is still open.
"""

import asyncio
import time
from collections.abc import AsyncGenerator, Iterator
from dataclasses import dataclass, field
from typing import Any
from uuid import uuid4

from channels.layers import get_channel_layer

from nodeagent.protocol.chat import WINDOW
from nodeagent.protocol.events import Piece
from nodeagent.protocol.messages import Ask

Message = dict[str, Any]
PART = 60_000  # characters, which fit in a socket's message however they are escaped
QUIET_SECONDS = 1
CHECK_SECONDS = 5
ABANDONED_SECONDS = 600  # without a word from an asker, whose process may have died
ANSWERED = ("stop", "length")


class Cut(Exception):
    """The line is lost, and another may serve."""


def group(connection: str) -> str:
    return f"line-{connection}"


async def ask(connection: str, attempt: int, question: str, answers: int) -> AsyncGenerator[Piece | None]:
    """Gives None for each quiet second. Closing it stops the answers, and not reading it holds them up."""
    layer: Any = get_channel_layer()
    key, heard, read, told_at, checking = uuid4().hex, 0, 0, time.monotonic(), False

    def tell(**fields: Any) -> None:
        layer.tell(group(connection), {"type": "line", "key": key, "reply": name, **fields})

    with layer.inbox() as (name, inbox):
        try:
            tell(attempt=attempt, question=question, answers=answers)
            while answers:
                try:
                    async with asyncio.timeout(QUIET_SECONDS):
                        message = await inbox.get()
                except TimeoutError:
                    if time.monotonic() - told_at >= CHECK_SECONDS:
                        if checking:
                            raise Cut from None
                        told_at, checking = time.monotonic(), True
                        tell(read=read)
                    yield None
                    continue
                heard, checking = heard + 1, False
                if message.get("number") != heard:
                    raise Cut
                if "piece" in message:
                    piece = Piece.model_validate_json(message["piece"])
                    answers -= 1 if piece.finish in ANSWERED else answers if piece.finish else 0
                    yield piece
                    if not (read := read + 1) % (WINDOW // 4):
                        told_at = time.monotonic()
                        tell(read=read)
        finally:
            if answers:
                tell(gone=True)


@dataclass
class Line:
    attempt: int
    reply: str
    answers: int
    number: int = 0
    heard_at: float = field(default_factory=time.monotonic)


class Switchboard:
    """The questions that are open on one socket. Its machine can answer no others."""

    def __init__(self, layer: Any) -> None:
        self.layer, self.lines = layer, dict[str, Line]()

    def from_asker(self, message: Message) -> Iterator[Ask]:
        """What the machine must be told."""
        key = message["key"]
        if text := message.get("question"):
            self.lines[key] = line = Line(message["attempt"], message["reply"], message["answers"])
            for start in range(0, len(text), PART):
                part, last = text[start : start + PART], start + PART >= len(text)
                yield Ask(attempt=line.attempt, key=key, part=part, last=last)
        elif key not in self.lines:
            self.layer.tell(message["reply"], {"type": "line"})
        elif message.get("gone"):
            yield Ask(attempt=self.lines.pop(key).attempt, key=key, gone=True)
        else:
            (line := self.lines[key]).heard_at = time.monotonic()
            self._pass_on(line)
            yield Ask(attempt=line.attempt, key=key, read=message["read"])

    def from_machine(self, piece: Piece) -> None:
        if line := self.lines.get(piece.question):
            self._pass_on(line, piece=piece.model_dump_json())
            line.answers -= 1 if piece.finish in ANSWERED else line.answers if piece.finish else 0
            if not line.answers:
                del self.lines[piece.question]

    def abandoned(self, now: float) -> Iterator[Ask]:
        for key in [key for key, line in self.lines.items() if now - line.heard_at > ABANDONED_SECONDS]:
            self.layer.tell((line := self.lines.pop(key)).reply, {"type": "line"})
            yield Ask(attempt=line.attempt, key=key, gone=True)

    def close(self) -> None:
        while self.lines:
            self.layer.tell(self.lines.popitem()[1].reply, {"type": "line"})

    def _pass_on(self, line: Line, **fields: str) -> None:
        line.number += 1
        self.layer.tell(line.reply, {"type": "line", "number": line.number, **fields})
