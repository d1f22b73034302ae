"""The periodic tasks."""

from celery import shared_task
from django.utils import timezone

from machines import chores
from machines.files import store, uploads  # noqa: F401  (importing `uploads` registers its chore)
from machines.jobs import checkpoints, dispatch, leases


@shared_task
def sweep() -> None:
    """Does whatever a lost message, a silent machine or the passing of time has left undone."""
    leases.sweep(timezone.now())
    dispatch.place_jobs()
    chores.find_missed()


@shared_task
def tidy() -> None:
    checkpoints.prune(timezone.now())
    store.prune(timezone.now())
