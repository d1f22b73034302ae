"""Makes exams from held-out examples, and makes one of them a project's own."""

import json
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain
from operator import itemgetter
from typing import Any

from django.db import transaction
from django.db.models import QuerySet
from django.http import Http404

from machines import wake
from machines.claims import exclusively
from machines.files import store
from nodeagent.protocol import scorers
from nodeagent.protocol.errors import Refusal
from nodeagent.protocol.rows import Example, ExamRow, Message, answer_text, as_context, dump_line, is_trained
from training.exams import judging, sittings
from training.models import Exam, Project
from training.models.askings import Brief
from webapp.accounts.models import User

ORIGIN = ("id", "line", "corrected")


def identity(prompt: list[Message], tools: object) -> str:
    return json.dumps([[" ".join(answer_text(m).casefold().split()) for m in prompt], tools])


def questions(examples: list[Example]) -> list[ExamRow]:
    """Each trained turn is a row. Several answers to one prompt are one row with several references."""
    rows: dict[str, ExamRow] = {}
    for example in examples:
        row: ExamRow = {"key": example["key"], "group": example["group"]}
        row.update({name: value for name, value in example.items() if name in ORIGIN})  # type: ignore[typeddict-item]
        if "messages" not in example:
            raw: ExamRow = (
                {"text": example["text"]} if "text" in example else {"input_ids": example["input_ids"]}
            )
            rows.setdefault(example["key"], row | raw)
            continue
        if "by" in example:
            row["by"] = example["by"]
        if "tools" in example:
            row["tools"] = example["tools"]
        for position, answer in enumerate(example["messages"]):
            if position and is_trained(answer):
                prompt = example["messages"][:position]
                same = identity(prompt, row.get("tools"))
                references = rows.setdefault(same, row | {"messages": prompt, "references": []})["references"]
                if answer not in references:
                    references.append(answer)
    return sorted(rows.values(), key=lambda row: row["group"])


def comparisons(examples: list[Example]) -> list[ExamRow]:
    """Each pair is a row. A good answer is set against a bad one to the same prompt, or else to another, and
    none is used twice, so that the rows say nothing of each other."""

    def row(better: Example, worse: Message) -> ExamRow:
        return questions([better])[-1] | {"rejected": worse}

    rows = [row(each, each["rejected"]) for each in examples if "rejected" in each]
    rated = sorted((each for each in examples if "rejected" not in each), key=itemgetter("group"))
    unmatched: dict[str, list[Example]] = defaultdict(list)
    for each in rated:
        waiting = unmatched[json.dumps([each["messages"][:-1], each.get("tools")])]
        if waiting and waiting[-1]["good"] != each["good"]:
            bad, good = sorted([each, waiting.pop()], key=itemgetter("good"))
            rows.append(row(good, bad["messages"][-1]))
        else:
            waiting.append(each)
    left = list(chain(*unmatched.values()))
    for good, bad in zip(
        *([each for each in left if each["good"] == side] for side in (True, False)), strict=False
    ):
        prompt: Example = {"messages": bad["messages"][:-1], "key": bad["key"]}
        prompt |= {"tools": bad["tools"]} if "tools" in bad else {}
        rows.append(row(good, bad["messages"][-1]) | {"rejected_after": prompt})
    return sorted(rows, key=itemgetter("group"))


def from_examples(project: Project, examples: list[Example], source: str, scorer: str, judge: Brief) -> Exam:
    """Not saved until it is adopted. With the rows of the present exam, it keeps that one's scorer."""
    exam = from_rows(project, questions(examples), source)
    if project.exam and project.exam.file.sha256 == exam.file.sha256:
        store.release([exam.file, exam.origins])
        return project.exam
    return with_scorer(exam, scorer, judge) if scorer else exam


def from_rows(project: Project, rows: list[ExamRow], source: str) -> Exam:
    lines = [dump_line({name: value for name, value in row.items() if name not in ORIGIN}) for row in rows]
    origins = (dump_line({name: value for name, value in row.items() if name in ORIGIN}) for row in rows)
    scorer = scorers.pick(rows)
    return Exam(
        project=project,
        file=store.save(project.owner_id, "exam.jsonl", lines),
        origins=store.save(project.owner_id, "origins.jsonl", origins),
        scorer=scorer,
        answer_limit=scorers.answer_limit(rows, scorer),
        source=source,
        row_count=len(rows),
        group_count=len({row["group"] for row in rows}),
        longest_row=max(map(len, lines)),
        labelled_by=" and ".join(sorted({row["by"] for row in rows if "by" in row}))[:1000],
    )


def is_scored_otherwise(exam: Exam, scorer: str, judge: Brief) -> bool:
    return bool(scorer) and (scorer, judge.identity) != (exam.scorer, exam.judge.identity)


def with_scorer(exam: Exam, scorer: str, judge: Brief) -> Exam:
    if scorer not in (fitting := scorers.fitting(exam.rows)):
        raise Refusal(f"This exam cannot be scored by {scorer}. Choose one of: {', '.join(fitting)}.")
    same = ("project", "guard", "file", "origins", "source", "row_count", "group_count", "longest_row")
    return Exam(
        scorer=scorer,
        judge=judge,
        answer_limit=scorers.answer_limit(exam.rows, scorer),
        labelled_by=exam.labelled_by,
        **{name: getattr(exam, name) for name in same},
    )


def versions_of(project: Project) -> QuerySet[Exam]:
    return project.exams.exclude(version=None)


def find(project: Project, version: int) -> Exam:
    if exam := project.exams.filter(version=version).first():
        return exam
    raise Http404(f"{project.name} has no exam of version {version}.")


def as_examples(exam: Exam) -> Iterator[Example]:
    """Rows that make the same exam when they are uploaded."""
    for row in exam.rows:
        own: Any = {
            name: value for name, value in row.items() if name not in ("references", "rejected_after")
        }
        if "messages" not in row:
            yield own
        elif other := row.get("rejected_after"):
            worse = own.pop("rejected")
            yield own | {"messages": [*as_context(row["messages"]), *row["references"]], "good": True}
            yield other | {"messages": [*as_context(other["messages"]), worse], "good": False}
        else:
            yield from (
                own | {"messages": [*as_context(row["messages"]), each]} for each in row["references"]
            )


@transaction.atomic
def adopt(project: Project, exam: Exam, live_sits: bool = True) -> Exam:
    """An exam that the project has had before is the same version again, with its sittings."""
    locked = Project.objects.select_for_update(no_key=True).get(pk=project.pk)
    same = {"file__sha256": exam.file.sha256, "scorer": exam.scorer, "answer_limit": exam.answer_limit}
    alike = versions_of(project).filter(guard=exam.guard, **same)
    if known := next((each for each in alike if each.judge.identity == exam.judge.identity), None):
        store.release([exam.file, exam.origins])
        exam = known
    else:
        exam.version = versions_of(project).count() + 1
        exam.save()
    if exam.guard:
        project.guards.set([*project.guards.exclude(guard=exam.guard), exam])
    else:
        setattr(project, which := "preference_exam" if exam.compares else "exam", exam)
        project.save(update_fields=[which])
    if live_sits and exam == project.exam and locked.live and locked.live.round:
        sittings.request(exam, sittings.of_round(locked.live.round))
    wake.owner(project.owner_id)
    return exam


def use(project: Project, version: int) -> Exam:
    """Goes back to a version, with the sittings that it had."""
    with exclusively(f"holdout:{project.pk}"):
        exam = find(project, version)
        if exam.source and exam.kind == "main":  # or a refresh would put drawn rows in the file's place
            Project.objects.filter(pk=project.pk).update(waiting_groups=0)
        return adopt(project, exam)


def change_scorer(user: User, project: Project, scorer: str, judge: str = "", rubric: str = "") -> Exam:
    if not project.exam:
        raise Refusal(f"{project.name} has no exam yet.", 409)
    return adopt(project, with_scorer(project.exam, *judging.chosen(user, project, scorer, judge, rubric)))
