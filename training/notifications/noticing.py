"""Chores that find what has happened to rounds and has no notice yet. They only read rounds and jobs, and
nothing that moves a round calls them, so no fault here can reach one."""

from datetime import datetime, timedelta
from typing import Any

from django.conf import settings
from django.db import transaction
from django.db.models import Case, Exists, F, Max, OuterRef, Q, QuerySet, Subquery, When
from django.db.models.functions import Coalesce
from django.utils import timezone

from machines.chores import chore
from machines.models import Event, Job
from nodeagent.protocol import units
from training.models import Decline, Entry, Round, RoundJob
from training.models.notifications import Delivery, Destination, Notice
from training.models.rounds import RoundQuerySet
from training.notifications.delivering import deliver
from webapp.accounts.models import Hub

State, Occasion = Job.State, Notice.Occasion
STALE_AFTER = timedelta(days=7)
REASON_LENGTH = 300
ITS_PEOPLE = Q(owner=OuterRef("project__owner")) | Q(owner=OuterRef("started_by"))


def unnoticed(rounds: RoundQuerySet, occasion: str, at: Any, audience: Q) -> RoundQuerySet:
    """`at` is when it happened. A destination hears nothing of the time before it was added."""
    noticed = Notice.objects.filter(round=OuterRef("pk"), occasion=occasion, at__gte=OuterRef("at"))
    listening = Destination.objects.filter(audience, created_at__lte=OuterRef("at"))
    recent = rounds.annotate(at=at).filter(at__gt=timezone.now() - STALE_AFTER)
    return recent.filter(Exists(listening), ~Exists(noticed))


def ended() -> QuerySet[Round]:
    links = RoundJob.objects.current().annotate(at=Coalesce("left_at", "job__ended_at"))
    lately = links.filter(at__gt=timezone.now() - STALE_AFTER).values("round")
    rounds = Round.objects.filter(
        ~Exists(Entry.objects.filter(round=OuterRef("pk"))), pk__in=lately
    )  # no trial's
    last = links.filter(round=OuterRef("pk")).exclude(at=None).order_by("-at").values("at")[:1]
    at = Case(When(job__state=State.DONE, then=Subquery(last)), default=F("job__ended_at"))
    found = unnoticed(rounds, Occasion.ENDED, at, ITS_PEOPLE)
    return found.in_state(*(state for state in State if state not in Job.UNFINISHED))


def waiting() -> QuerySet[Round]:
    """Not one that waits its turn on a busy machine: its owner has nothing to mend."""
    stuck = Job.objects.filter(
        Q(state=State.QUEUED, cause="no_machine") | Q(state=State.RUNNING, cause="silent")
    )
    rounds = Round.objects.filter(pk__in=RoundJob.objects.awaiting().filter(job__in=stuck).values("round"))
    moved = (
        Event.objects.filter(job__links__round=OuterRef("pk"), kind="state")
        .values("kind")
        .annotate(last=Max("at"))
        .values("last")
    )
    found = unnoticed(rounds, Occasion.WAITING, Subquery(moved), ITS_PEOPLE)
    return found.filter(Q(at__lte=timezone.now() - timedelta(seconds=settings.WAITING_NOTICE_SECONDS)))


def requested() -> QuerySet[Round]:
    return unnoticed(Round.objects.all(), Occasion.REQUESTED, F("requested_at"), Q(owner__is_staff=True))


def declined() -> QuerySet[Round]:
    at = Subquery(Decline.objects.filter(round=OuterRef("pk")).order_by("-pk").values("at")[:1])
    rounds = Round.objects.filter(pk__in=Decline.objects.values("round"))
    return unnoticed(rounds, Occasion.DECLINED, at, ITS_PEOPLE)


@chore(declined, owner="project__owner")
def notice_decline(round: Round) -> None:
    announce(
        round, Occasion.DECLINED, "declined", "is not promoted", " ".join(str(round.declines.last()).split())
    )


def drifted() -> QuerySet[Round]:
    live = Round.objects.filter(project__live__round=F("pk"), project__serving__drift__gt="")
    at = F("project__serving__drifted_at")
    return unnoticed(live, Occasion.DRIFTED, at, ITS_PEOPLE)


@chore(drifted, owner="project__owner")
def notice_drift(round: Round) -> None:
    announce(round, Occasion.DRIFTED, "failed", "no longer answers", round.project.serving.drift)


@chore(ended, owner="project__owner")
def notice_ending(round: Round) -> None:
    status = round.status
    if status.state == State.DONE:
        announce(round, Occasion.ENDED, "done", "is done", result(round))
    elif status.state == State.FAILED:
        announce(round, Occasion.ENDED, "failed", "has failed", status.reason)
    elif not status.unfinished:
        asked_for = status.cause == "requested"
        announce(round, Occasion.ENDED, "" if asked_for else "failed", "has stopped", status.reason)


@chore(waiting, owner="project__owner")
def notice_wait(round: Round) -> None:
    if round.job.is_silent:
        announce(round, Occasion.WAITING, "waiting", "is silent", "The hub no longer hears its script.")
    else:
        announce(round, Occasion.WAITING, "waiting", "waits for a machine", round.status.reason)


@chore(requested, owner="project__owner")
def notice_request(round: Round) -> None:
    announce(round, Occasion.REQUESTED, "requested", "is up for promotion", result(round))


def result(round: Round) -> str:
    if not (round.exam and round.sitting and round.baseline and round.verdict):
        return "It has no exam result."
    mine, theirs = (
        units.score(each.score, round.exam.scoring.unit) for each in (round.sitting, round.baseline)
    )
    scores = f"Its agreement with {round.exam.labelled_by} is" if round.exam.is_agreement else "It scores"
    return f"{scores} {mine} against {theirs} for {round.baseline}: {round.verdict}."


@transaction.atomic
def announce(round: Round, occasion: str, topic: str, news: str, detail: str) -> None:
    at: datetime = round.at  # type: ignore[attr-defined]
    link = f"{address}{round.get_absolute_url()}" if (address := Hub.get().address) else ""
    notice = round.notices.create(
        occasion=occasion,
        at=at,
        topic=topic,
        title=f"Round {round.pk} of {round.project} {news}",
        body=f"{detail.strip().splitlines()[0][:REASON_LENGTH] if detail.strip() else news}\n{link}".strip(),
    )
    starter = round.project.members.filter(user=round.started_by).values("user")
    own = Q(owner=round.project.owner_id) | Q(owner__in=starter)
    audience = Q(owner__is_staff=True) if topic == "requested" else own
    if topic:
        for destination in Destination.objects.allowed().filter(
            audience, created_at__lte=at, **{topic: True}
        ):
            deliver.soon(Delivery.objects.create(notice=notice, destination=destination))
