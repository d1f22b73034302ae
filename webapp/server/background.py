"""Celery's worker and beat, as threads of the embedded hub or as processes of their own."""

import os
from typing import Any

from celery.beat import Service
from django.conf import settings

from nodeagent.lifetime import on_leave_signals
from webapp.celery import app

WORKER_THREADS = 8


def worker(threads: int = WORKER_THREADS) -> Any:
    """Threads, since most tasks wait for the database or for storage."""
    return app.WorkController(
        pool="threads", concurrency=threads, without_heartbeat=True, without_mingle=True, without_gossip=True
    )


def beat() -> Service:
    return Service(app, max_interval=1, scheduler_cls=settings.CELERY_BEAT_SCHEDULER)


def run_alone(service: Any) -> None:
    # Nothing needs a gentler end: every task may be repeated, and the sweep finds those that were cut short.
    on_leave_signals(lambda: os._exit(0))
    service.start()
    os._exit(1)  # it gave up, and whatever runs it should start it again
