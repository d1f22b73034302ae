"""Holds out pairs and ratings, and makes the exam of preferences of them."""

from itertools import compress

import numpy as np

from nodeagent.protocol.errors import Refusal
from nodeagent.protocol.rows import ExamRow
from training.exams import corrections, versions
from training.exams.indexing import MOST_FILE_GROUPS, ExamRequest, examples, index_of
from training.models import Dataset, Exam, Project
from training.scoring import splits
from training.scoring.splits import Ledger, Rows


def drawn(exam: Exam | None, ledger: Ledger, rows: Rows, wanted: np.ndarray, request: ExamRequest) -> Rows:
    if request.left_out is not None:
        return ledger.unseen(rows.where(~wanted))
    held, unseen = len(np.unique(rows.group[rows.touch(ledger.held)])), ledger.unseen(rows)
    free = len(np.unique(unseen.group))
    size = splits.later_size(free) if exam else splits.exam_size(free + held)
    if not any(each.findings.pairs for each in request.datasets):  # a row of the exam takes two ratings
        size = min(2 * size, (free + held) // 3)
    if not exam:
        size = min(request.groups or size, free + held - 1) - held
    elif exam.source or exam.group_count >= splits.MOST_GROUPS:
        size = 0
    return rows.where(np.isin(rows.group, splits.draw(unseen, max(size, 0))))


def examined(
    project: Project,
    ledger: Ledger,
    rows: Rows,
    source: Dataset | None,
    request: ExamRequest,
    notes: list[str],
) -> tuple[Ledger, Exam | None]:
    """The exam of preferences has those whose prompts are held out, for whichever exam that was. It grows
    with later rounds' data, up to the usual size, and takes rows that were edited anew."""
    exam, datasets, objective = project.preference_exam, request.datasets, request.objective
    before = exam.rows if exam and not source else []
    edited = corrections.edited_keys(version for each in datasets for version in each.lineage())
    known = [row for row in before if edited.isdisjoint(keys_of(row))]
    if source:
        rows = index_of(datasets := [source], objective := "kto")
        ledger, most = ledger.hold(rows), request.groups or MOST_FILE_GROUPS
    elif exam and exam.source:
        return ledger, exam
    else:
        most = max(request.groups or 0, splits.MOST_GROUPS) - len({row["group"] for row in known})
    used = np.array([int(key, 16) for row in known for key in keys_of(row)], np.uint64)
    fresh = rows.touch(ledger.held) & ~np.isin(rows.key, used)
    fresh &= np.isin(rows.group, splits.draw(rows.where(fresh), max(most, 0)))
    new = versions.comparisons(list(compress(examples(datasets, objective), fresh)))
    if not (new or known):
        if source:
            raise Refusal(f"{source} needs both good and bad answers to be an exam.")
        notes += ["Too few preferences are held out for an exam, so this cannot be promoted on evidence."] * (
            not exam
        )
        return ledger, exam
    # Scores on two versions cannot be compared, so a few more rows are not worth another.
    if known == before and len(new) < (len(known) / 10 if len(known) >= project.min_groups else 1):
        return ledger, exam
    return ledger, versions.from_rows(project, known + new, source.name if source else "")


def keys_of(row: ExamRow) -> list[str]:
    return [row["key"], *([row["rejected_after"]["key"]] if "rejected_after" in row else [])]
