"""A guard is a further exam of a project, on which a round must not get significantly worse."""

from itertools import compress

import numpy as np
from django.http import Http404

from machines import wake
from machines.claims import exclusively
from machines.files import store
from nodeagent.protocol.errors import Refusal, at_field
from training import projects
from training.datasets import lifecycle
from training.exams import holdout, indexing, ledgers, versions
from training.models import Dataset, Exam, Project
from training.models.askings import Brief
from training.scoring import splits
from webapp.accounts.models import User

MOST = 10  # each is sat twice by each round


def find(project: Project, name: str) -> Exam:
    guards = list(project.guards.all()) if project.pk else []
    if guard := next((each for each in guards if each.guard == name), None):
        return guard
    known = ", ".join(each.guard for each in guards) or "none"
    raise Http404(f"{project.name} has no guard {name}. It has: {known}.")


def put(user: User, project: Project, name: str, dataset_id: int, scorer: str = "") -> Exam:
    """It replaces one of the same name. Its rows are never trained on again."""
    projects.require_name(name, "guard")
    with at_field("dataset"):
        (dataset,) = lifecycle.usable(user, [dataset_id])
        lifecycle.require_for(user, project, [dataset])
        exam, rows = of_dataset(project := projects.saved(project), dataset, scorer)
    with exclusively(f"holdout:{project.pk}"):
        project = Project.objects.get(pk=project.pk)
        if project.guards.exclude(guard=name).count() >= MOST:
            raise Refusal(f"A project has at most {MOST} guards.", 409)
        if 2 * (seen := rows.touch(ledgers.read(project.ledger).trained).sum()) > len(rows):
            store.release([exam.file, exam.origins])
            raise Refusal(
                f"The project trains on {seen:,} of these {len(rows):,} rows. A guard needs rows that no "
                "round has seen, and would keep them out of training for good.",
                409,
                "dataset",
            )
        exam.guard = name
        old, project.ledger = (
            project.ledger,
            ledgers.write(project.owner_id, ledgers.read(project.ledger).hold(rows)),
        )
        holdout.adopt(project, [exam], [old], [])
    project.data.add(dataset)
    return find(project, name)


def of_dataset(project: Project, dataset: Dataset, scorer: str = "") -> tuple[Exam, splits.Rows]:
    """Not saved."""
    lifecycle.require_rows(dataset)
    rows = indexing.index_of([dataset])
    chosen = np.isin(rows.group, splits.draw(rows, indexing.MOST_FILE_GROUPS))
    if not chosen.any():
        raise Refusal(f"{dataset} has no answer that is not rated as bad.")
    exam = versions.from_rows(
        project, versions.questions(list(compress(indexing.examples([dataset]), chosen))), str(dataset)[:255]
    )
    return versions.with_scorer(exam, scorer, Brief()) if scorer else exam, rows


def remove(project: Project, name: str) -> None:
    """It stays among the versions, and its rows stay out of training."""
    project.guards.remove(find(project, name))
    wake.owner(project.owner_id)
