"""Trials: several students sit a project's exam, bare or after the same short round."""

from django.db import transaction
from django.http import Http404

from machines import wake
from machines.chores import chore
from machines.launchers import credentials
from machines.models import Job
from nodeagent.protocol.errors import Refusal, at_field
from training import projects, students
from training.asking import naming
from training.datasets import lifecycle
from training.exams import guards, holdout, indexing, judging, sharing, sittings
from training.models import Dataset, Entry, Project, Round, Trial
from training.models.askings import Brief, Model
from training.models.endpoints import PREFIX
from training.options import NewTrial, Options
from training.rounds import creating, links, recipes, teaching
from training.students import Pinned
from webapp.accounts.models import User


def create(user: User, new: NewTrial) -> Trial:
    project = projects.find_or_new(user, new.project)
    datasets, exam_source = creating.material(user, project, new)
    if new.guard:
        if datasets or exam_source or new.exam_rows or new.scorer or new.judge or new.train_steps:
            raise Refusal("A trial on a guard takes no data, exam, scorer or short rounds.", field="guard")
        guards.find(project, new.guard)
    elif not (datasets or exam_source or project.exam):
        raise Refusal(
            f"{project.name} has no exam yet. Give the trial data to draw one from, or an exam file.",
            field="datasets",
        )
    if new.train_steps:
        datasets = training_data(project, datasets, user)
    scorer, judge = judging.chosen(user, project, new.scorer, new.judge, new.rubric)
    system = project.system if new.system is None else new.system
    with at_field("students"):
        entries = {str(entry): entry for entry in (entry_for(user, project, name) for name in new.students)}
    for entry in (each for each in entries.values() if each.brief):
        entry.brief = as_told(entry.brief.model, project, datasets, system)
    for name in filter(None, [project.student, "live" if project.live else ""]):
        present = entry_for(user, project, name, asked_for=False)
        entries.setdefault(str(present), present).present = True

    with transaction.atomic():
        project = projects.saved(project)
        creating.hold(project, [*datasets, exam_source], [entry.adapter_of for entry in entries.values()])
        trial = Trial.objects.create(
            project=project,
            system=system,
            exam_source=exam_source,
            exam_rows=new.exam_rows,
            scorer=scorer,
            judge=judge,
            train_steps=new.train_steps,
            guard=new.guard,
            started_by=user,
            replaces_exam=holdout.would_replace(project, exam_source, scorer, judge, new.exam_rows),
        )
        trial.datasets.set(datasets)
        trial.entries.add(*entries.values(), bulk=False)
        creating.remember_columns(project, datasets)
        prepare.soon(trial)
    return trial


def entry_for(user: User, project: Project, name: str, asked_for: bool = True) -> Entry:
    """A gated student that is there only for comparison must not keep the others from their trial."""
    if name.startswith(PREFIX):
        model = naming.of_endpoint(project.owner, name)
        return Entry(student=model.name, brief=Brief(model=model))
    if round := naming.round_named(user, project, name):
        return Entry(
            student=round.student,
            revision=round.revision,
            parameters=round.parameters,
            adapter_of=round,
            adapter_round=round.pk,
        )
    revision = project.revision if name == project.student else ""
    if asked_for:
        student = students.pin_for(project.owner_id, name, revision)
    else:
        student = students.pin(name, revision, credentials.hugging_face_token(project.owner_id))
    return Entry(
        student=student.id, revision=student.revision, parameters=student.parameters, family=student.family
    )


def as_told(model: Model, project: Project, datasets: list[Dataset], system: str) -> Brief:
    """An endpoint that has taught this project or labelled this data is told the same again, unless the trial
    has a system prompt of its own."""
    taught = project.rounds.values_list("teacher", flat=True)[:100] if project.pk else []
    for earlier in [*teaching.labellers(datasets), *taught] if system == project.system else ():
        if again := earlier.for_same(model):
            return again
    return Brief(model=model, instruction=system)


def training_data(project: Project, given: list[Dataset], user: User | None) -> list[Dataset]:
    latest = project.rounds.first() if project.pk else None
    if not (datasets := given or (list(latest.datasets.visible_to(user or project.owner)) if latest else [])):
        raise Refusal(
            "Short rounds need data, and the project has trained on none. Give the trial a dataset.",
            field="datasets",
        )
    return datasets


def give_up(trial: Trial, reason: str) -> None:
    Trial.objects.filter(pk=trial.pk).update(prepared=True, reason=f"The hub could not prepare it. {reason}")
    wake.owner(trial.project.owner_id)


@chore(lambda: Trial.objects.filter(prepared=False), owner="project__owner", give_up=give_up)
def prepare(trial: Trial) -> None:
    request = indexing.ExamRequest(
        list(trial.datasets.order_by("pk")),
        trial.exam_source,
        trial.exam_rows,
        trial.scorer,
        trains=False,
        judge=trial.judge,
    )
    try:
        if trial.guard:
            trial.exam = guards.find(trial.project, trial.guard)
        else:
            settled = holdout.settle(trial.project_id, request)
            trial.replaces_exam = settled.replaced
            trial.exam, trial.reason = settled.exam, "" if settled.exam else " ".join(settled.notes)
        if trial.exam and trial.exam.scoring.weigh and any(entry.brief for entry in trial.entries.all()):
            raise Refusal(f"The exam is scored by {trial.exam.scorer}, which cannot score an endpoint.")
    except (Refusal, Http404) as refusal:
        trial.exam, trial.reason, trial.replaces_exam = None, str(refusal), None
    with transaction.atomic():
        trial.prepared = True
        trial.save()
        if trial.exam:
            for entry in trial.entries.all():
                entry.sitting = sittings.ensure(trial.exam, model_of(entry))
                entry.save()
            if trial.train_steps and trial.entries.filter(adapter_round=None).exclude(
                student__startswith=PREFIX
            ):
                train(trial, trial.train_steps, trial.started_by)
        wake.owner(trial.project.owner_id)


def model_of(entry: Entry) -> sittings.Examinee:
    if entry.brief:
        return sittings.of_brief(entry.brief)
    if entry.adapter_of:
        return sittings.of_round(entry.adapter_of)  # with the system prompt that it was trained under
    return sittings.Examinee(
        sittings.BARE,
        entry.student,
        entry.revision,
        entry.parameters,
        entry.trial.system,
        family=entry.family,
        shape=entry.trial.project.shape,
        trusted=entry.trial.project.needs_trust,
    )


def to_train(trial: Trial, by: User | None = None) -> tuple[list[Entry], list[Dataset]]:
    """The students that can have a short round, and its data. Refuses if there can be none."""
    bare = trial.entries.filter(adapter_round=None, round=None, kept_sitting=None, sitting__isnull=False)
    bare = bare.exclude(student__startswith=PREFIX)
    entries = list(bare.exclude(sitting__job__state__in=[Job.State.FAILED, Job.State.CANCELLED]))
    if not trial.exam or not entries:
        raise Refusal("No student in this trial is waiting for a short round.", 409)
    if trial.guard:
        raise Refusal("A trial on a guard has no short rounds.", 409)
    if trial.exam != Project.objects.get(pk=trial.project_id).exam:
        raise Refusal("The project's exam has changed since this trial. Start a new one.", 409)
    return entries, training_data(trial.project, list(trial.datasets.all()), by)


def can_train(trial: Trial) -> bool:
    try:
        return trial.state != "cancelled" and not trial.train_steps and bool(to_train(trial))
    except Refusal:
        return False


@transaction.atomic
def train(trial: Trial, steps: int, by: User | None) -> None:
    """Gives each bare student the same short round: the same rows in the same order."""
    Project.objects.lock(trial.project_id)
    entries, datasets = to_train(trial, by)
    lifecycle.hold(datasets)
    for entry in entries:
        student = Pinned(entry.student, entry.revision, entry.parameters, entry.family)
        options = Options(max_steps=steps, no_gguf=True)
        recipes.fill_in(options, set(), entry.parameters)
        entry.round = creating.record(
            trial.project,
            student,
            datasets,
            options,
            system=trial.system,
            started_by=by,
        )
        entry.save()
    Trial.objects.filter(pk=trial.pk).update(train_steps=steps)


@transaction.atomic
def cancel(trial: Trial) -> None:
    Project.objects.lock(trial.project_id)
    trial = Trial.objects.with_entries().get(pk=trial.pk)
    if trial.state not in ("queued", "running") or not trial.prepared:
        raise Refusal(f"Trial {trial.pk} has no job to cancel just now.", 409)
    for entry in trial.entries.all():
        if entry.round:
            links.leave(Round.objects.locked(entry.round), Job.State.CANCELLED)
        if entry.sitting and entry.sitting.last_job.settled_state in Job.UNFINISHED:
            Entry.objects.filter(pk=entry.pk).update(sitting=None)
            sharing.let_go(entry.sitting.last_job)
    wake.owner(trial.project.owner_id)
