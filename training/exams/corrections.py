"""Carries corrected answers into a project's exams, which become new versions.

A dataset is heeded once, the first time that the project uses it, so old data never undoes a correction. A
teacher's answer corrects nothing. A row that was edited on the hub corrects any exam, and only such a row
changes an exam file, a guard or another edit.
"""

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
    edited: set[str] = field(default_factory=set)  # the keys of rows before they were changed or deleted
    gone: set[str] = field(default_factory=set)  # those of them that no row has any longer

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
        counts = {"have other references": changed, "are gone": removed, "are new": len(added)}
        found = ", ".join(f"{count:,} rows {what}" for what, count in counts.items() if count)
        notes.append(f"The data corrects {exam}: {found}. Scores on the two versions cannot be compared.")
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


def heed(project: Project, datasets: list[Dataset], held: list[Example]) -> Corrections:
    """Those that are new to the project, a later outranking an earlier. The caller saves the project."""
    fresh, found = [each for each in datasets if each.pk not in project.heeded], Corrections()
    unheeded = {version for each in fresh for version in each.lineage() if version.pk not in project.heeded}
    project.heeded = sorted({*project.heeded, *(each.pk for each in unheeded)})
    known: list[Any] = [*held, *(row for exam in project.present_exams for row in exam.rows)] if fresh else []
    groups, keys = ({row[name] for row in known} for name in ("group", "key"))
    if not known:
        return found
    found.edited = {each["before"]["key"] for v in unheeded for each in v.changed_rows() if each["before"]}
    found.gone = set(found.edited)
    for dataset in sorted(fresh, key=lambda each: each.pk):
        own = []
        for row in objectives.taken(dataset.rows(), "sft"):
            found.gone.discard(row["key"])
            if (row["key"] in keys or row["group"] in groups) and ("by" not in row or "corrected" in row):
                own.append(row)
        for edited in (False, True):
            rows = versions.questions([row for row in own if ("corrected" in row) == edited])
            found.answers |= {name_of(row): row for row in rows}
    return found
