"""Finds the chat job that a question goes to, or says what it waits for."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

from django.db import transaction
from django.db.models import QuerySet
from django.utils import timezone

from machines.jobs import kinds, transitions
from machines.models import Attempt, Job
from nodeagent.protocol import units
from nodeagent.protocol.errors import Refusal
from nodeagent.protocol.events import Activity, Phase
from training.chat import jobs, repeated, replicas
from training.chat.names import ChatModel
from training.models import Replica

MOST_OPEN = 256
BUSY = 32  # open questions, beyond which a teacher answers sooner
MOST_QUESTION_BYTES = 2**20
FOR_AN_ASKER: dict[str, str] = {
    Activity.FETCHING_INPUTS: "Fetching the adapter",
    Activity.ANSWERING: "Waiting for earlier answers",
    Activity.AWAITING_QUESTION: "Taking the question",
}
GIVEN: set[tuple[str, int, str]] = set()  # adapters that attempts are known to have, by connection


class Lost(Refusal):
    """Its job has gone, and another may answer."""

    status = 503


@dataclass
class Wish:
    model: ChatModel
    private: bool = False  # it is an app's, so it goes to no other owner's machine that serving does not name
    patient: bool = True  # otherwise only a model that is loaded will do
    avoided: set[str] = field(default_factory=set)  # connections that have failed it


@dataclass(frozen=True)
class Target:
    job: int
    attempt: int
    connection: str
    machine: str
    direct: bool
    loaded: bool


@dataclass(frozen=True)
class Wait:
    job: int
    status: str


def attempts_of(owner_id: int) -> QuerySet[Any, Any]:
    live = Attempt.objects.filter(
        state=Attempt.State.LIVE, job__kind=jobs.KIND, job__owner=owner_id, job__stop_cause=""
    )
    of_job = ["job", "job__spec", "job__latest", "job__replicas__project"]
    of_machine = ["machine__connection", "machine__name", "machine__owner"]
    return live.order_by("pk").values("pk", "events_count", "expires_at", *of_job, *of_machine)


def ready(wish: Wish) -> Target | None:
    """In one query. Replicas share the load, and one that has loaded goes before one that is loading."""
    round = wish.model.round
    project, student = round.project, jobs.loads(jobs.spec_of(round).model_dump())
    found = []
    for row in repeated.fetch(("chats", project.owner_id), partial(attempts_of, project.owner_id)):
        is_replica, connection = row["job__replicas__project"] == project.pk, row["machine__connection"]
        allowed = is_replica or not (
            wish.model.served or (wish.private and row["machine__owner"] != project.owner_id)
        )
        heard = connection and connection not in wish.avoided and not jobs.is_silent(row["expires_at"])
        loaded = bool(row["job__latest"].loaded)
        if allowed and heard and row["events_count"] and jobs.loads(row["job__spec"]) == student:
            direct = row["job__spec"].get("direct", False)
            found.append(Target(row["job"], row["pk"], connection, row["machine__name"], direct, loaded))
    best = min(found, key=lambda each: (not each.loaded, not each.direct, jobs.OPEN[each.job]), default=None)
    if not best or not (wish.patient or (best.loaded and jobs.OPEN[best.job] < BUSY)):
        return None
    if jobs.OPEN[best.job] >= MOST_OPEN:
        raise Refusal(f"{MOST_OPEN} questions to this student are open already.", 429)
    if (
        not wish.model.bare
        and (given := (best.connection, best.attempt, jobs.adapter_name(round))) not in GIVEN
    ):
        jobs.give_adapter(best.job, round)
        GIVEN.add(given)
    return best


def find(wish: Wish, awaited: int = 0) -> Target | Wait:
    """`awaited` is the job that it waited for the last time."""
    if target := ready(wish):
        return target
    if not wish.patient:
        raise jobs.NoMachine("No machine has the adapter loaded, with time to spare.")
    if awaited:
        return Wait(awaited, status_of(awaited))
    job = coming_replica(wish) if wish.model.served else coming(wish)
    return Wait(job.pk, status_of(job.pk))


@transaction.atomic
def coming(wish: Wish) -> Job:
    round = wish.model.round
    student = jobs.loads(jobs.spec_of(round).model_dump())
    for job in (each for each in jobs.lock_all(round.project.owner_id) if not each.stop_cause):
        attempt = job.attempts.select_related("machine").last()
        at_home = attempt.machine.owner_id == job.owner_id if attempt else job.needs.private
        if (
            jobs.loads(job.spec) != student
            or (wish.private and not at_home)
            or (job.needs.beside and not attempt)
        ):
            continue
        if not (attempt and is_lost(attempt)):
            return job
        if not job.needs.beside:
            transitions.cancel(job.pk, timezone.now())
    return jobs.start(round, wish.private)


def coming_replica(wish: Wish) -> Job:
    project = wish.model.round.project
    replicas.keep(project.pk)
    own = list(Replica.objects.filter(project=project).select_related("job"))
    alive = [each.job for each in own if each.job and not any(map(is_lost, each.job.attempts.all()))]
    if alive:
        return min(alive, key=lambda job: (bool(job.stop_cause), job.state != Job.State.RUNNING))
    problem = next(filter(None, (replicas.standing(each)[2] for each in own)), "")
    raise jobs.NoMachine(f"No replica of {project.name} is running. {problem}".strip())


def is_lost(attempt: Attempt) -> bool:
    return attempt.state != Attempt.State.LIVE or jobs.is_silent(attempt.expires_at)


def status_of(job_id: int) -> str:
    """What a question to this job waits for. Raises if that is in vain."""
    if not (job := Job.objects.filter(pk=job_id).first()):
        raise Lost("The chat has ended.")
    attempt = job.attempts.select_related("machine").first()
    if job.state not in Job.UNFINISHED or (attempt and is_lost(attempt)):
        raise ending(job, attempt)
    if not attempt:
        return queued(job_id)
    return (
        phase(job, attempt)
        if attempt.machine.connection
        else f"Waiting for {attempt.machine} to connect again"
    )


def queued(job_id: int) -> str:
    with transitions.locked(
        job_id
    ) as job:  # or placement could start it meanwhile, and it would be in its way
        if job.state != Job.State.QUEUED:
            return "Finding a machine"
        try:
            return jobs.make_room(job.owner_id, job.needs, kinds.terms_of([job])[0][1])
        except jobs.NoMachine as refusal:
            lacking = refusal
            if not job.needs.beside:
                transitions.fail(job.pk, str(refusal), timezone.now())
    raise lacking


def ending(job: Job, attempt: Attempt | None) -> Refusal:
    if not attempt:
        if job.needs.beside:
            return Lost("The replica has been replaced.")
        return jobs.NoMachine(
            job.reason if job.state == Job.State.FAILED else "No machine came free to chat."
        )
    if attempt.outcome in ("done", "snapshot"):
        return Lost(f"The chat ended before it could answer. {attempt.reason}")
    if attempt.outcome in ("", "cancelled", "lost"):
        return Lost(f"{attempt.machine} went silent, so the answer is lost.")
    if attempt.outcome == "crashed" and job.needs.beside:
        return Lost(attempt.reason)
    return Refusal(attempt.reason, 400 if attempt.outcome == "failed" else 503)


def phase(job: Job, attempt: Attempt) -> str:
    """The newest, but for a small download, which says nothing of what the engine is at."""
    newest = job.events.filter(kind="phase").order_by("-number").values_list("data", flat=True)[:50]
    phases = (Phase(**data) for data in newest)
    now = next(
        (each for each in phases if each.name != Activity.FETCHING_INPUTS or is_large(each)),
        Phase(name=Activity.STARTING),
    )
    progress = f": {units.size(now.done)} of {units.size(now.total)}" if is_large(now) else ""
    return f"{FOR_AN_ASKER.get(now.name, now.name)} on {attempt.machine}{progress}"


def is_large(phase: Phase) -> bool:
    return (phase.total or 0) > MOST_QUESTION_BYTES
