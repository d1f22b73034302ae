"""Checks what an owner asked for, fills in the project's defaults, and records the round."""

from typing import Any

from django.conf import settings
from django.db import transaction

from machines.jobs import transitions
from machines.launchers import preconditions
from machines.models import Job, Machine
from nodeagent.protocol.errors import Refusal, at_field
from nodeagent.protocol.specs import COMPARING, WHOLE_MODEL, Objective, Student
from training import projects, students
from training.asking import naming
from training.datasets import lifecycle, objectives
from training.exams import holdout, judging, sittings
from training.models import Dataset, Project, Round, RoundJob
from training.models.askings import Brief
from training.models.datasets import Form
from training.models.searches import Search
from training.options import Material, NewRound, Options
from training.readers import Mapping
from training.rounds import configs, halving, recipes, teaching
from training.rounds.preparing import prepare
from training.scoring import splits
from training.scoring.margin import USUAL_MARGIN, Standing
from training.students import Pinned
from webapp.accounts.models import User


def create(user: User, new: NewRound, rate_times: float = 1) -> Round:
    """`rate_times` multiplies the rate that it would have had."""
    project = projects.find_or_new(user, new.project)
    if project.pk and new.key and (same := project.rounds.filter(key=new.key).first()):
        return same
    new, sides = configs.applied(user, project, new) if new.config else (new, None)
    datasets, exam_source = material(user, project, new, taught=bool(new.teacher))
    require_one_version(datasets)
    options = Options(**new.model_dump(include=set(Options.model_fields)))
    check(new)
    given = new.objective if "objective" in new.model_fields_set else None
    options.objective = objectives.chosen(datasets, given)
    datasets += [] if sides else older_data(project, datasets, options.objective)
    check_objective(new, options, project)
    check_search(new, datasets)
    parent = None if new.parent is None else naming.adapter_round(user, project, new.parent)
    student = continued(parent, new, options) if parent else chosen(project, new)
    recipes.fill_in(options, new.model_fields_set, student.parameters, bool(parent))
    options.lr *= rate_times
    if parent and options.launch:
        students.pin_for(project.owner_id, student.id, student.revision, options, needs_weights=False)
    system = new.system if new.system is not None else parent.system if parent else project.system
    teacher = teaching.chosen(user, project, new, datasets, system)
    teaching.refuse_own_answers(project, student.id, teacher, datasets)
    scorer, judge = judging.chosen(user, project, new.scorer, new.judge, new.rubric)
    present = project.exam.judge if project.exam and not (scorer or new.no_exam) else judge
    check_machines(project.owner, options, teacher, present)

    with transaction.atomic():
        project = projects.saved(project)
        hold(project, [*datasets, exam_source], [parent])
        if new.key and (same := project.rounds.filter(key=new.key).first()):
            return same
        fields: dict[str, Any] = {
            "exam_source": exam_source,
            "exam_rows": new.exam_rows,
            "scorer": scorer,
            "judge": judge,
            "teacher": teacher,
            "standing": Standing(margin=new.margin or USUAL_MARGIN),
            "started_by": user,
            "name": new.name.strip(),
            "notes": new.notes,
            "replaces_exam": None
            if holdout.is_of_pairs(exam_source, options.objective)
            else holdout.would_replace(project, exam_source, scorer, judge, new.exam_rows),
        }
        labelled = teaching.labelled(datasets, teacher, project.owner_id)
        round = record(
            project, student, labelled, options, system=system, key=new.key, parent=parent, **fields
        )
        if sides:
            sides.round = round
            sides.save()
        remember_columns(project, datasets)
        project.student, project.system = student.id, system
        project.revision = "" if Student(id=student.id).is_folder else student.revision
        project.save(update_fields=["student", "revision", "system"])
    return round


def record(
    project: Project,
    student: Pinned,
    datasets: list[Dataset],
    options: Options,
    kind: str = "train",
    parent: Round | None = None,
    **fields: object,
) -> Round:
    job = transitions.create(
        project.owner_id, kind, project.name, seconds_allowed=options.hours and options.hours * 3600
    )
    round = Round.objects.create(
        project=project,
        job=job,
        student=student.id,
        revision=student.revision,
        parameters=student.parameters,
        family=student.family,
        options=options,
        search=Search(rates=halving.rates(options.lr, options.search) if options.search else []),
        parent=parent,
        continues=parent.pk if parent else None,
        form=next((each.form for each in datasets if each.requests_of_id), parent.form if parent else Form()),
        **fields,
    )
    round.links.create(job=job, role=RoundJob.Role.TRAINING)
    round.datasets.set(datasets)
    project.data.add(*datasets)
    teaching.await_labels(round, datasets)
    Job.objects.filter(pk=job.pk).update(title=f"{round} of {project.name}", url=round.get_absolute_url())
    prepare.soon(round)
    return round


def material(
    user: User, project: Project, new: Material, taught: bool = False
) -> tuple[list[Dataset], Dataset | None]:
    with at_field("datasets"):
        usable = lifecycle.usable(
            user, new.datasets + ([new.exam] if new.exam else []), new.datasets * taught
        )
    found = {each.pk: each for each in usable}
    lifecycle.require_for(user, project, usable)
    exam = found.get(new.exam or 0)  # the same file again must not undo its corrections
    return [found[pk] for pk in dict.fromkeys(new.datasets)], exam and exam.newest(project)


def older_data(project: Project, datasets: list[Dataset], objective: Objective) -> list[Dataset]:
    """A round from traffic also trains on the files that the live adapter did, or it would forget them."""
    if not (project.pk and any(each.requests_of_id == project.pk for each in datasets)):
        return []
    last = sittings.live_round(project) or project.rounds.exclude(adapter=None).first()
    while last and last.compares and objective not in COMPARING:
        last = last.parent
    files = last.datasets.filter(requests_of=None, state=Dataset.State.READY) if last else []
    given = {version for each in datasets for version in each.lineage()}
    newest = (each.newest(project) for each in files if each not in given)
    return [each for each in newest if each.findings.kind == "chat" and objectives.count(each, objective)]


def hold(project: Project, datasets: list[Dataset | None], adapters: list[Round | None]) -> None:
    """None of these is removed or changed until the transaction ends. Refuses if one has been already. The
    project's members see the datasets from now on."""
    Project.objects.lock(project.pk, *(round.project_id for round in adapters if round))
    for round in filter(None, adapters):
        Round.objects.locked(round)
    lifecycle.hold(filter(None, datasets))
    project.data.add(*filter(None, datasets))


def remember_columns(project: Project, datasets: list[Dataset]) -> None:
    if chosen_columns := next((d.mapping for d in datasets if Mapping(**d.mapping).columns), None):
        project.mapping = {name: value for name, value in chosen_columns.items() if name.endswith("_column")}
        project.save(update_fields=["mapping"])


def require_one_version(datasets: list[Dataset]) -> None:
    for dataset in datasets:
        if older := next((each for each in [*dataset.lineage()][1:] if each in datasets), None):
            raise Refusal(f"{dataset} is an edit of {older}. Choose one of them.", field="datasets")


def check(new: NewRound) -> None:
    if not new.datasets:
        raise Refusal("A round needs a dataset to train on.", field="datasets")
    if new.exam in new.datasets:
        raise Refusal(
            "The exam cannot be the training data too. Leave it out, and one is drawn from the data.",
            field="exam",
        )
    if new.no_exam and (
        new.exam or new.exam_rows or new.judge or new.rubric or (new.scorer and new.objective != "reward")
    ):
        raise Refusal("A round with no exam takes no exam file, exam size, scorer or judge.", field="no_exam")
    if new.fit and not new.hours:
        raise Refusal("Fitting the schedule to a deadline needs the number of hours.", field="hours")
    if new.launch and new.machine:
        raise Refusal("A round either names its machine or launches one.", field="launch")


def check_objective(new: NewRound, options: Options, project: Project) -> None:
    objective, given = options.objective, new.model_fields_set
    if "beta" in given and objective not in COMPARING and new.beta != Options().beta:
        raise Refusal("Beta belongs to the objectives dpo and kto.", field="beta")
    if "samples" in given and objective != "reward" and new.samples != Options().samples:
        raise Refusal("Only the objective reward samples answers.", field="samples")
    if objective != "sft" and options.method == "scratch":
        raise Refusal(f"The objective {objective} needs a model that can answer already.", field="method")
    if objective in COMPARING:
        if new.teacher:
            raise Refusal("Preferences have their answers, so they need no teacher.", field="teacher")
        if (new.scorer or new.judge) and not (new.exam or project.exam):
            raise Refusal("Preferences are scored by which answer is the likelier, so they take no scorer.")
    if objective == "reward" and (
        scorer := new.scorer or (project.exam and not new.exam and project.exam.scorer)
    ):
        objectives.require_reward(scorer)


def check_search(new: NewRound, datasets: list[Dataset]) -> None:
    """Whether groups and the exam leave any validation rows is known only once the data is split."""
    if not new.search:
        return
    if new.validation_rows == 0:
        raise Refusal(
            "A search compares rates on validation rows, so it needs some.", field="validation_rows"
        )
    rows = sum(dataset.findings.kept for dataset in datasets)
    if new.validation_rows is None and rows < splits.LEAST_TO_VALIDATE:
        raise Refusal(halving.NO_VALIDATION, field="search")
    if not 1e-12 <= new.lr <= 1000:
        raise Refusal("A search needs a rate between 1e-12 and 1,000 to spread its own around.", field="lr")


def check_machines(owner: User, options: Options, *asked: Brief) -> None:
    """`asked` are the round's teacher and judge, whose calls a cost cap covers too."""
    calls = [brief.model for brief in asked if brief.model.endpoint]
    for model in calls if options.max_cost else ():
        naming.require_price(owner, model)
    if options.launch:
        if not (options.hours or options.max_cost):
            raise Refusal(
                "A round that launches machines needs a limit on its hours or on its cost.", field="hours"
            )
        with at_field("launch"):
            options.launch, price = preconditions.check(owner, options.launch, gpus=options.gpus)
        if options.max_cost and price is None:
            raise Refusal(preconditions.NO_PRICE.format(card=options.launch), field="max_cost")
        return
    usable = Machine.objects.by_name(owner)
    if options.machine and options.machine not in usable:
        names = ", ".join(list(usable)[:20]) or "none yet"
        raise Refusal(
            f"No machine is named {options.machine}. Those that have joined: {names}.", field="machine"
        )
    prices = [each.price for name, each in usable.items() if options.machine in ("", name)]
    if options.max_cost and not calls and all(price is None for price in prices):
        where = f"{options.machine} has none" if options.machine else "none of your machines has one"
        raise Refusal(
            f"A cost cap needs an hourly price, and {where}. Set one on the Machines page.", field="max_cost"
        )


def continued(parent: Round, new: NewRound, options: Options) -> Pinned:
    rank = parent.options.rank
    if new.student not in ("", parent.student) or new.revision not in ("", parent.revision):
        raise Refusal(
            f"The adapter of {parent} belongs to {parent.student} at revision {parent.revision[:12]}.",
            field="student",
        )
    if "rank" in new.model_fields_set and new.rank != rank:
        raise Refusal(f"The adapter of {parent} has rank {rank}, which cannot be changed.", field="rank")
    options.rank = rank
    if "method" not in new.model_fields_set:
        options.method = parent.method
    if "thinking" not in new.model_fields_set:
        options.thinking = parent.options.thinking
    if parent.whole_model and options.method not in WHOLE_MODEL:
        raise Refusal(
            f"Round {parent.pk} trained a whole model, which only the method full continues.", field="method"
        )
    return Pinned(parent.student, parent.revision, parent.parameters, parent.family)


def chosen(project: Project, new: NewRound) -> Pinned:
    """A project stays at its student's revision, so that its rounds can be compared."""
    name = new.student or project.student or settings.DEFAULT_STUDENT
    revision = new.revision or (project.revision if name == project.student else "")
    with at_field("student"):
        return students.pin_for(project.owner_id, name, revision, new, needs_weights=new.method != "scratch")
