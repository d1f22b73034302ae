"""What a script says that it trained on, and what that means for the project's sides and exam."""

from array import array

import numpy as np
from django.db import transaction

from machines.files import store
from machines.jobs import events, transitions
from machines.models import Job
from nodeagent.protocol.errors import Refusal
from nodeagent.protocol.outside import Material
from nodeagent.protocol.units import many
from training.datasets import lifecycle
from training.exams import holdout, indexing, leaks, ledgers
from training.models import Dataset, Project, Round
from training.rounds.endings import training_ended
from training.scoring import splits
from webapp.accounts.models import User

NO_EXAM = (
    "The project has no exam, and none can be drawn from rows that were trained on. Give the callback "
    "exam=, or give the project an exam file with a trial."
)


def declare(user: User, round: Round, material: Material) -> None:
    """Datasets add up over a round's attempts, since each of them has shaped the adapter."""
    if not round.outside or round.job.state != Job.State.RUNNING:
        raise Refusal(f"No script is training {round}.", 409)
    datasets = [lifecycle.usable(user, [pk])[0] for pk in material.datasets]
    exam = lifecycle.usable(user, [material.exam]) if material.exam else []
    lifecycle.require_for(user, round.project, [*datasets, *exam])
    with transaction.atomic():
        round = Round.objects.locked(round)
        lifecycle.hold([*datasets, *exam])
        round.datasets.add(*datasets)
        round.project.data.add(*datasets, *exam)
        if exam:
            round.exam_source = exam[0]
            round.save(update_fields=["exam_source"])


def script_ended(job: Job) -> None:
    if job.state == Job.State.DONE and not job.round.trained:
        settle(job.round)
    training_ended(job)


def settle(round: Round) -> None:
    given = list(round.datasets.order_by("pk"))
    datasets = [dataset for dataset in given if dataset.file and store.is_whole(dataset.file)]
    hashes = np.union1d(hashes_of(datasets), doubts(round, datasets if datasets == given else []))
    notes = take_sides(round, datasets)
    round.exam = Project.objects.get(pk=round.project_id).exam
    round.trained = ledgers.write(round.project.owner_id, splits.Ledger(trained=hashes))
    if not round.exam:
        notes.append(NO_EXAM)
    elif leaks.is_unknown(hashes, round.exam):
        notes.append("The hub does not know all the rows that the script trained on.")
    round.split = {"train": sum(dataset.findings.kept for dataset in datasets) or None, "notes": notes}
    with transitions.locked(round.job_id) as job:
        round.save(update_fields=["trained", "exam", "split"])
        for text in notes:
            events.note(job, "log", text)


def hashes_of(datasets: list[Dataset]) -> np.ndarray:
    """Of every row: unlike a round of the hub's own, a script was not kept from those that are held out."""
    hashes = array("Q")
    for row in indexing.examples(datasets):
        hashes.extend((int(row["group"], 16), int(row["key"], 16), *leaks.openings(row)))
    return np.array(hashes, np.uint64)


def doubts(round: Round, datasets: list[Dataset]) -> np.ndarray:
    """Rows can only be recognised in an exam of their own kind, and only if the hub could read them."""
    kinds = {dataset.findings.kind for dataset in datasets}
    legible = len(kinds) == 1 and not any(dataset.findings.needs_confirmation for dataset in datasets)
    own = leaks.unknown(but=holdout.FIELD_OF_KIND[kinds.pop()] if legible else "")
    if round.parent and round.parent.trained:
        return np.union1d(own, ledgers.read(round.parent.trained).trained)
    return own


def take_sides(round: Round, datasets: list[Dataset]) -> list[str]:
    """Adopts its exam, and keeps its rows out of any that is drawn later. No refusal costs the adapter."""
    requests = (
        [indexing.ExamRequest([], round.exam_source, no_exam=True, trains=False)] if round.exam_source else []
    )
    requests += [indexing.ExamRequest(datasets, no_exam=True)] if datasets else []
    notes = []
    for request in requests:
        try:
            settled = holdout.settle(round.project_id, request)
        except Refusal as refusal:
            notes.append(str(refusal))
            continue
        notes += settled.notes
        if overlap := int((~settled.allowed).sum()):
            notes.append(f"The exam holds out {many(overlap, 'row')} that the script trained on.")
    return notes
