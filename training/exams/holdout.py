"""Applies the splitting rules to a project's stored ledger, and settles which exam a round or trial sits."""

from dataclasses import dataclass, field, replace
from itertools import compress

import numpy as np
from django.db import transaction

from machines.claims import exclusively
from machines.files import store
from machines.jobs import transitions
from machines.models import StoredFile
from nodeagent.protocol import scorers
from nodeagent.protocol.errors import Refusal
from nodeagent.protocol.rows import Example, dump_line, load_lines
from nodeagent.protocol.specs import COMPARING, Objective
from nodeagent.protocol.units import many
from training.datasets import objectives
from training.exams import corrections, ledgers, preferences, versions
from training.exams.indexing import MOST_FILE_GROUPS, ExamRequest, examples, index, index_of, last_words
from training.models import Dataset, Exam, Project, Round
from training.models.askings import Brief
from training.scoring import splits
from training.scoring.splits import Ledger, Rows

FIELD_OF_KIND = {"chat": "messages", "text": "text", "tokens": "input_ids"}


@dataclass
class Settled:
    exam: Exam | None
    rows: Rows
    allowed: np.ndarray  # which rows may be trained on
    newly_held: int = 0  # rows
    notes: list[str] = field(default_factory=list)
    replaced: int | None = None  # the version that was the project's exam until now
    first: np.ndarray = field(default_factory=splits.none)  # hashes that were on no side until now


def held_examples(project: Project) -> list[Example]:
    if project.held and not store.is_whole(project.held):
        raise Refusal("The hub's copy of the held-out rows is damaged. Give the project an exam file.", 409)
    return list(load_lines(b"".join(store.read(project.held.path)).splitlines())) if project.held else []


def would_replace(
    project: Project, source: Dataset | None, scorer: str, judge: Brief, groups: int | None
) -> int | None:
    """The version of the project's exam, if this exam file, scorer or judge would put it aside."""
    if not (exam := project.exam):
        return None
    asked = {"exam": exam, "exam_source": source, "exam_rows": groups}
    known = not source or project.rounds.filter(**asked).exists() or project.trials.filter(**asked).exists()
    return None if known and not versions.is_scored_otherwise(exam, scorer, judge) else exam.version


def settle(project_id: int, request: ExamRequest) -> Settled:
    for dataset in filter(None, [*request.datasets, request.source]):
        if not (dataset.file and store.is_whole(dataset.file)):
            raise Refusal(f"The hub's copy of {dataset} is damaged. Upload it again.", 409)
    rows, compares = index_of(request.datasets, request.objective), request.objective in COMPARING
    pair_file = request.source if is_of_pairs(request.source, request.objective) else None
    wanted = ~np.isin(np.arange(len(rows)), request.left_out or [])
    notes: list[str] = []
    with exclusively(f"holdout:{project_id}"):
        project = Project.objects.get(pk=project_id)
        ledger = found = ledgers.read(project.ledger)
        before, old_files = project.exam, [project.ledger, project.held]
        exam, pairs, guards = project.exam, project.preference_exam, list[Exam]()
        if not request.no_exam:
            keeps_exam = bool(pair_file or not request.source)
            ledger, exam, guards = corrected(project, ledger, request.datasets, notes, keeps_exam)
            found = ledger
            old_files.append(project.held)
        if request.source and not pair_file:
            ledger, exam = from_file(project, ledger, request.source, request, notes)
            project.waiting_groups = 0  # or a refresh would put drawn rows in the file's place
            found = ledger
        elif not (request.no_exam or compares):
            ledger, exam = hold_examples(project, ledger, exam, rows, wanted, request, notes)
        if exam and versions.is_scored_otherwise(exam, request.scorer, request.judge):
            exam = versions.with_scorer(exam, request.scorer, request.judge)
        if exam and request.datasets and not request.no_exam:
            require_same_kind(exam, request.datasets[0])
        if compares and not request.no_exam:
            if not pair_file:
                ledger = ledger.hold(preferences.drawn(pairs, ledger, rows, wanted, request))
            ledger, pairs = preferences.examined(project, ledger, rows, pair_file, request, notes)

        allowed, drawn = wanted.copy(), rows.touch(ledger.held) & ~rows.touch(found.held)
        after, allowed[wanted] = ledger.train(rows.where(wanted))
        if request.left_out is not None and (allowed != wanted).any():
            raise Refusal(
                f"The config trains on {many(int((allowed != wanted).sum()), 'row')} held out for this "
                "project's exams, so it cannot make the same adapter here. Use a new project."
            )
        if request.trains and not allowed.any():
            raise Refusal("Every row is held out for the project's exam, so nothing is left to train on.")
        # What a draw passes over has its side too, or the next round would hold out a tenth of it again.
        project.ledger = ledgers.write(project.owner_id, after if request.trains or drawn.any() else ledger)
        adopt(project, [exam, pairs, *guards], old_files, notes)
    exam = project.preference_exam if compares else project.exam
    if exam and not request.no_exam and exam.group_count < project.min_groups:
        notes.append(
            f"The exam has {many(exam.group_count, 'group')} and the gate needs {project.min_groups:,}, "
            "so this cannot be promoted on evidence."
        )
    replaced = before.version if before and before != project.exam else None
    first = np.setdiff1d(after.trained, ledger.trained)
    return Settled(None if request.no_exam else exam, rows, allowed, int(drawn.sum()), notes, replaced, first)


def is_of_pairs(source: Dataset | None, objective: Objective) -> bool:
    """Whether an exam file becomes the exam of preferences."""
    return bool(source and objective in COMPARING and objectives.count(source, "kto"))


def corrected(
    project: Project, ledger: Ledger, datasets: list[Dataset], notes: list[str], keeps_exam: bool = True
) -> tuple[Ledger, Exam | None, list[Exam]]:
    """Its exam and guards as this data corrects them. A new exam file is the way past damaged held rows."""
    is_new = any(each.pk not in project.heeded for each in datasets)
    held = (
        held_examples(project)
        if is_new and (keeps_exam or (project.held and store.is_whole(project.held)))
        else []
    )
    found = corrections.heed(project, datasets, held)
    found.of_held(project, held)
    exam = found.of_exam(project.exam, notes) if project.exam and keeps_exam else project.exam
    guards = [found.of_exam(each, notes) for each in project.guards.all()]
    for changed in (each for each in (exam, *guards) if each and not each.pk):
        ledger = ledger.hold(index(changed.rows, classes=False))  # type: ignore[arg-type]
    return ledger, exam, guards


@transaction.atomic
def adopt(
    project: Project, exams: list[Exam | None], old_files: list[StoredFile | None], notes: list[str]
) -> None:
    project.save(update_fields=["ledger", "held", "heeded", "waiting_groups"])
    for exam in filter(None, exams):
        if not exam.pk:
            before = project.present_exams
            # A judge costs money, so the live adapter then sits as the round's rival, under its cap.
            if (exam := versions.adopt(project, exam, live_sits=not exam.judge)) in before:
                continue
            which = (
                f"guard {exam.guard}" if exam.guard else "exam of preferences" if exam.compares else "exam"
            )
            notes.append(f"The project's {which} is now version {exam.version}.")
    store.release(old_files)


def hold_examples(
    project: Project,
    ledger: Ledger,
    exam: Exam | None,
    rows: Rows,
    wanted: np.ndarray,
    request: ExamRequest,
    notes: list[str],
) -> tuple[Ledger, Exam | None]:
    examinable, groups = drawn_at_random(request.datasets, rows), splits.none()
    unseen = ledger.unseen(rows.where(examinable))
    if not exam and project.preference_exam:  # what is held out for preferences can serve twice
        groups = rows.group[rows.touch(ledger.held) & examinable]
    if request.left_out is not None:
        spare = ledger.unseen(rows.where(examinable & ~wanted))
        groups = groups if exam or len(groups) else splits.draw(spare, request.groups or splits.MOST_GROUPS)
    elif not len(groups):
        groups = splits.draw(unseen, size_to_draw(exam, unseen, request, notes))
    if not (drawn := np.isin(rows.group, groups)).any():
        return ledger, exam
    chosen = list(compress(examples(request.datasets), drawn))
    project.held = store.save(project.owner_id, "held.jsonl", map(dump_line, held_examples(project) + chosen))
    if exam:
        project.waiting_groups += len(np.unique(groups))
        notes.append(f"{drawn.sum():,} new rows are held out, and wait for the exam to be refreshed.")
    exam = exam or versions.from_examples(project, chosen, "", request.scorer, request.judge)
    return ledger.hold(rows.where(drawn)), exam


def drawn_at_random(datasets: list[Dataset], rows: Rows) -> np.ndarray:
    if not any(dataset.requests_of_id for dataset in datasets):
        return np.ones(len(rows), bool)
    chosen_for_a_reason = np.fromiter(("unexamined" in row for row in examples(datasets)), bool)
    return ~np.isin(rows.group, rows.group[chosen_for_a_reason])


def give_back(round: Round) -> None:
    """For a round with no exam that ended before its first step. The rows that it alone put on the training
    side are free for an exam again, so if it is resumed, its data is split anew."""
    with exclusively(f"holdout:{round.project_id}"):
        round.refresh_from_db(fields=["trained"])
        if not round.trained:  # two runs of its search ended at once
            return
        project, unused = Project.objects.get(pk=round.project_id), ledgers.read(round.trained).first
        for other in project.rounds.exclude(pk=round.pk).exclude(trained=None):
            unused = np.setdiff1d(unused, ledgers.read(other.trained).trained)
        ledger = ledgers.read(project.ledger)
        after = ledgers.write(project.owner_id, replace(ledger, trained=np.setdiff1d(ledger.trained, unused)))
        with transaction.atomic():
            Project.objects.lock(project.pk)
            if transitions.withhold(round.job_id):
                for run in round.runs:
                    transitions.withhold(run.job.pk)
                Project.objects.filter(pk=project.pk).update(ledger=after)
                Round.objects.filter(pk=round.pk).update(trained=None, split=None)
            store.release([project.ledger, after, round.trained])


def size_to_draw(exam: Exam | None, unseen: Rows, request: ExamRequest, notes: list[str]) -> int:
    groups = len(np.unique(unseen.group))
    if exam:
        if request.groups not in (None, exam.group_count):
            notes.append(f"The project's exam stays at {exam.group_count:,} groups: it is drawn once.")
        return 0 if exam.source else splits.later_size(groups)
    if request.groups and request.groups > groups - request.trains:
        raise Refusal(f"An exam of {request.groups:,} rows cannot be drawn from {groups:,} untrained groups.")
    size = request.groups or splits.exam_size(groups)
    if not size:
        notes.append(
            f"{groups:,} untrained groups are too few for an exam, so this cannot be promoted on evidence. "
            "Bring more data, or an exam file."
        )
    return size


def from_file(
    project: Project, ledger: Ledger, source: Dataset, request: ExamRequest, notes: list[str]
) -> tuple[Ledger, Exam]:
    """The whole file is held out, also where only a part of it is sat."""
    rows = index_of([source])
    chosen = np.isin(rows.group, splits.draw(rows, request.groups or MOST_FILE_GROUPS))
    if not chosen.all():
        taken, groups = len(np.unique(rows.group[chosen])), len(np.unique(rows.group))
        notes.append(f"The exam takes {taken:,} of the {groups:,} groups in {source}.")
    if earlier := int(rows.where(chosen).touch(ledger.trained).sum()):
        notes.append(
            f"{earlier:,} of the exam's rows were on the training side until now. "
            "The gate leaves out those that an adapter trained on."
        )
    return ledger.hold(rows), versions.from_examples(
        project, list(compress(examples([source]), chosen)), source.name, request.scorer, request.judge
    )


def require_same_kind(exam: Exam, dataset: Dataset) -> None:
    if FIELD_OF_KIND[dataset.findings.kind] not in exam.rows[0]:
        raise Refusal(
            "This data and the project's exam are of different kinds (conversations, raw text or tokens). "
            "Use another project, an exam file, or no exam."
        )


def refresh(project: Project) -> Exam:
    """Draws the exam again, from all that has been held out. It keeps its scorer and judge."""
    with exclusively(f"holdout:{project.pk}"):
        project.refresh_from_db()
        if not project.waiting_groups:
            raise Refusal(
                "No new rows wait for the exam. They are held out when a round brings new data.", 409
            )
        held = held_examples(project)
        rows = index(held, "messages" in held[0] and scorers.are_classes(list(map(last_words, held))))
        chosen = list(compress(held, np.isin(rows.group, splits.draw(rows, splits.MOST_GROUPS))))
        scoring = (project.exam.scorer, project.exam.judge) if project.exam else ("", Brief())
        exam = versions.from_examples(project, chosen, "", *scoring)
        with transaction.atomic():
            Project.objects.filter(pk=project.pk).update(waiting_groups=0)
            return versions.adopt(project, exam)
