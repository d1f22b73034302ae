"""Carries corrected answers into a project's exams, which become new versions.

A dataset is heeded once, the first time that the project uses it, so old data never undoes a correction. A
teacher's answer or a preference corrects nothing. A row that was edited on the hub corrects any exam, and
only such a row changes an exam file, a guard or another edit.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from machines.files import store
from nodeagent.protocol.rows import Example, ExamRow, answer_text, dump_line, is_trained
from nodeagent.protocol.scorers import normalise
from training.datasets import objectives
from training.exams import versions
from training.models import Dataset, Exam, Project


def name_of(row: ExamRow) -> str:
    return versions.identity(row["messages"], row.get("tools")) if "messages" in row else row["key"]


def texts(row: ExamRow) -> set[str]:
    return {answer_text(each) for each in row.get("references", [])}


@dataclass
class Corrections:
    answers: dict[str, ExamRow] = field(default_factory=dict)  # by the prompt
    gone: set[str] = field(default_factory=set)  # the keys of rows that were deleted, or got another prompt

    def takes(self, row: ExamRow, from_file: bool) -> ExamRow | None:
        if not (fix := self.answers.get(name_of(row))):
            return None
        if "corrected" in fix:
            return fix if texts(fix) != texts(row) else None
        is_same = set(map(normalise, texts(fix))) <= set(map(normalise, texts(row)))
        return None if from_file or "corrected" in row or is_same else fix

    def of_exam(self, exam: Exam, notes: list[str]) -> Exam:
        """Not saved until it is adopted."""
        rows, changed = list[ExamRow](), 0
        for row in (each for each in exam.rows if each["key"] not in self.gone):
            if fix := self.takes(row, bool(exam.source)):
                row, changed = row | {"references": fix["references"]}, changed + 1
                row.pop("by", None)
                row |= {"corrected": True} if "corrected" in fix else {}
            rows.append(row)
        removed, known = len(exam.rows) - len(rows), set(map(name_of, rows))
        groups = {row["group"] for row in exam.rows if row["key"] in self.gone}
        added = [fix for name, fix in self.answers.items() if fix["group"] in groups and name not in known]
        if not ((changed or removed) and rows + added):
            return exam
        counts = {"relabelled": changed, "removed": removed, "added": len(added)}
        found = ", ".join(f"{count:,} {what}" for what, count in counts.items() if count)
        notes.append(
            f"The data corrects rows of {exam}: {found}. Scores on the two versions cannot be compared."
        )
        made = versions.from_rows(
            exam.project, sorted(rows + added, key=lambda row: row["group"]), exam.source
        )
        made.guard = exam.guard
        return versions.with_scorer(made, exam.scorer, exam.judge)

    def of_held(self, project: Project, held: list[Example]) -> None:
        """Or refreshing the exam would bring the old answers back. The caller saves the project."""
        rows = []
        for example in (each for each in held if each["key"] not in self.gone):
            turns = example.get("messages", [])
            for at in (n for n, turn in enumerate(turns) if n and is_trained(turn)):
                own = versions.questions([example | {"messages": turns[: at + 1]}])[-1]
                if fix := self.takes(own, from_file=False):
                    example = example | {
                        "messages": (turns := [*turns[:at], fix["references"][0], *turns[at + 1 :]])
                    }
                    example.pop("by", None)
                    example |= {"corrected": True} if "corrected" in fix else {}
            rows.append(example)
        if rows and rows != held:
            project.held = store.save(project.owner_id, "held.jsonl", map(dump_line, rows))


def is_label(row: Example) -> bool:
    """That one answer is better than another does not make it right, unless a person wrote it as that."""
    if "corrected" in row:
        return row.get("good", True)
    return "by" not in row and (
        row.get("good", True) if "request" in row else not row.keys() & {"rejected", "good"}
    )


def edited_keys(versions: Iterable[Dataset]) -> set[str]:
    return {
        each["before"]["key"] for version in versions for each in version.changed_rows() if each["before"]
    }


def heed(project: Project, datasets: list[Dataset], held: list[Example]) -> Corrections:
    """Those that are new to the project, a later outranking an earlier. The caller saves the project."""
    fresh, found = [each for each in datasets if each.pk not in project.heeded], Corrections()
    unheeded = {version for each in fresh for version in each.lineage() if version.pk not in project.heeded}
    project.heeded = sorted({*project.heeded, *(each.pk for each in unheeded)})
    known: list[Any] = [*held, *(row for exam in project.present_exams for row in exam.rows)] if fresh else []
    groups, keys = ({row[name] for row in known} for name in ("group", "key"))
    if not known:
        return found
    gone = found.gone = edited_keys(unheeded)
    for dataset in sorted(fresh, key=lambda each: each.pk):
        own = []
        for row in dataset.rows():
            gone.discard(row["key"])
            if (row["key"] in keys or row["group"] in groups) and is_label(row):
                own.append(objectives.plain(row))
        for edited in (False, True):
            rows = versions.questions([row for row in own if ("corrected" in row) == edited])
            found.answers |= {name_of(row): row for row in rows}
    return found
