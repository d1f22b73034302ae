"""Has a machine answer a question, and asks another if the first is lost before the asker has had a word."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing

from machines import lines
from nodeagent.protocol.chat import Question
from nodeagent.protocol.errors import Refusal
from nodeagent.protocol.events import Piece
from training.chat import finding, jobs, names, older_agents
from training.chat.finding import Lost, Target, Wait, Wish
from training.chat.names import ChatModel
from training.chat.threads import in_thread

News = AsyncGenerator[Piece | str]
TRIES = 4
LOOK_SECONDS = 0.25
REPEAT_SECONDS = 15  # proxies cut a response that stays silent
WARM_SECONDS = 5  # within which a student that is loaded accepts or refuses a question


class TooLong(Refusal):
    """The conversation is past the student's context."""


class Asker:
    def __init__(self, wish: Wish, question_for: Callable[[ChatModel], Question]) -> None:
        self.wish, self.question_for = wish, question_for
        self.question = question_for(wish.model)
        self.target: Target | None = None
        self.begun = False  # some of an answer has been given out
        self.said, self.said_at = "", time.monotonic()

    async def news(self) -> News:
        """The answers' pieces, and sentences that say what they wait for. Closing it stops them."""
        for left in reversed(range(TRIES)):
            try:
                async with aclosing(self._try()) as news:
                    async for each in news:
                        yield each
                return
            except Lost:
                if self.begun or not left:
                    raise
            self.target = None
            await in_thread(self._follow_promotions)

    def _follow_promotions(self) -> None:
        self.wish.model = names.anew(self.wish.model)
        self.question = self.question_for(self.wish.model)

    async def _try(self) -> News:
        found: Target | Wait = self.target if self.target else await in_thread(finding.find, self.wish)
        while isinstance(found, Wait):
            if self._is_news(found.status, 0):
                yield found.status
            await asyncio.sleep(LOOK_SECONDS)
            self.wish.avoided.clear()  # no other will serve, and the fault may have been Redis's
            found = await in_thread(finding.find, self.wish, found.job)
        held = []  # an answer that is not streamed can begin again at any point
        async with aclosing(self._ask(found)) as news:
            async for each in news:
                if isinstance(each, Piece) and not self.question.streamed:
                    held.append(each)
                    continue
                self.begun |= isinstance(each, Piece) and bool(
                    each.content or each.reasoning or each.finish or each.logprobs
                )
                yield each
        for piece in held:
            yield piece

    async def _ask(self, target: Target) -> News:
        question, accepted = self.question, False
        pieces = (
            lines.ask(target.connection, target.attempt, question.model_dump_json(), question.n)
            if target.direct
            else older_agents.ask(target.job, question)
        )
        jobs.OPEN[target.job] += 1
        try:
            async with aclosing(pieces):
                async for piece in pieces:
                    if piece:
                        accepted, self.said_at = True, time.monotonic()
                        yield checked(piece, question.n)
                        continue
                    status = await in_thread(finding.status_of, target.job)
                    if self._is_news("Answering" if accepted else status, WARM_SECONDS * target.loaded):
                        yield self.said
        except lines.Cut:
            self.wish.avoided.add(target.connection)
            raise Lost(f"{target.machine} has lost its connection, so the answer is lost.") from None
        finally:
            jobs.OPEN[target.job] -= 1
            if not jobs.OPEN[target.job]:
                del jobs.OPEN[target.job]

    def _is_news(self, status: str, patience: float) -> bool:
        if time.monotonic() - self.said_at < (REPEAT_SECONDS if status == self.said else patience):
            return False
        self.said, self.said_at = status, time.monotonic()
        return True


def checked(piece: Piece, answers: int) -> Piece:
    if piece.finish == "elsewhere":
        raise Lost(piece.error)
    if piece.finish in ("too_long", "refused", "failed"):
        error = TooLong if piece.finish == "too_long" else Refusal
        raise error(piece.error, 503 if piece.finish == "failed" else 400)
    if piece.index >= answers:
        raise Refusal("The machine gave an answer that was not asked for.", 502)
    return piece
