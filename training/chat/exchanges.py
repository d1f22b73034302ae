"""One request to /v1/chat/completions: its route, its answer, and its record."""

import asyncio
import random
import time
from collections import Counter
from collections.abc import AsyncGenerator, Coroutine
from contextlib import aclosing, suppress
from itertools import chain
from typing import Any

from django.conf import settings
from django.utils import timezone

from nodeagent.protocol.errors import Refusal
from nodeagent.protocol.events import Piece
from nodeagent.protocol.shapes import Shape
from training.chat import completions, finding, names, requests, teacher, thresholds, traffic
from training.chat.answering import Asker
from training.chat.app_tokens import Caller
from training.chat.completions import Completion, Json
from training.chat.recording import Record, recorder
from training.chat.teacher import Away, Teacher
from training.chat.threads import in_thread
from training.models import Serving
from training.requests.keeping import Served, schema_of

Stream = AsyncGenerator[str]
Route = Serving.Route
UNSEEN: set[asyncio.Task[None]] = set()  # the loop itself keeps only weak references
GREEDY = {"temperature": 0, "presence_penalty": 0, "frequency_penalty": 0}


class Exchange:
    def __init__(self, caller: Caller, body: bytes, began: float, hops: int = 0) -> None:
        """It uses the database, so that a warm answer needs it no more."""
        self.caller, self.began, self.body = caller, began, requests.document(body)
        self.head = requests.parse(requests.Head, self.body)
        self.project = caller.project(self.head.model)
        self.serving: Serving | None = getattr(self.project, "serving", None)
        if not (caller.app or self.project.access(caller.user).edits):
            self.serving = None  # a viewer tries the adapter: no teacher is paid, and nothing is kept
        self.teacher: Teacher | None = None
        self.route: str = Route.STUDENT
        serving, is_live = self.serving, bool(caller.app) or ":" not in self.head.model
        if serving and serving.on and is_live and not caller.on_a_page:
            self.teacher, self.route = Teacher(serving, hops) if serving.teacher else None, serving.route
        self.served = Served(self.body, timezone.now(), caller.app.pk if caller.app else None)
        self.threshold = serving.usable_threshold if serving and self.route == Route.SURE else None
        self.counts = Counter[str]()
        self.asker: Asker | Refusal | None = None
        if self.route in (Route.STUDENT, Route.SURE):
            self._prepare(patient=not self.teacher, whole=self.route == Route.SURE)

    def _prepare(self, patient: bool, whole: bool = False) -> None:
        """With `whole`, the adapter answers as in its exam, and nothing is given out before the end."""
        try:
            self.request = requests.parse(requests.Request, self.body)
            asked = self.request.model_copy(update=GREEDY | {"stream": False}) if whole else self.request
            model = names.live(self.project) if self.caller.app else names.find(self.project, self.head.model)
            self.asker = Asker(finding.Wish(model, bool(self.caller.app), patient), asked.question)
            self.asker.target = finding.ready(self.asker.wish)
        except Refusal as refusal:
            self.asker = refusal

    async def answer(self) -> Json | Stream:
        try:
            return await self._routed()
        except Refusal as refusal:
            await self._record(refusal.status)
            raise

    async def _routed(self) -> Json | Stream:
        if not self.teacher and self.route == Route.STUDENT:
            return await self._by_adapter()
        assert self.serving
        if self.route == Route.STUDENT:
            with suppress(Refusal, TimeoutError):
                async with asyncio.timeout(settings.ADAPTER_SECONDS):
                    return await self._by_adapter(committed=False)
        self.served.drawn = self.route != Route.STUDENT and (
            self.route != Route.SURE or not self.threshold or random.random() < self.serving.check_share
        )
        pieces = await self._if_examined() if self.route == Route.SURE else None
        if pieces and self.threshold and (self.served.confidence or 0) >= self.threshold:
            return await self._from(pieces)
        try:
            return await self._by_teacher()
        except Away as away:
            if self.route != Route.STUDENT and self.serving.fallback == Serving.Fallback.ERROR:
                raise
            return await self._unsure(pieces, away)

    async def _if_examined(self) -> list[Piece] | None:
        """The adapter's answer, unless the request is of a kind that its exam says nothing about."""
        assert self.serving
        if not isinstance(self.asker, Asker):
            return None
        question, round = self.asker.question, self.asker.wish.model.round
        own, constant = (
            thresholds.parts_of(question.messages, question.tools),
            self.serving.threshold.constant,
        )
        schemas = round.form.schemas or [""]
        known = (
            len(schemas) > 1
            or schema_of(self.body) in schemas
            or question.shape == self.project.shape != Shape()
        )
        usable = known and question.n == 1 and all(own[name] == constant[name] for name in constant)
        pieces = await self._unseen_answer() if usable and self.threshold else None
        if self.served.drawn and self.threshold:
            self.served.check = self.serving.threshold.basis
        # A promotion may have come between two tries, and the threshold is not that adapter's.
        return pieces if self.asker.wish.model.round == round else None

    async def _unseen_answer(self) -> list[Piece] | None:
        with suppress(Refusal, TimeoutError):
            async with asyncio.timeout(settings.ADAPTER_SECONDS), aclosing(self._asker().news()) as news:
                pieces = [each async for each in news if isinstance(each, Piece)]
            self._note_adapter(completions.joined(chain.from_iterable(map(Completion().choices, pieces))))
            return pieces
        return None

    def _asker(self) -> Asker:
        if isinstance(self.asker, Refusal):
            raise self.asker
        assert self.asker
        return self.asker

    def _note_adapter(self, choices: list[Json]) -> None:
        self.served.round = self._asker().wish.model.round.pk
        self.served.adapter_said, self.served.confidence = said_in(choices), choices[0].get("confidence")

    async def _unsure(self, pieces: list[Piece] | None, away: Away) -> Json | Stream:
        marked = self.route != Route.STUDENT
        self.counts["unsure"] += marked
        try:
            if pieces:
                return await self._from(pieces, marked)
            await in_thread(self._prepare, True)
            return await self._by_adapter(unsure=marked)
        except Refusal as refusal:
            self.counts["unsure"] = 0
            raise Away(f"{away} The adapter cannot answer either. {refusal}") from None

    async def _from(self, pieces: list[Piece], unsure: bool = False) -> Json | Stream:
        async def news() -> AsyncGenerator[Piece | str]:
            for piece in pieces:
                yield piece

        return await self._by_adapter(news(), unsure=unsure)

    async def _by_adapter(
        self, news: AsyncGenerator[Piece | str] | None = None, committed: bool = True, unsure: bool = False
    ) -> Json | Stream:
        """Unless it is `committed`, a stream begins only with its first words, so that the teacher can take
        over until then. Either way a refusal that comes before any news still gets its own status."""
        completion, news = Completion(), news or self._asker().news()
        completion.head |= {"unsure": True} if unsure else {}
        parts = self._adapter_parts(completion, news)
        if self.head.stream:
            first = await anext(parts)
            while not (committed or self._asker().begun):
                first += await anext(parts)
            return self._stream(first, parts)
        async with aclosing(parts):
            async for _ in parts:
                pass
        return completion.whole(self.choices)

    async def _adapter_parts(self, completion: Completion, news: AsyncGenerator[Piece | str]) -> Stream:
        self.choices: list[Json] = []
        async with aclosing(news):
            async for each in news:
                if isinstance(each, str):
                    yield completions.comment(each)
                    continue
                completion.head["model"] = self._asker().wish.model.name(self.caller.user)
                self.choices += (new := completion.choices(each))
                if new and self.head.stream:
                    yield "".join(completion.chunk([choice]) for choice in new)
        self._note_adapter(completions.joined(self.choices))
        self.served.uid, self.counts["adapter"] = str(completion.head["id"]), 1
        if self.teacher:
            self.counts["saved"] = traffic.money(
                teacher.estimate(self.teacher.endpoint, self.body, self.served.adapter_said)
            )
        await self._record(
            200, self._check_with_teacher() if self.served.check and not self.counts["unsure"] else None
        )
        with_usage = self.request.stream_options.include_usage
        yield (completion.chunk([], usage=completion.usage) if with_usage else "") + completions.DONE

    async def _by_teacher(self) -> Json | Stream:
        if not self.teacher:
            raise Away("The project's teacher has been removed. Choose another, or the route `student`.")
        parts = self._teacher_parts(self.body)
        if self.head.stream:
            events = self._teacher_events(parts)
            return self._stream(await anext(events), events)
        whole = [each async for each in parts if isinstance(each, dict)]
        if len(whole) != 1:
            raise Away("The teacher gave a stream, which was not asked for.")
        await self._taught()
        return whole[0]

    async def _teacher_events(self, parts: AsyncGenerator[Json | str]) -> Stream:
        ended = False
        async with aclosing(parts):
            async for part in parts:
                if isinstance(part, str) and part.removeprefix("data:").strip() == "[DONE]":
                    ended = True  # it follows the record, since a client hangs up as soon as it has this
                elif isinstance(part, dict) and part.get("object") == "chat.completion":
                    raise Away("The teacher gave no stream, which was asked for.")
                else:
                    yield completions.event(part) if isinstance(part, dict) else f"{part}\n\n"
        await self._taught()
        yield completions.DONE * ended

    async def _teacher_parts(self, body: Json) -> AsyncGenerator[Json | str]:
        """What is paid for counts, even if the app hangs up halfway."""
        assert self.teacher
        choices, usage, uid, left = list[Json](), None, "", True
        try:
            async with aclosing(self.teacher.answer(body)) as parts:
                async for part in parts:
                    if isinstance(part, dict):
                        choices += [each for each in part.get("choices") or [] if isinstance(each, dict)]
                        usage, uid = part.get("usage") or usage, uid or str(part.get("id") or "")
                    yield part
            left = False
        except Refusal:
            left = False
            raise
        finally:
            with suppress(TypeError, AttributeError):  # its chunks are not in OpenAI's shape
                choices = completions.joined(choices) if body.get("stream") else choices
                self.served.teacher, self.served.teacher_said = self.teacher.title, said_in(choices)
            if choices or left:
                said = [each.get("message") for each in choices]
                spent = Counter(spent=traffic.money(self.teacher.cost(body, usage, said)))
                await recorder.add(Record(self.project.pk, timezone.now(), spent))
        self.served.uid = self.served.uid or uid

    async def _taught(self) -> None:
        self.served.by_teacher, self.counts["teacher"] = True, 1
        compared = self.route == Route.SHADOW or (self.route == Route.SURE and not self.threshold)
        await self._record(200, self._check_with_adapter() if compared and self.project.live_id else None)

    async def _check_with_adapter(self) -> None:
        await in_thread(self._prepare, False, True)
        await self._unseen_answer()

    async def _check_with_teacher(self) -> None:
        whole = {name: value for name, value in self.body.items() if name not in ("stream", "stream_options")}
        with suppress(Refusal):
            async for _ in self._teacher_parts(whole):
                pass

    async def _stream(self, first: str, rest: Stream) -> Stream:
        async with aclosing(rest):
            yield first
            try:
                async for events in rest:
                    yield events
            except Refusal as refusal:
                await self._record(refusal.status)
                yield completions.event(completions.error(refusal))

    async def _record(self, status: int, afterwards: Coroutine[Any, Any, None] | None = None) -> None:
        """`afterwards` gets the other model's answer, for which the app does not wait."""

        def record(counts: Counter[str], final: bool) -> Record:
            served = self.served if status == 200 and self.serving else None
            return Record(
                self.project.pk, timezone.now(), counts, served, self.head.store is not False, final
            )

        async def later(work: Coroutine[Any, Any, None]) -> None:
            await work
            await recorder.add(record(Counter(), final=True))

        counts = traffic.of_request(time.monotonic() - self.began, status)
        await recorder.add(record(counts + self.counts, final=not afterwards))
        if afterwards:
            UNSEEN.add(task := asyncio.create_task(later(afterwards)))
            task.add_done_callback(UNSEEN.discard)


def said_in(choices: list[Json]) -> Json | None:
    """The first answer, if it is whole."""
    whole = choices and choices[0].get("finish_reason") in ("stop", "tool_calls")
    return message if whole and isinstance(message := choices[0].get("message"), dict) else None
