"""Keeps a round's page up to date, from the event numbers that the page says it has."""

from collections.abc import Mapping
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


class RoundSocket(PageSocket):
    cursor: log.Cursor | None = None
    first_steps: list[int | None] | None = None
    parts: Mapping[str, str] = {}

    def find(self) -> Round | None:
        pk = self.scope["url_route"]["kwargs"]["pk"]
        return Round.objects.visible_to(self.user).with_status().filter(pk=pk).first()

    def admit(self) -> list[str]:
        round = self.find() if super().admit() else None
        return [wake.group("job", job.pk) for job in round.jobs] if round else []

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
        groups = [wake.group("job", pk) for pk in news.pop("jobs")]
        if not set(groups) <= set(self.groups or []):  # a sitting has begun, and may have news already
            await self.listen(*groups)
            self.stale = True
        await self.send_json(news)

    def news(self) -> dict[str, Any] | None:
        if not (round := self.find()):
            return None
        news: dict[str, Any] = {"jobs": [job.pk for job in round.jobs]}
        events: list[Event] = []
        if self.cursor is None:
            self.cursor = log.end(round.jobs)
            news["tail"] = log.before(round.jobs, self.cursor).model_dump()
        else:
            events, self.cursor, more = log.events_after(round.jobs, self.cursor)
            self.stale = self.stale or more
        first_steps = [attempt.first_step for attempt in round.job.attempts.all()]
        if first_steps != self.first_steps or any(event.kind in REDRAW_ON for event in events):
            self.first_steps, news["chart"] = first_steps, chart.of(round.job).model_dump()
        else:
            news["steps"] = round.job.latest.get("step", {}).get("steps")
            news["points"] = [(e.step, e.value) for e in events if e.kind == "step" and e.value is not None]
        context = live_context(round, self.user)
        parts = {
            name: render_to_string(f"rounds/_{name}.html", context) for name in ("head", "result", "details")
        }
        news["parts"] = {name: html for name, html in parts.items() if html != self.parts.get(name)}
        self.parts = parts
        return news | {
            "lines": [line.model_dump() for line in log.lines(events)],
            "cursor": log.format(self.cursor),
        }
