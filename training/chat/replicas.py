"""Keeps a served project's live adapter loaded: each of its replicas gets a chat job, and a new one when that
is lost."""

from datetime import datetime, timedelta

from django.db import transaction
from django.db.models import QuerySet
from django.urls import reverse
from django.utils import timezone

from machines import chores, wake
from machines.fleet import bundle
from machines.jobs import transitions
from machines.models import Attempt, Job, Machine
from nodeagent.protocol.chat import Question, Sampling
from nodeagent.protocol.rows import with_system
from training.chat import jobs
from training.exams.sittings import live_round
from training.models import Project, Replica, Round, Serving
from training.models.askings import digest

LOOK, LOOK_WHEN_OFF = timedelta(seconds=15), timedelta(hours=1)
REST, LONGEST_REST = timedelta(seconds=5), timedelta(minutes=5)
FOR_EVER = 1e9  # seconds
PARTING_SECONDS = 30


@transaction.atomic
def keep(project_id: int) -> None:
    """It may be called at any time, and changes nothing where all is well."""
    jobs.lock_all(Project.objects.values_list("owner", flat=True).get(pk=project_id))
    serving, now = Serving.objects.select_for_update(no_key=True).get(project=project_id), timezone.now()
    project = Project.objects.select_related("live__round__adapter", "owner").get(pk=project_id)
    round = live_round(project)
    places = serving.places if round and project.owner.is_active else []
    serving.look_at = now + (LOOK if serving.on else LOOK_WHEN_OFF)
    for replica in wanted(project, list(places)):
        assert round
        if replica.job and replica.job.state not in Job.UNFINISHED:
            note_ending(replica, replica.job, now)
        elif replica.job and not suits(replica.job, round, serving):
            replica.job = None
        if replica.rests_until and replica.rests_until > now:
            serving.look_at = min(replica.rests_until, now + LOOK)
        elif not replica.job:
            replica.job = shared(replica, round, serving) or start(replica, round, serving)
        replica.save()
        if replica.job:
            jobs.give_adapter(replica.job.pk, round)
    serving.save(update_fields=["look_at"])
    retire(project, now)


def wanted(project: Project, places: list[str]) -> list[Replica]:
    kept = []
    for replica in project.replicas.select_related("job"):
        if replica.machine in places:
            places.remove(replica.machine)
            kept.append(replica)
        else:
            replica.delete()
    return kept + [Replica(project=project, machine=name) for name in places]


def note_ending(replica: Replica, job: Job, now: datetime) -> None:
    attempt = job.attempts.first()
    failed = job.state == Job.State.FAILED or bool(attempt and attempt.outcome == "crashed")
    had_worked = job.latest.loaded and now - job.created_at > LONGEST_REST
    replica.failures = (0 if had_worked else replica.failures) + 1 if failed else 0
    replica.job, replica.problem = None, (attempt and attempt.reason) or job.reason
    if failed or job.cause == "displaced":  # so that the work which it gave way to is placed first
        replica.rests_until = now + min(REST * 2 ** min(replica.failures, 10), LONGEST_REST)
    wake.owner(job.owner_id)


def suits(job: Job, round: Round, serving: Serving) -> bool:
    same = jobs.loads(job.spec) == jobs.loads(jobs.spec_of(round).model_dump())
    if same and job.needs.yields and not serving.gives_way:
        set_yielding(job, False)
    elif (
        same and not job.needs.yields and not job.replicas.filter(project__serving__gives_way=False).exists()
    ):
        set_yielding(job, True)
    return same


def set_yielding(job: Job, yields: bool) -> None:
    with transitions.locked(job.pk) as locked:
        locked.needs.yields = yields
        locked.save(update_fields=["needs"])


def kept_jobs(project: Project) -> QuerySet[Job]:
    """Its owner's."""
    return jobs.unfinished().filter(owner=project.owner_id, spec__warm__has_key="adapter")


def shared(replica: Replica, round: Round, serving: Serving) -> Job | None:
    """A job that has the same student loaded where this replica may be."""
    kept = kept_jobs(round.project).filter(stop_cause="")
    for job in kept.exclude(replicas__project=round.project):
        if machine := Machine.objects.filter(attempts__job=job).select_related("owner").first():
            own = machine.owner_id == job.owner_id
            fits = replica.machine in (("", machine.name) if own else (f"{machine.owner}/{machine.name}",))
        else:
            fits = job.replicas.filter(machine=replica.machine).exists()
        if fits and suits(job, round, serving):
            return job
    return None


def start(replica: Replica, round: Round, serving: Serving) -> Job:
    project, needs, spec = round.project, jobs.needs_of(round), jobs.spec_of(round)
    needs.beside = digest(project.owner_id, jobs.loads(spec.model_dump()))[:16]
    needs.yields, needs.private = serving.gives_way, "/" not in replica.machine
    spec.idle_seconds, spec.parting_seconds = FOR_EVER, PARTING_SECONDS
    spec.warm = Question(
        messages=with_system([{"role": "user", "content": "Hello"}], round.system),
        sampling=Sampling(max_tokens=2),
        adapter=jobs.adapter_name(round),
        method=round.method,
        precision=round.precision,
    )
    url = reverse("serving", args=[project.pk])
    job = transitions.create(
        project.owner_id, jobs.KIND, f"serving {project.name}", url=url, priority=jobs.PRIORITY
    )
    assert round.adapter
    transitions.release(job.pk, spec.model_dump(), needs, {spec.warm.adapter: round.adapter})
    return job


def retire(project: Project, now: datetime) -> None:
    """Stops the jobs that no replica wants. An agent updates itself only when it is idle, so one job at a
    time also leaves a machine that waits for that alone."""
    for job in kept_jobs(project).filter(replicas=None):
        transitions.stop(job.pk, "requested", now)
    own = Attempt.objects.beside().filter(job__replicas__project=project)
    working = Machine.objects.filter(devices__attempt__isnull=False)
    outdated = own.exclude(machine__agent=bundle.current().sha256).exclude(machine__in=working).first()
    if outdated and not any(is_coming(each) for each in project.replicas.select_related("job")):
        transitions.stop(outdated.job_id, "requested", now)


def is_coming(replica: Replica) -> bool:
    job = replica.job
    return bool(job and not job.latest.loaded and timezone.now() - job.created_at < jobs.QUEUED_LASTS)


def job_ended(job: Job) -> None:
    if job.needs.beside:  # it held no device whose release would have the queue looked at
        transitions.place_soon()
    for serving in Serving.objects.filter(project__replicas__job=job):
        Serving.objects.filter(pk=serving.pk).update(look_at=timezone.now())
        chores.ask_for("training.chat.serving.look", serving.pk)


def standing(replica: Replica) -> tuple[str, str, str]:
    """For people: its machine, its state in a word, and what it waits for."""
    if not (job := replica.job) or job.state not in Job.UNFINISHED:
        return replica.machine, "failed" if replica.failures else "queued", replica.problem
    if not (attempt := job.attempts.select_related("machine").last()):
        return replica.machine, "queued", job.reason
    name = replica.machine or attempt.machine.name
    if not attempt.machine.connection or jobs.is_silent(attempt.expires_at):
        return name, "silent", f"{name} has lost its connection."
    if job.latest.loaded:
        return name, "ready", ""
    return name, "running", job.latest.phase.name if job.latest.phase else "Starting"
