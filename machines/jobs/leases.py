"""Notices silent machines and passed deadlines."""

import logging
from datetime import datetime, timedelta

from django.conf import settings
from django.db import transaction
from django.db.models import F

from machines.jobs import moves
from machines.models import Attempt
from webapp.accounts.models import Hub

logger = logging.getLogger(__name__)


def sweep(now: datetime) -> None:
    forgive_absence(now)
    live = Attempt.objects.filter(state=Attempt.State.LIVE).select_related("job")
    for attempt in live.filter(expires_at__lte=now) | live.filter(job__seconds_allowed__isnull=False):
        try:
            if attempt.expires_at <= now:
                moves.lapse(attempt, now)
            elif (attempt.job.seconds_left(now) or 0) <= 0:
                moves.stop(attempt.job_id, "deadline", now)
        except Exception:
            logger.exception("The sweep could not deal with %s.", attempt)


@transaction.atomic
def forgive_absence(now: datetime) -> None:
    """A gap between sweeps means that the hub was down or asleep, and could not have heard a heartbeat."""
    last = Hub.get().swept_at or now
    Hub.set(swept_at=max(now, last))
    if (gap := now - last) > timedelta(seconds=3 * settings.SWEEP_SECONDS):
        live = Attempt.objects.filter(state=Attempt.State.LIVE)
        live.update(expires_at=F("expires_at") + gap)
        live.filter(expires_at__gt=moves.lease_end(now)).update(expires_at=moves.lease_end(now))
