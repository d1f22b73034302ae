"""The chore that splits a round's data and hands its job to the queue. Exam rows never reach the job."""

import logging
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import compress, islice

import numpy as np
from django.db import transaction
from django.db.models import QuerySet
from django.utils import timezone

from machines.chores import chore
from machines.files import quota, store
from machines.jobs import events, transitions
from nodeagent.protocol import scorers
from nodeagent.protocol.errors import Refusal
from nodeagent.protocol.rows import content_of, dump_line
from nodeagent.protocol.specs import (
    ADAPTER,
    COMPARING,
    TRAIN_ROWS,
    VALIDATION_ROWS,
    Objective,
    Student,
    TrainSpec,
)
from nodeagent.protocol.units import many
from training import students
from training.datasets import conflicts, objectives
from training.exams import holdout, indexing, leaks, ledgers, shaping, versions
from training.models import Dataset, Round, Sides
from training.options import Options
from training.rounds import configs, halving, searching
from training.scoring import splits

SAMPLED_ROWS = 10_000
logger = logging.getLogger(__name__)


@dataclass
class Copier:
    datasets: list[Dataset]
    system: str
    objective: Objective
    longest: int = 0
    own_systems: int = 0  # rows whose own system prompt the round's replaces
    openings: "array[int]" = field(default_factory=lambda: array("Q"))

    def lines(self, chosen: np.ndarray) -> Iterator[bytes]:
        for row in compress(indexing.examples(self.datasets, self.objective), chosen) if chosen.any() else []:
            first = row.get("messages", [{"role": "user", "content": ""}])[0]
            self.own_systems += first["role"] == "system" and self.system not in ("", first["content"])
            self.openings.extend(leaks.openings(row))
            for each in objectives.for_engine(row, self.objective):
                line = dump_line(content_of(each))
                self.longest = max(self.longest, len(line))
                yield line


def rewarding(round: Round, datasets: list[Dataset]) -> tuple[str, int]:
    """The scorer, and the answer limit."""
    sample = versions.questions(list(islice(indexing.examples(datasets), SAMPLED_ROWS)))
    scorer = round.scorer or (round.exam.scorer if round.exam else scorers.pick(sample))
    objectives.require_reward(scorer)
    return scorer, scorers.answer_limit(sample, scorer)


def give_up(round: Round, reason: str) -> None:
    transitions.fail(round.job_id, f"The hub could not prepare the data. {reason}", timezone.now())


def waiting() -> QuerySet[Round]:
    return (
        Round.objects.unprepared()
        .filter(job__state="queued")
        .exclude(datasets__state=Dataset.State.LABELLING)
    )


@chore(waiting, owner="job__owner", give_up=give_up)
def prepare(round: Round) -> None:
    try:
        split_and_release(round, round.options)
    except Refusal as refusal:
        transitions.fail(round.job_id, str(refusal), timezone.now())
    except (OSError, ValueError):
        logger.exception("Preparing %s failed.", round)
        transitions.fail(
            round.job_id, "The hub's copy of the data cannot be read. Upload it again.", timezone.now()
        )


def split_and_release(round: Round, options: Options) -> None:
    given = Sides.objects.filter(round=round, given=True).first()
    datasets, owner = configs.datasets_of(round, given), round.project.owner_id
    size = sum(dataset.file.size for dataset in datasets if dataset.file)
    quota.require(owner, size)
    request = indexing.ExamRequest(
        datasets,
        round.exam_source,
        round.exam_rows,
        round.scorer,
        options.no_exam,
        judge=round.judge,
        objective=options.objective,
    )
    request.left_out = given.left_out if given else None
    settled = holdout.settle(round.project_id, request)
    shaping.grow(round.project, datasets)
    usable, first = settled.rows.where(settled.allowed), settled.first if options.no_exam else splits.none()
    if len(first):  # at once, so that it gives them back if it fails from here on
        round.trained = ledgers.write(owner, splits.Ledger(trained=usable.hashes(), first=first))
        round.save(update_fields=["trained"])
    wanted = splits.validation_size(usable) if options.validation_rows is None else options.validation_rows
    validation = settled.allowed & np.isin(settled.rows.group, splits.draw_validation(usable, wanted))
    if given:
        validation = settled.allowed & np.isin(np.arange(len(validation)), given.validation)
    train = settled.allowed & ~validation
    if not train.any():
        raise Refusal(f"{wanted:,} validation rows would leave none of the {len(usable):,} to train on.")
    if round.searching and not validation.any():
        raise Refusal(halving.NO_VALIDATION)

    copier = Copier(datasets, round.system, options.objective)
    inputs = {TRAIN_ROWS: store.save(owner, TRAIN_ROWS, copier.lines(train))}
    inputs[VALIDATION_ROWS] = store.save(owner, VALIDATION_ROWS, copier.lines(validation))
    hashes = np.union1d(usable.hashes(), np.array(copier.openings, np.uint64))
    if round.parent and round.parent.adapter:
        inputs[ADAPTER] = round.parent.adapter
        hashes = np.union1d(hashes, ledgers.read(round.parent.trained).trained)
    provisional, round.trained = (
        round.trained,
        ledgers.write(owner, splits.Ledger(trained=hashes, first=first)),
    )
    round.exam, round.replaces_exam = settled.exam, settled.replaced

    notes, overlap = settled.notes, int((~settled.allowed).sum()) - settled.newly_held
    if overlap:
        why = "the config says so" if given else "of an overlap with what is held out for the exam"
        notes.append(f"{many(overlap, 'row is', 'rows are')} left out, because {why}.")
    for dataset in (each for each in datasets if each.job_id):
        notes += [
            f"{many(bad.count, 'row')} got no label: {bad.reason}." for bad in dataset.findings.left_out
        ]
    if round.teacher and round.exam and round.exam.scoring.weigh:
        notes.append(f"The teacher does not sit this exam, since {round.exam.scorer} cannot score it.")
    if unused := sum(each.findings.kept - objectives.count(each, options.objective) for each in datasets):
        shape = objectives.NEEDS[options.objective]
        notes.append(f"{many(unused, 'row is', 'rows are')} left out: {options.objective} needs {shape}.")
    notes += conflicts.between(datasets) if options.objective not in COMPARING else []
    if round.no_gguf_reason:
        notes.append(round.no_gguf_reason)
    if copier.own_systems:
        notes.append(
            f"The round's system prompt replaces the row's own in {many(copier.own_systems, 'row')}."
        )
    counts = {
        "train": train.sum(),
        "validation": validation.sum(),
        "held_out": settled.newly_held,
        "overlap": overlap,
    }
    round.split = {name: int(count) for name, count in counts.items()} | {"notes": notes}

    spec = TrainSpec(
        student=Student(id=round.student, revision=round.revision),
        system=round.system,
        recipe=options.recipe,
        checkpoint_every=options.checkpoint_every,
        fit=options.fit,
        exam_rows=round.exam.row_count if round.exam else 0,
    )
    if options.objective == "reward":
        spec.scorer, spec.answer_limit = rewarding(round, datasets)
    tokens = min(options.max_length, (copier.longest + len(round.system)) // 3)
    student = students.Pinned(round.student, round.revision, round.parameters, round.family)
    needs = students.training_needs(student, tokens, options)
    needs.disk_mib += sum(file.size for file in inputs.values()) // 2**20
    with transaction.atomic():
        job = searching.hold(round).job
        round.save(update_fields=["trained", "exam", "replaces_exam", "split"])
        sides = {
            "left_out": np.flatnonzero(~settled.allowed).tolist(),
            "validation": np.flatnonzero(validation).tolist(),
        }
        Sides.objects.update_or_create(sides | {"datasets": [each.pk for each in datasets]}, round=round)
        store.release([provisional])
        exam = f", and {round.exam.row_count:,} in the exam" if round.exam else ""
        for text in (f"{train.sum():,} rows to train on, {validation.sum():,} for validation{exam}.", *notes):
            events.note(job, "log", text)
        if round.searching:
            searching.begin(round, spec, needs, inputs, int(train.sum()))
        else:
            transitions.release(job.pk, spec.model_dump(), needs, inputs)
