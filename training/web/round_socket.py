"""Keeps a round's page up to date, from the event numbers that the page says it has."""

import asyncio
import math
import time
from collections.abc import Mapping, Sequence
from typing import Any

from channels.db import database_sync_to_async
from django.template.loader import render_to_string

from machines import wake
from machines.models import Event
from machines.web.page_socket import PageSocket
from nodeagent.protocol.errors import Refusal
from training.models import Round
from training.rounds import chart, log
from training.web.round_views import live_context

REDRAW_ON = {"state", "checkpoint", "validation", "damaged"}
PARTS = ("head", "result", "exports", "details")
REDRAW_SECONDS = 1


class RoundSocket(PageSocket):
    cursor: log.Cursor | None = None
    first_steps: list[int | None] | None = None
    parts: Mapping[str, str] = {}
    round: Round | None = None
    watched: Sequence[int] = ()  # the jobs whose news changes the page
    drawn_at = -math.inf
    chart_stale = redraw_owed = False
    reminder: asyncio.Task[None] | None = None  # brings a redraw that is owed, if no news does

    def find(self) -> Round | None:
        pk = self.scope["url_route"]["kwargs"]["pk"]
        return Round.objects.visible_to(self.user).with_status().filter(pk=pk).first()

    def admit(self) -> list[str]:
        round = self.find() if super().admit() else None
        return [wake.group("job", job.pk) for job in round.jobs] if round else []

    def is_still_allowed(self) -> bool:
        return super().is_still_allowed() and bool(self.find())

    async def receive_json(self, content: Any, **kwargs: Any) -> None:
        """The page's first message is its cursor; a page that has just loaded has none."""
        if self.cursor is None and isinstance(content, str):
            try:
                self.cursor = log.parse(content) or None
            except Refusal:
                await self.close()
                return
        await super().receive_json(content)

    async def send_news(self) -> None:
        if not (news := await database_sync_to_async(self.news)()):
            await self.close()
            return
        groups = [wake.group("job", pk) for pk in self.watched]
        if not set(groups) <= set(self.groups or []):  # a run or sitting has begun, and may have news already
            await self.listen(*groups)
            self.stale = True
        await self.send_json(news)
        if self.redraw_owed and not self.reminder:
            self.reminder = asyncio.create_task(self.remind())

    async def remind(self) -> None:
        await asyncio.sleep(self.drawn_at + REDRAW_SECONDS - time.monotonic())
        self.reminder = None
        await self.wake({})

    async def disconnect(self, code: int) -> None:
        if self.reminder:
            self.reminder.cancel()

    def news(self) -> dict[str, Any] | None:
        """Lines and points go at once. The rest costs far more, and waits for its turn."""
        news: dict[str, Any] = {"parts": {}}
        due = time.monotonic() - self.drawn_at >= REDRAW_SECONDS
        self.redraw_owed = not due
        if due or self.cursor is None:
            self.round = self.find()
        if not (round := self.round):
            return None
        events: list[Event] = []
        if self.cursor is None:
            self.cursor = log.end(round.jobs)
            news["tail"] = log.before(round.jobs, self.cursor).model_dump()
        else:
            events, self.cursor, more = log.events_after(round.jobs, self.cursor)
            self.stale = self.stale or more
        self.chart_stale |= any(
            round.searching or round.options.objective != "sft" or event.kind in REDRAW_ON for event in events
        )
        steps = [event for event in events if event.kind == "step" and event.job_id == round.job_id]
        news["steps"] = (
            steps[-1].data.get("steps") if steps else (step := round.job.latest.step) and step.steps
        )
        news["points"] = [(event.step, event.value) for event in steps if event.value is not None]
        news["lines"] = [line.model_dump() for line in log.lines(events, round.jobs)]
        return news | (self.redraw(round) if due else {}) | {"cursor": log.format(self.cursor)}

    def redraw(self, round: Round) -> dict[str, Any]:
        context = live_context(round, self.user)
        names = (*PARTS, "rates") if round.search.rates else PARTS
        parts = {name: render_to_string(f"rounds/_{name}.html", context) for name in names}
        news: dict[str, Any] = {"parts": {n: html for n, html in parts.items() if html != self.parts.get(n)}}
        first_steps = [attempt.first_step for attempt in round.job.attempts.all()]
        if first_steps != self.first_steps or self.chart_stale:
            news |= {"chart": chart.of(round).model_dump(), "points": []}
        self.watched = [job.pk for each in (round, *context["exports"]) for job in each.jobs]
        self.parts, self.first_steps, self.chart_stale = parts, first_steps, False
        self.drawn_at = time.monotonic()
        return news
