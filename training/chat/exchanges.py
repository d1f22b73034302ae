"""One request to /v1/chat/completions, from its body to its answer and its record."""

import time
from collections.abc import AsyncGenerator
from contextlib import aclosing

from django.utils import timezone

from nodeagent.protocol.errors import Refusal
from nodeagent.protocol.events import Piece
from training.chat import completions, finding, names, requests, traffic
from training.chat.answering import Asker
from training.chat.app_tokens import Caller
from training.chat.completions import Completion, Json
from training.chat.recording import Record, recorder

Stream = AsyncGenerator[str]


class Exchange:
    def __init__(self, caller: Caller, body: bytes, began: float) -> None:
        """It uses the database, so that a warm answer needs it no more."""
        self.caller, self.began, self.completion = caller, began, Completion()
        self.request = requests.parse(body)
        self.project = caller.project(self.request.model)
        self.refusal: Refusal | None = None
        try:
            model = names.live(self.project) if caller.app else names.find(self.project, self.request.model)
            self.asker = Asker(finding.Wish(model, private=bool(caller.app)), self.request.question)
            self.asker.target = finding.ready(self.asker.wish)
        except Refusal as refusal:
            self.refusal = refusal

    async def answer(self) -> Json | Stream:
        try:
            if self.refusal:
                raise self.refusal
            news = self.asker.news()
            if self.request.stream:  # a refusal that comes before any news still gets its own status
                return self._stream(self._events(await anext(news)), news)
            async with aclosing(news):
                choices = [c async for each in news if isinstance(each, Piece) for c in self._choices(each)]
        except Refusal as refusal:
            await self._record(refusal.status)
            raise
        await self._record(200)
        return self.completion.whole(choices)

    async def _stream(self, first: str, news: AsyncGenerator[Piece | str]) -> Stream:
        async with aclosing(news):
            yield first
            try:
                async for each in news:
                    if events := self._events(each):
                        yield events
            except Refusal as refusal:
                await self._record(refusal.status)
                yield completions.event(completions.error(refusal))
                return
        await self._record(200)
        with_usage = self.request.stream_options.include_usage
        yield (
            self.completion.chunk([], usage=self.completion.usage) if with_usage else ""
        ) + completions.DONE

    def _events(self, news: Piece | str) -> str:
        if isinstance(news, str):
            return completions.comment(news)
        return "".join(self.completion.chunk([each]) for each in self._choices(news))

    def _choices(self, piece: Piece) -> list[Json]:
        self.completion.head["model"] = self.asker.wish.model.name(self.caller.user)
        return self.completion.choices(piece)

    async def _record(self, status: int) -> None:
        counts = traffic.of_request(time.monotonic() - self.began, status)
        await recorder.add(Record(self.project.pk, timezone.now(), counts))
