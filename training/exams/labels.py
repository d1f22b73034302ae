"""Finds wrong labels, and carries their corrections from an exam's answer back to the dataset."""

import json
from copy import deepcopy

from django.db import transaction
from django.db.models import QuerySet

from machines.chores import chore
from machines.claims import exclusively
from machines.files import store
from nodeagent.protocol.errors import Refusal
from nodeagent.protocol.rows import Example, ExamRow, is_trained
from training.datasets import browsing, editing
from training.exams import corrections, guards, holdout, ledgers, sittings, versions
from training.models import Dataset, Project, Round, Sitting
from webapp.accounts.models import User


def check(dataset: Dataset, round: Round) -> Sitting:
    """Has the adapter answer the dataset's own rows. That is no evidence, and changes no exam."""
    if dataset.state != Dataset.State.READY or dataset.findings.kind != "chat":
        raise Refusal(f"{dataset} has no labels to check.", 409)
    if not (round.adapter and dataset.projects.filter(pk=round.project_id).exists()):
        raise Refusal(f"Round {round.pk} has no adapter, or its project does not use {dataset}.", 409)
    made = guards.of_dataset(round.project, dataset)[0]
    made.dataset, made.of_requests = dataset, bool(dataset.requests_of_id)
    with transaction.atomic():
        Round.objects.locked(round)
        if exam := dataset.checks.filter(project=round.project, file__sha256=made.file.sha256).first():
            store.release([made.file, made.origins])
        else:
            (exam := made).save()
        return sittings.request(exam, sittings.of_round(round))


def sources(user: User, sitting: Sitting) -> QuerySet[Dataset]:
    """The newest version of each of the project's datasets."""
    ready = sitting.exam.project.data.all().editable_by(user).filter(state=Dataset.State.READY)
    return ready.exclude(versions__in=ready).exclude(
        requests_of__isnull=False, pk__lt=newest_of_requests(sitting)
    )


def newest_of_requests(sitting: Sitting) -> int:
    newest = sitting.exam.project.datasets.filter(state=Dataset.State.READY).first()
    return newest.pk if newest else 0


def accept_answer(user: User, sitting: Sitting, number: int) -> None:
    """The label of this row is wrong, and the model's answer is right."""
    if not (sitting.figures and sitting.exam.scoring.compare and 0 <= number < sitting.exam.row_count):
        raise Refusal("That is no row whose label could be corrected.")
    row, text, found = sitting.exam.rows[number], sitting.answers[number].text, False
    for dataset in sources(user, sitting):
        alike = browsing.with_key(dataset, row["key"]) if dataset.file and dataset.file.is_there else ()
        for place, example in alike:
            if (at := turn_of(example, row)) is not None:
                earlier = dataset.edits.filter(by=user, row=place).exclude(after="").first()
                after = deepcopy(json.loads(earlier.after) if earlier else example)
                after["messages"][at] = editing.retyped(after["messages"][at], text.strip())
                editing.draft(user, dataset, place, lambda own, after=after: editing.corrected(own, after))  # type: ignore[misc]
                found = True
    if not found:
        raise Refusal("None of the project's datasets that you can edit has this row any longer.", 409)


def turn_of(example: Example, row: ExamRow) -> int | None:
    if "messages" not in example or "rejected" in example or not example.get("good", True):
        return None
    turns, at = example["messages"], len(row["messages"])
    same = versions.identity(turns[:at], example.get("tools")) == corrections.name_of(row)
    return at if same and at < len(turns) and is_trained(turns[at]) else None


def drafted(user: User, sitting: Sitting) -> dict[Dataset, list[Example]]:
    found: dict[Dataset, list[Example]] = {}
    for dataset in sources(user, sitting).filter(edits__by=user).distinct():
        found[dataset] = [json.loads(each.after or "{}") for each in dataset.edits.filter(by=user)]
    return found


def give_up(dataset: Dataset, reason: str) -> None:
    """The next round that trains on it corrects the exams in its turn."""
    Dataset.objects.filter(pk=dataset.pk).update(corrects=None)


@chore(lambda: Dataset.objects.filter(state=Dataset.State.READY).exclude(corrects=None), give_up=give_up)
def correct(dataset: Dataset) -> None:
    notes: list[str] = []
    with exclusively(f"holdout:{dataset.corrects_id}"):
        project = Project.objects.get(pk=dataset.corrects_id or 0)
        old_files = [project.ledger, project.held]
        ledger, exam, others = holdout.corrected(project, ledgers.read(project.ledger), [dataset], notes)
        project.ledger = ledgers.write(project.owner_id, ledger)
        holdout.adopt(project, [exam, *others], old_files, notes)
    dataset.findings.notes += notes
    Dataset.objects.filter(pk=dataset.pk).update(corrects=None, report=dataset.findings.model_dump())
