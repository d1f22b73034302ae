"""Stores a job's events: numbered, each exactly once."""

import math
from datetime import UTC, datetime

from django.conf import settings
from django.utils import timezone

from machines import wake
from machines.models import Attempt, Event, Job
from nodeagent.protocol import events as protocol
from webapp.accounts.secrets import mask


def note(job: Job, kind: str, text: str, attempt: Attempt | None = None, step: int | None = None) -> None:
    """An event of the hub's own. The caller holds the job's lock."""
    number = attempt.number if attempt else None
    _store(job, [Event(kind=kind, at=timezone.now(), text=clean(text), attempt_number=number, step=step)])


def add(attempt: Attempt, first: int, batch: list[protocol.Event]) -> None:
    """Takes those that come next. What was stored before is skipped, and what leaves a gap is not taken."""
    if first > attempt.events_count + 1 or not (fresh := batch[attempt.events_count + 1 - first :]):
        return
    job, rows = attempt.job, []
    for event in fresh:
        data = event.model_dump(mode="json", exclude={"kind", "at", "text"})
        data = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in data.items()}
        rows.append(
            Event(
                attempt_number=attempt.number,
                kind=event.kind,
                at=datetime.fromtimestamp(event.at, UTC),
                text=clean(event.text),
                step=data.get("step"),
                value=data.get("loss"),
                data=data,
            )
        )
        if data and not isinstance(event, protocol.Preview):
            job.latest[event.kind] = data
        if isinstance(event, protocol.Step):
            attempt.first_step, attempt.last_step = attempt.first_step or event.step, event.step
    attempt.events_count += len(rows)
    attempt.save(update_fields=["events_count", "first_step", "last_step"])
    _store(job, rows)


def clean(text: str) -> str:
    return protocol.cut_line(mask(text), settings.MAX_LOG_LINE_BYTES)


def _store(job: Job, rows: list[Event]) -> None:
    for row in rows:
        job.events_count += 1
        row.job, row.number = job, job.events_count
    Event.objects.bulk_create(rows)
    job.save(update_fields=["events_count", "latest"])
    wake.job(job.pk)
