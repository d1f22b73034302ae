"""A round's teacher: who it is, the labelling that the round awaits, and what follows when that ends."""

from django.db import transaction
from django.utils import timezone

from machines.jobs import transitions
from machines.models import Job
from nodeagent.protocol.errors import Refusal, at_field
from training.asking import briefs, naming
from training.datasets import labelling
from training.exams import sharing
from training.models import Asking, Dataset, Project, Round, RoundJob
from training.models.askings import Brief
from training.options import NewRound
from training.rounds.preparing import prepare
from webapp.accounts.models import User


def chosen(user: User, project: Project, new: NewRound, datasets: list[Dataset], system: str) -> Brief:
    """Told nothing, a teacher is told what it was when it labelled this data, or else what the student is."""
    told = new.instruction or new.choices or new.json_schema
    if not new.teacher:
        if told or new.margin:
            raise Refusal("An instruction, classes, a schema and a margin need a teacher.", field="teacher")
        return Brief()
    with at_field("teacher"):
        model = naming.model_named(user, project.owner, new.teacher, project)
        if any(each.findings.kind == "tokens" for each in datasets):
            raise Refusal("A teacher answers prompts, and this data is token ids.")
    for earlier in () if told else labellers(datasets):
        if again := earlier.for_same(model):
            return again
    return briefs.of_teacher(model, new, system)


def labellers(datasets: list[Dataset]) -> list[Brief]:
    return [each.job.asking.brief for each in datasets if each.job]


def refuse_own_answers(project: Project, student: str, teacher: Brief, datasets: list[Dataset]) -> None:
    """An adapter that trains on its own answers learns its own mistakes, and then agrees with them."""
    will_label = [teacher] if any(each.can_be_labelled for each in datasets) else []
    rounds = [brief.model.round for brief in (*labellers(datasets), *will_label) if brief.model.round]
    if project.pk and (own := project.rounds.filter(pk__in=rounds, student=student).first()):
        raise Refusal(
            f"The answers would be those of {own}, an adapter of this same student in this project, which "
            "would only learn its own mistakes. Take another teacher.",
            field="teacher",
        )


def labelled(datasets: list[Dataset], teacher: Brief, owner_id: int) -> list[Dataset]:
    """Each that waits for answers gives way to the one that the teacher makes of it."""
    return [
        labelling.ensure(each, teacher, owner_id) if teacher and each.can_be_labelled else each
        for each in datasets
    ]


def await_labels(round: Round, datasets: list[Dataset]) -> None:
    for dataset in dict.fromkeys(datasets):
        if dataset.job and dataset.state == Dataset.State.LABELLING:
            round.links.create(job=dataset.job, role=RoundJob.Role.LABELLING)


def labelling_ended(job: Job) -> None:
    links = RoundJob.objects.filter(job=job).select_related("round")
    if job.state == Job.State.DONE:
        labelling.finish(job.dataset)
        for link in links:
            prepare.soon(link.round)
        return
    with transaction.atomic():
        Project.objects.lock(*links.values_list("round__project", flat=True))
        with transitions.locked(job.pk) as now:
            if now.state in Job.RESUMABLE and now.ended_for in (None, job.pk):
                Asking.objects.filter(job=job).update(requested=False)
        sharing.pass_on(job.pk)
        for link in links.exclude(left_as=""):  # so that it waits for its own Resume, whoever goes on
            ending = Job.State(link.left_as), link.cause, link.reason
            transitions.end_now(link.round.job_id, *ending, timezone.now())
