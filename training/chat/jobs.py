"""Starts chat jobs, makes room for them, and removes those that have ended.

One job serves every adapter of an owner's student. It is never tried again: whoever still waits asks anew.
"""

from collections import Counter
from dataclasses import replace
from datetime import datetime, timedelta
from typing import Any

from django.conf import settings
from django.db import transaction
from django.db.models import Q, QuerySet
from django.urls import reverse
from django.utils import timezone

from machines.chores import chore
from machines.fleet.hosts import usable_by
from machines.jobs import attempts, transitions
from machines.jobs.placement import Host, Waiting, place
from machines.models import Job
from machines.models.jobs import Latest
from machines.needs import Needs, Terms
from nodeagent.protocol.chat import WEIGHTS, ChatSpec
from nodeagent.protocol.errors import Refusal
from nodeagent.protocol.specs import Student
from training import job_terms, students
from training.models import Round
from webapp.accounts.models import User

KIND = "chat"
PRIORITY = -10  # a device that it has given up goes to the work that it gave way to
QUEUED_LASTS = timedelta(minutes=2)
ENDED_LASTS = timedelta(minutes=1)  # for those who asked it to read why
KEPT_ADAPTERS = 16
OPEN: Counter[int] = Counter()  # by job, the questions that this process has put to it


class NoMachine(Refusal):
    status = 503


def unfinished() -> QuerySet[Job]:
    return Job.objects.filter(kind=KIND, state__in=Job.UNFINISHED)


def lock_all(owner_id: int) -> list[Job]:
    """Locks an owner, so that two do not start a job each, and their unfinished jobs. Those go in the order
    in which a heartbeat takes them, since a machine may have several."""
    User.objects.select_for_update(no_key=True).get(pk=owner_id)
    return list(unfinished().filter(owner=owner_id).order_by("pk").select_for_update(no_key=True))


def is_silent(expires_at: datetime) -> bool:
    """Sooner than its lease would say so, since somebody is waiting. The lease does not count the time for
    which the hub itself was away."""
    silence = (attempts.lease_end(timezone.now()) - expires_at).total_seconds()
    return silence > max(3 * settings.HEARTBEAT_SECONDS, 5)


def spec_of(round: Round) -> ChatSpec:
    student = Student(id=round.student, revision=round.revision)
    return ChatSpec(student=student, method="qlora" if round.method == "qlora" else "lora", direct=True)


def loads(spec: dict[str, Any]) -> tuple[str, str, str]:
    """Jobs that are equal in this can answer the same questions."""
    return spec["student"]["id"], spec["student"]["revision"], spec["method"]


def needs_of(round: Round) -> Needs:
    parameters = round.parameters or (loaded.parameters if (loaded := round.job.latest.loaded) else None)
    method = spec_of(round).method
    return students.needs(
        round.student, parameters, 256, method, precision=round.precision, family=round.family
    )


def start(round: Round, private: bool = False) -> Job:
    """For a model that nothing keeps loaded."""
    owner, needs = round.project.owner_id, needs_of(round)
    needs.yields, needs.private = True, private
    make_room(owner, needs, job_terms.of_chat(owner, round.student))
    title, url = f"chat with {round.student[-200:]}", reverse("playground", args=[round.project_id])
    job = transitions.create(owner, KIND, title, url=url, priority=PRIORITY)
    transitions.release(job.pk, spec_of(round).model_dump(), needs, {})
    return job


def adapter_name(round: Round) -> str:
    return WEIGHTS + round.adapter.sha256 if round.adapter else ""


def give_adapter(job_id: int, round: Round) -> None:
    """A job that serves for months must not keep every adapter that was ever live from being deleted."""
    assert round.adapter
    with transitions.locked(job_id) as job:
        transitions.add_input(job_id, adapter_name(round), round.adapter)
        older = job.files.filter(name__startswith=WEIGHTS).order_by("-pk")[KEPT_ADAPTERS:]
        transitions.drop_files(job.files.filter(pk__in=list(older.values_list("pk", flat=True))))


def make_room(owner_id: int, needs: Needs, terms: Terms) -> str:
    """Says what a chat job must wait for. That is only ever brief work, such as the export that follows
    a promotion, or another chat, which gives way once it is idle. One that serves never does."""
    hosts = [holding_on(host, set()) for host in usable_by([owner_id])]
    wanted = Waiting(0, owner_id, needs.model_copy(update={"yields": False}), terms=terms)
    plan = place([wanted], hosts, "No machine is free to chat")
    if plan.placed:
        return "Finding a machine"
    if not plan.displaced:
        leaving = set(unfinished().exclude(stop_cause="").values_list("pk", flat=True))
        if place([wanted], [after_brief_work(host, leaving) for host in hosts]).placed:
            return "Waiting for the machine to finish a short job"
        raise NoMachine(plan.waiting[0][1])
    if not (idle := place([wanted], [holding_on(host, set(OPEN)) for host in hosts]).displaced):
        return "Waiting for a chat with another student to end its answer"
    for pk in idle:
        transitions.stop(pk, "displaced", timezone.now())
    return "Unloading another student"


def after_brief_work(host: Host, leaving: set[int]) -> Host:
    for slot in host.slots:
        host = host.without(slot, tuple(guest for guest in slot.guests if guest.job in leaving))[0]
    slots = (
        replace(slot, busy=False, busy_mib=0, free_mib=slot.total_mib) if slot.brief else slot
        for slot in host.slots
    )
    return replace(host, slots=tuple(slots))


def holding_on(host: Host, jobs: set[int]) -> Host:
    slots = (
        replace(
            slot,
            yielder=None if slot.yielder in jobs else slot.yielder,
            guests=tuple(replace(guest, yields=False) for guest in slot.guests),
        )
        for slot in host.slots
    )
    return replace(host, slots=tuple(slots))


def stale() -> QuerySet[Job]:
    overdue = Q(state=Job.State.QUEUED, created_at__lt=timezone.now() - QUEUED_LASTS, replicas=None)
    return unfinished().filter(overdue | Q(attempts__state__in=["lapsed", "ended"])).distinct()


@chore(stale)
def give_up(job: Job) -> None:
    transitions.cancel(job.pk, timezone.now())


def ended() -> QuerySet[Job]:
    over = Job.objects.filter(kind=KIND, ended_at__lt=timezone.now() - ENDED_LASTS, handled=True)
    return over.exclude(events_count=0)


@chore(ended)
@transaction.atomic
def remove(job: Job) -> None:
    """One that has cost money stays, emptied, since its attempt counts towards its machine's cost."""
    if not job.cost():
        transitions.remove(job)
        return
    transitions.drop_files(job.files.all())
    job.events.all().delete()
    Job.objects.filter(pk=job.pk).update(events_count=0, log_bytes=0, latest=Latest())
