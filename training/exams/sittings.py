"""Finds a model's sitting of an exam, queues one if there is none, and scores it when it ends."""

import hashlib
import json
from dataclasses import dataclass, replace

from django.db import transaction

from machines.jobs import moves
from machines.jobs.placement import Needs
from machines.models import Job, StoredFile
from nodeagent.protocol.specs import ADAPTER, EXAM_ROWS, ExamSpec, Student
from training import students
from training.exams import leaks
from training.exams.figures import figures
from training.models import Entry, Exam, Project, Round, Sitting

BARE = "the bare student"
PRIORITY = 10  # a round that has trained should not wait behind others that have not


@dataclass(frozen=True)
class Model:
    label: str
    student: str
    revision: str
    parameters: int | None
    system: str
    adapter: StoredFile | None = None

    def key(self, exam: Exam, runtime: str = "transformers") -> str:
        parts = [
            exam.pk,
            self.student,
            self.revision,
            self.adapter and self.adapter.sha256,
            self.system,
            runtime,
        ]
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def of_round(round: Round) -> Model:
    label = f"{round}{' (partial)' if round.partial else ''}"
    return Model(label, round.student, round.revision, round.parameters, round.system, round.adapter)


def bare(round: Round) -> Model:
    return replace(of_round(round), label=BARE, adapter=None)


def live_round(project: Project) -> Round | None:
    return project.live.round if project.live else None


def rival(round: Round) -> Model:
    """What a round must beat: the live adapter, or else its own student."""
    live = live_round(round.project)
    return of_round(live) if live else bare(round)


def existing(exam: Exam, model: Model) -> Sitting | None:
    return Sitting.objects.filter(key=model.key(exam)).select_related("job", "exam").first()


def of_live(project: Project) -> Sitting | None:
    live = live_round(project)
    return existing(project.exam, of_round(live)) if project.exam and live else None


@transaction.atomic
def ensure(exam: Exam, model: Model, near: Job | None = None) -> Sitting:
    """A new sitting goes where `near` was to go: to the same named machine, or to a GPU."""
    project = Project.objects.select_for_update().get(pk=exam.project_id)
    if sitting := existing(exam, model):
        if sitting.job.state != Job.State.CANCELLED:
            moves.resume(sitting.job_id)  # if it was stopped, or failed
            return sitting
        Sitting.objects.filter(pk=sitting.pk).update(key=None)
    who = model.label if model.adapter else f"{model.label} ({model.student.rpartition('/')[2][:100]})"
    job = moves.create(project.owner_id, "exam", f"{exam} of {project.name} for {who}", priority=PRIORITY)
    sitting = Sitting.objects.create(
        exam=exam,
        student=model.student,
        revision=model.revision,
        adapter=model.adapter,
        system=model.system,
        key=model.key(exam),
        label=model.label,
        job=job,
    )
    Job.objects.filter(pk=job.pk).update(url=sitting.get_absolute_url())
    spec = ExamSpec(
        student=Student(id=model.student, revision=model.revision),
        system=model.system,
        answer_limit=exam.answer_limit,
    )
    needs = students.needs(model.parameters, min(exam.longest_row // 3, 1024))
    if near:
        needs = needs.model_copy(
            update=Needs(**near.needs).model_dump(include={"machine", "began_on_gpu", "allow_cpu"})
        )
    inputs = {EXAM_ROWS: exam.file} | ({ADAPTER: model.adapter} if model.adapter else {})
    moves.release(job.pk, spec.model_dump(), needs, inputs)
    return sitting


def score(sitting: Sitting) -> None:
    found = figures(sitting.exam.rows, sitting.answers, sitting.exam.scorer)
    found.trained_on = int(leaks.trained_on(sitting).sum())
    sitting.score, sitting.figures = found.score, found.model_dump()
    with transaction.atomic():
        if not students.is_pinned(sitting.revision):  # only now is it known which model sat
            sitting.revision = sitting.job.summary["revision"]
            model = Model("", sitting.student, sitting.revision, None, sitting.system, sitting.adapter)
            sitting.key = None if existing(sitting.exam, model) else model.key(sitting.exam)
        sitting.save(update_fields=["score", "figures", "revision", "key"])


def is_awaited(sitting: Sitting, round: Round | None, entry: Entry | None = None) -> bool:
    """By anything but this round and this entry. A stopped or cancelled round awaits nothing."""
    if sitting == of_live(sitting.exam.project):
        return True
    others = (sitting.rounds.all() | sitting.rival_rounds.all()).exclude(pk=round.pk if round else 0)
    going_on = others.exclude(sitting__job__state__in=[Job.State.STOPPED, Job.State.CANCELLED])
    return going_on.exists() or sitting.entries.exclude(pk=entry.pk if entry else 0).exists()
