"""The periodic tasks."""

import logging
from collections.abc import Callable
from datetime import datetime
from importlib import import_module

from celery import shared_task
from django.conf import settings
from django.utils import timezone

from machines import chores
from machines.files import retention, uploads  # noqa: F401  (importing `uploads` registers its chore)
from machines.jobs import checkpoints, dispatch, leases
from machines.jobs.retention import prune_logs
from machines.launchers import sweeping

logger = logging.getLogger(__name__)


@shared_task
def sweep() -> None:
    """Does whatever a lost message, a silent machine or the passing of time has left undone."""
    each_alone(leases.sweep, lambda _: dispatch.place_jobs(), sweeping.sweep, lambda _: chores.find_missed())


@shared_task
def tidy() -> None:
    each_alone(checkpoints.prune, retention.prune_unreferenced, retention.prune_scratch, chores.prune_claims)


@shared_task
def tidy_deeply() -> None:
    """What has to look through all of storage, or all of history."""
    each_alone(retention.prune_orphans, prune_logs, prune_sessions)


def prune_sessions(now: datetime) -> None:
    import_module(settings.SESSION_ENGINE).SessionStore.clear_expired()


def each_alone(*steps: Callable[[datetime], None]) -> None:
    """A step that fails must not keep those after it from ever running."""
    for step in steps:
        try:
            step(timezone.now())
        except chores.OUTAGES as error:
            logger.warning("Periodic work waits for the database or for storage: %s", error)
            return
        except Exception:
            logger.exception("A step of periodic work failed.")
