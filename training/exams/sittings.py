"""Finds a model's sitting of an exam, queues one if there is none, and scores it when it ends."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from operator import attrgetter
from typing import get_args

from django.db import transaction
from django.db.models import RestrictedError
from django.utils import timezone

from machines.jobs import transitions
from machines.models import Job, StoredFile
from machines.needs import Needs
from nodeagent.protocol.exporting import LLAMA_SERVER, MERGED_GGUF
from nodeagent.protocol.habits import Habits
from nodeagent.protocol.shapes import Shape
from nodeagent.protocol.specs import ADAPTER, EXAM_ROWS, ExamSpec, Method, Precision, Student
from training import students
from training.asking import briefs, jobs
from training.exams import leaks, marks, teachers
from training.models import Asking, Exam, Project, Round, RoundJob, Sitting
from training.models.askings import Brief, digest
from training.scoring.figures import figures

BARE = "the bare student"
PRIORITY = 10  # a round that has trained should not wait behind others that have not


@dataclass(frozen=True)
class Examinee:
    label: str
    student: str
    revision: str
    parameters: int | None
    system: str
    adapter: StoredFile | None = None
    method: Method = "lora"
    precision: Precision = "auto"
    thinking: bool = False
    gguf: StoredFile | None = None  # the merged file, which sits in the adapter's place
    habits: Habits | None = None  # of that file
    family: str = ""
    brief: Brief | None = None  # of a teacher or an endpoint, which is asked as it is for labels
    shape: Shape = field(default_factory=Shape)
    trusted: bool = False  # it must sit on a machine that staff trust

    @property
    def runtime(self) -> str:
        """With whatever else changes the answers of the same weights."""
        if self.gguf:
            return f"llama.cpp {self.gguf.sha256[:16]}"
        if self.brief and self.brief.model.endpoint:
            return self.brief.model.served[:64]
        words = {f"held to {digest(self.shape.model_dump())[:8]}": bool(self.shape), "trusted": self.trusted}
        words |= {"nf4": self.method == "qlora", "untrained": self.method == "scratch" and not self.adapter}
        words |= {"thinking": self.thinking, self.precision: self.precision != "auto"}
        words |= {"as a teacher": bool(self.brief)}
        return " ".join(["transformers", *(word for word, applies in words.items() if applies)])


def fitted(exam: Exam, model: Examinee) -> Examinee:
    """A project's classes are those of its own task, and would hide what a model has forgotten of another."""
    return replace(model, shape=Shape()) if exam.guard or exam.compares else model


def key_of(exam: Exam, model: Examinee | Sitting) -> str:
    adapter = model.adapter and model.adapter.sha256
    parts = [exam.pk, model.student, model.revision, adapter, model.system, model.runtime]
    return digest(*parts)


def of_round(round: Round) -> Examinee:
    label = f"{round}{' (partial)' if round.partial else ''}"
    student = round.student, round.revision, round.parameters
    bare = Examinee(label, *student, round.system, family=round.family, thinking=round.options.thinking)
    bare = replace(bare, shape=round.project.shape, trusted=round.project.needs_trust)
    return replace(bare, adapter=round.adapter, method=round.method, precision=round.precision)


def bare(round: Round) -> Examinee:
    return replace(of_round(round), label=BARE, adapter=None)


def of_brief(brief: Brief) -> Examinee:
    model = brief.model
    return Examinee(
        label=model.name if model.endpoint else "the teacher",
        student=model.student or model.name,
        revision=model.identity if model.endpoint else model.revision,
        parameters=model.parameters,
        system=briefs.system_of(brief),
        adapter=jobs.adapter_of(model),
        brief=brief,
        **model.model_dump(include={"method", "precision", "thinking", "family"}),
    )


def live_round(project: Project) -> Round | None:
    if round := project.live.round if project.live else None:
        round.project = project  # or it would be fetched again
    return round


def rival(round: Round) -> Examinee:
    """What a round must beat: the live adapter, or else its student. The live one has what it replaced."""
    live = round.project.live
    live = live.below if live and live.round_id == round.pk else live
    return of_round(live.round) if live and live.round else bare(round)


def existing(exam: Exam, model: Examinee) -> Sitting | None:
    return each_existing([(exam, model)])[0]


def each_existing(wanted: Sequence[tuple[Exam, Examinee] | None]) -> list[Sitting | None]:
    """In one query. A sitting under `auto` is filed under the precision that it had once it has ended, so a
    model under `auto` takes the earliest that has ended in any."""
    keys = [[key_of(each[0], model) for model in alike(fitted(*each))] if each else [] for each in wanted]
    found = Sitting.objects.select_related("job", "exam").in_bulk(list(chain(*keys)), field_name="key")

    def best(own: str = "", *others: str) -> Sitting | None:
        ended = (found[key] for key in others if key in found and found[key].figures)
        return found.get(own) or min(ended, key=attrgetter("pk"), default=None)

    return [best(*each) for each in keys]


def alike(model: Examinee) -> list[Examinee]:
    precisions = get_args(Precision) if model.precision == "auto" else [model.precision]
    return [replace(model, precision=each) for each in precisions]


def have_live_sit(project: Project) -> None:
    """After any change to what is live, or to how it must sit."""
    if project.exam and (live := live_round(project)):
        request(project.exam, of_round(live))


def of_live(project: Project) -> Sitting | None:
    return of_each_live([project])[0]


def of_each_live(projects: Sequence[Project]) -> list[Sitting | None]:
    return each_existing(
        [
            (each.exam, of_round(live)) if each.exam and (live := live_round(each)) else None
            for each in projects
        ]
    )


@transaction.atomic
def request(exam: Exam, model: Examinee, by: Round | None = None) -> Sitting:
    """For a sitting that no round or trial has to await. One that is part of `by` keeps that round's terms,
    so past the round's cost cap it stays stopped."""
    own = RoundJob.objects.none()
    if by:
        Round.objects.locked(by)
        own = by.links.current().exclude(left_as=Job.State.CANCELLED)
    if (sitting := existing(exam, model)) and own.filter(job__in=sitting.jobs, cause="cost").exists():
        return sitting
    sitting = ensure(exam, model)
    if link := own.filter(job__in=sitting.jobs):
        link.rejoin()
    else:
        Sitting.objects.filter(pk=sitting.pk).update(requested=True)
    transitions.place_soon()
    return sitting


@transaction.atomic
def ensure(exam: Exam, model: Examinee) -> Sitting:
    """The caller makes something await it, in the same transaction."""
    project = Project.objects.select_for_update(no_key=True).get(pk=exam.project_id)
    model = fitted(exam, model)
    if sitting := existing(exam, model):
        if sitting.last_job.state != Job.State.CANCELLED and not misses_calls(sitting):
            if transitions.resume(sitting.last_job.pk):  # it was stopped, or had failed
                sitting.last_job.refresh_from_db()
            return sitting
        Sitting.objects.filter(pk=sitting.pk).update(key=None)
    if model.brief:
        asked = Asking.Purpose.SITTING, model.brief, exam.file, exam.row_count
        job = jobs.ask(project.owner_id, *asked, project.name, PRIORITY).job
    else:
        job = transitions.create(project.owner_id, "exam", project.name, priority=PRIORITY)
    sitting = Sitting.objects.create(
        exam=exam,
        student=model.student,
        revision=model.revision,
        adapter=model.adapter,
        system=model.system,
        runtime=model.runtime,
        key=key_of(exam, model),
        label=model.label,
        job=job,
    )
    Job.objects.filter(pk=job.pk).update(
        title=f"{exam} of {project.name} for {sitting.who}", url=sitting.get_absolute_url()
    )
    if not model.brief:
        release(job, exam, model)
    return sitting


def release(job: Job, exam: Exam, model: Examinee) -> None:
    spec = ExamSpec(
        student=Student(id=model.student, revision=model.revision),
        system=model.system,
        answer_limit=exam.answer_limit,
        runtime="llama.cpp" if model.gguf else "transformers",
        method=model.method,
        precision=model.precision,
        thinking=model.thinking,
        habits=model.habits,
        shape=model.shape,
    )
    weights = {MERGED_GGUF: model.gguf} if model.gguf else {ADAPTER: model.adapter} if model.adapter else {}
    transitions.release(job.pk, spec.model_dump(), needs(exam, model), {EXAM_ROWS: exam.file} | weights)


def misses_calls(sitting: Sitting) -> bool:
    """Format 1 read only calls that were JSON, so a bare student's score may be too low to compare with. Its
    sittings are those that do not say their precision."""
    is_bare = sitting.figures and not sitting.adapter_id and sitting.job.kind == "exam"
    return bool(is_bare and sitting.exam.scorer == "tool_call" and sitting.job.summary.precision == "")


def needs(exam: Exam, model: Examinee) -> Needs:
    tokens = min(exam.longest_row // 3, 1024)
    own = students.needs(
        model.student, model.parameters, tokens, model.method, precision=model.precision, family=model.family
    )
    if model.gguf:
        mib = model.gguf.size // 2**20 + 512
        on_llama = {"programs": [LLAMA_SERVER], "prefers_cpu": True, "gpu_mib": 0, "gpu_mib_by_card": {}}
        return own.model_copy(update=on_llama | {"cpu_mib": mib, "ram_mib": mib, "disk_mib": mib})
    own.trusted = model.trusted
    own.disk_mib += 2 * model.adapter.size // 2**20 if model.adapter else 0
    return own


def score(sitting: Sitting) -> None:
    found = figures(sitting.exam.rows, sitting.answers, sitting.exam.scorer, marks.of(sitting))
    found.trained_on = int(leaks.trained_on(sitting).sum())
    found.cost_per_thousand = teachers.cost_per_thousand(sitting)
    sitting.score, sitting.figures = found.score, found.model_dump()
    with transaction.atomic():
        Project.objects.lock(sitting.exam.project_id)
        # Only now is it known which model sat, and how.
        before, summary = key_of(sitting.exam, sitting), sitting.job.summary
        if not students.is_pinned(sitting.revision):
            sitting.revision = summary.revision
        if sitting.job.spec.get("precision") == "auto" and not sitting.runtime.endswith(summary.precision):
            sitting.runtime += f" {summary.precision}"
        if (key := key_of(sitting.exam, sitting)) != before:
            sitting.key = None if Sitting.objects.filter(key=key).exists() else key
        sitting.save(update_fields=["score", "figures", "revision", "runtime", "key"])


def discard(sitting: Sitting) -> bool:
    """Removes a sitting, unless something still shows it."""
    if RoundJob.objects.filter(job=sitting.job_id).exists():
        return False
    try:
        with transaction.atomic():
            Sitting.objects.filter(pk=sitting.pk).delete()
    except RestrictedError:
        return False
    for job in sitting.jobs:
        transitions.cancel(job.pk, timezone.now())
        transitions.remove(job)
    return True
