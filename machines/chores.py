"""Background work that the database asks for, so that a lost message or a killed worker only delays it.

A chore is a queryset of rows that need something, and a function that gives it to one row, after which the
row is no longer in the queryset. `soon` starts it at once, and the sweep finds whatever is left.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import wraps
from typing import Any, Generic, TypeVar

from celery import shared_task
from django.db import InterfaceError, OperationalError, connection, models, transaction
from django.utils import timezone

from machines.files.storage import StorageAway
from machines.files.store import BACKUP
from machines.models import Claim

M = TypeVar("M", bound=models.Model)
CLAIM_SECONDS = 15
# These say nothing about the row at hand, so a chore lets them through, and is tried again.
OUTAGES = (OperationalError, InterfaceError, StorageAway)
CHORES: dict[str, "Chore[Any]"] = {}


@dataclass
class Chore(Generic[M]):
    name: str
    pending: Callable[[], models.QuerySet[M]]
    work: Callable[[M], None]

    def soon(self, row: M) -> None:
        pk = row.pk
        transaction.on_commit(lambda: run.delay(self.name, pk), robust=True)


def chore(pending: Callable[[], models.QuerySet[M]]) -> Callable[[Callable[[M], None]], Chore[M]]:
    def register(work: Callable[[M], None]) -> Chore[M]:
        name = f"{work.__module__}.{work.__name__}"
        CHORES[name] = Chore(name, pending, work)
        return CHORES[name]

    return register


@shared_task
def run(name: str, pk: int) -> None:
    rows, key = CHORES[name].pending().filter(pk=pk), f"{name}:{pk}"
    if rows.exists() and claim(key):
        with renewing(key):
            if row := rows.first():
                CHORES[name].work(row)
        Claim.objects.filter(key=key).delete()  # after an error it stays, as the pause before the next try


def find_missed() -> None:
    claimed = set(Claim.objects.filter(until__gt=timezone.now()).values_list("key", flat=True))
    for name, each in CHORES.items():
        for pk in each.pending().values_list("pk", flat=True):
            if f"{name}:{pk}" not in claimed:
                run.delay(name, pk)


def coalesced(work: Callable[[], None]) -> Callable[[], None]:
    """Calls that come while it runs in this process return at once, and it runs once more for them all."""
    wanted, running = threading.Event(), threading.Lock()

    @wraps(work)
    def call() -> None:
        wanted.set()
        while wanted.is_set() and running.acquire(blocking=False):
            try:
                wanted.clear()
                work()
            finally:
                running.release()

    return call


def forget_claims() -> None:
    """For a hub of one process, as it starts. A backup is a process of its own."""
    Claim.objects.exclude(key__startswith=BACKUP).delete()


def prune_claims(now: datetime) -> None:
    Claim.objects.filter(until__lt=now).delete()


def claim(key: str) -> bool:
    if Claim.objects.get_or_create(key=key, defaults={"until": _until()})[1]:
        return True
    return bool(Claim.objects.filter(key=key, until__lt=timezone.now()).update(until=_until()))


@contextmanager
def exclusively(key: str) -> Iterator[None]:
    """A lock across workers, for work that is too slow to do inside a transaction."""
    while not claim(key):
        time.sleep(0.1)
    try:
        with renewing(key):
            yield
    finally:
        Claim.objects.filter(key=key).delete()


@contextmanager
def renewing(key: str) -> Iterator[None]:
    ended = threading.Event()

    def renew() -> None:
        while not ended.wait(CLAIM_SECONDS / 3):
            with suppress(*OUTAGES):
                Claim.objects.filter(key=key).update(until=_until())
            connection.close()  # back to the pool, or replaced if it is broken

    threading.Thread(target=renew, daemon=True).start()
    try:
        yield
    finally:
        ended.set()


def _until() -> datetime:
    return timezone.now() + timedelta(seconds=CLAIM_SECONDS)
