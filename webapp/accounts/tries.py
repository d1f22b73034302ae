"""Limits how often something may be tried. Nothing is counted by address: behind a tunnel every request
comes from loopback, and a forwarded header says whatever its sender likes."""

import math
from datetime import datetime, timedelta

from django.db.models import F

from nodeagent.protocol.errors import Refusal
from webapp.accounts.models import Tries
from webapp.accounts.secrets import digest

WINDOW = timedelta(minutes=15)


class TooMany(Refusal):
    status = 429

    def __init__(self, what: str, wait: timedelta) -> None:
        super().__init__(f"Too many {what}. Try again in {math.ceil(wait.total_seconds() / 60)} min.")


def take(key: str, limit: int, what: str, now: datetime) -> None:
    """Call it before the try, and outside a transaction, so that tries made at once all count."""
    if not (row := Tries.objects.filter(key=digest(key), until__gt=now).first()):
        Tries.objects.filter(until__lte=now).delete()
        row = Tries.objects.get_or_create(key=digest(key), defaults={"until": now + WINDOW})[0]
    # Past the limit nothing is written, so a flood does not queue for the database's lock.
    left = Tries.objects.filter(pk=row.pk, count__lt=limit)
    if row.count >= limit or not left.update(count=F("count") + 1):
        raise TooMany(what, row.until - now)


def give_back(key: str) -> None:
    """A try that was right does not count. It forgives no others, which may be a stranger's."""
    Tries.objects.filter(key=digest(key), count__gt=0).update(count=F("count") - 1)
