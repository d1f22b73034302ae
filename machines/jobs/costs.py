"""What attempts, launches and calls have cost: under one payer, and on one machine."""

from collections import Counter
from datetime import datetime

from django.db import transaction
from django.db.models import F, Sum
from django.db.models.functions import Coalesce

from machines.models import Attempt, Charge, Job, Launch, Machine
from machines.needs import Terms


def of_launches(payer: int, now: datetime) -> float:
    return sum(launch.cost(now) or 0 for launch in Launch.objects.filter(job_id=payer))


def spent(payer: int, now: datetime) -> float:
    """On its launches from start to end, on its attempts on other machines, and on calls."""
    elsewhere = Attempt.objects.filter(payer=payer).exclude(machine__launched_for=payer)
    payments: list[Attempt | Charge] = [*elsewhere, *Charge.objects.filter(payer=payer)]
    return sum(each.cost(now) or 0 for each in payments) + of_launches(payer, now)


def promises(payer: int, now: datetime, but: int = 0) -> list[float]:
    """What each running job may still spend of the payer's cap, but for the job with that id."""
    live = Attempt.objects.filter(payer=payer, state=Attempt.State.LIVE)
    calling = Charge.objects.filter(payer=payer, job__state=Job.State.RUNNING, promised__gt=0).exclude(
        job=but
    )
    return [*(max(0, each.cost_left(now) or 0) for each in live), *(each.promised for each in calling)]


def unpromised(payer: int, cap: float, now: datetime) -> float:
    """What is left of a cap, once the jobs that are running have had their parts."""
    return max(0, cap - spent(payer, now) - sum(promises(payer, now)))


@transaction.atomic
def promise(job_id: int, payer: int, cap: float, now: datetime) -> float | None:
    """Gives a job that calls a service all that is left of a cap. None while another job has a part of it."""
    locked = Job.objects.select_for_update(no_key=True).filter(pk__in=[payer, job_id], removed=False)
    if job_id not in locked.order_by("pk").values_list("pk", flat=True):
        return None
    left = None if any(promises(payer, now, but=job_id)) else max(0, cap - spent(payer, now))
    Charge.objects.update_or_create(job_id=job_id, payer=payer, defaults={"promised": left or 0})
    return left


def charge(job_id: int, payer: int, amount: float) -> None:
    if not Charge.objects.filter(job=job_id, payer=payer).update(amount=F("amount") + amount):
        Charge.objects.create(job_id=job_id, payer=payer, amount=amount)


def beyond_attempts(payer: int, now: datetime) -> float:
    """What its launches have cost while they started, stood idle or left."""
    whole, inside = of_launches(payer, now), Attempt.objects.filter(machine__launched_for=payer)
    return whole and max(0, whole - sum(attempt.cost(now) or 0 for attempt in inside))


def of_machines(machines: list[Machine]) -> dict[int, float]:
    """A launched machine's whole time, and another's time on jobs. One with no price is left out."""
    costs: Counter[int] = Counter()
    priced = Attempt.objects.filter(machine__in=machines, price__isnull=False).order_by()
    lasted = Sum(Coalesce("metered_until", "ended_at", "seen_at") - F("started_at"))
    for machine, price, time in priced.values_list("machine", "price").annotate(time=lasted):
        costs[machine] += price * max(0, time.total_seconds()) / 3600
    launches = Launch.objects.filter(machine__in=machines, price__isnull=False)
    return dict(costs) | {launch.machine_id or 0: launch.cost() or 0 for launch in launches}


def is_all_promised(terms: Terms, now: datetime) -> bool:
    """Whether a job must wait to see what a running one leaves of the cap."""
    if terms.cap is None or not promises(terms.payer, now):
        return False
    cap = terms.share * terms.cap
    return unpromised(terms.payer, cap, now) < cap / 100
