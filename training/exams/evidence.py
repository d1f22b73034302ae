"""Gathers what the gate needs about a round, and lays two sittings side by side."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from machines.models import Job
from nodeagent.protocol import scorers
from nodeagent.protocol.errors import Refusal
from nodeagent.protocol.rows import ExamRow, answer_text
from nodeagent.protocol.specs import Answer
from training.exams import choices, leaks, marks, sittings
from training.models import Exam, Round, Sitting
from training.scoring import figures, gate, margin, records
from training.scoring.gate import Check, Verdict


def verdict_now(round: Round, queue: bool = False) -> Verdict:
    """Against what is live now, on the project's present exam. Whatever is missing fails."""
    exam, rival = round.present_exam, sittings.rival(round)
    finished = bool(round.has_finished_adapter and round.adapter and round.adapter.is_there)
    sentence = (
        "The round is done, and its adapter is stored." if finished else "The round has no finished adapter."
    )
    first = Check(name="Finished", passed=finished, sentence=sentence)
    if not exam or not round.adapter:
        lacking = Check(
            name="Examined", passed=False, sentence="The project has no exam, so there is no evidence."
        )
        return Verdict(checks=[first] if exam else [first, lacking], rival=rival.label)

    find = partial(sittings.request, by=round) if queue else sittings.existing
    models, exams = (sittings.of_round(round), rival), [exam, *round.present_guards]
    found = [[find(each, model) for model in models] for each in exams]
    lacks = [
        (f"{model.label.capitalize()} {progress_of(sitting)} {each}.", sitting)
        for each, both in zip(exams, found, strict=True)
        for model, sitting in zip(models, both, strict=True)
        if not (sitting and sitting.figures)
    ]
    if lacks:
        verdict = Verdict(checks=[Check(name="Examined", passed=False, sentence=" ".join(dict(lacks)))])
        verdict.pending = all(is_under_way(sitting) for _, sitting in lacks)
    else:
        verdict = guarded(*found)  # type: ignore[arg-type]
    verdict.checks.insert(0, first)
    if verdict.passed and not finished:
        verdict.verdict, verdict.passed = "cannot tell", False
    verdict.rival, verdict.exam = rival.label, exam.version
    verdict.rounds_sat = rounds_sat(exam)
    verdict.caution = gate.caution(verdict.p, verdict.rounds_sat, round.project.alpha)
    verdict.sat_on = " ".join(sat_on(each) for each in found[0] if each and each.figures)
    return verdict


def verdict_then(round: Round) -> Verdict | None:
    """From the round's own sittings, once all have ended."""
    guardings = round.guardings.select_related("sitting__exam", "baseline")
    sat: list[list[Any]] = [
        [round.sitting, round.baseline],
        *([each.sitting, each.baseline] for each in guardings),
    ]
    return guarded(*sat) if all(each and each.figures for both in sat for each in both) else None


def guarded(main: list[Sitting], *guards: list[Sitting]) -> Verdict:
    """Each has the candidate's sitting and its rival's."""
    verdict = compare(*main)
    for mine, theirs in guards:
        found = compare(mine, theirs)
        verdict.add(gate.guard(str(mine.exam), found), "worse" if found.groups else "cannot tell")
    return verdict


def sat_on(sitting: Sitting) -> str:
    machines = {each.machine: each.trusted for each in sitting.job.attempts.select_related("machine__owner")}
    named = (
        f"{each.owner}/{each.name} ({'not ' * (not trusted)}trusted)" for each, trusted in machines.items()
    )
    return f"{sitting.label.capitalize()} sat on {' and '.join(named)}." if machines else ""


def queue_missing(round: Round) -> None:
    verdict = verdict_now(round, queue=True)
    if not (verdict.pending or verdict.sitting) and round.status.cause == "cost":
        raise Refusal(f"Round {round.pk} has reached its cost cap. Resume it with a higher one.", 409)


def rounds_sat(exam: Exam) -> int:
    """Under any scorer, since tries on the same rows add up."""
    same_rows = Exam.objects.filter(project=exam.project_id, file__sha256=exam.file.sha256, dataset=None)
    scored = Sitting.objects.filter(exam__in=same_rows, adapter__isnull=False, figures__isnull=False)
    return scored.values("adapter__sha256").distinct().count() + sum(each.removed_tries for each in same_rows)


def is_under_way(sitting: Sitting | None) -> bool:
    return bool(sitting and sitting.last_job.settled_state in (*Job.UNFINISHED, Job.State.DONE))


def progress_of(sitting: Sitting | None) -> str:
    return "is sitting" if is_under_way(sitting) else "did not finish" if sitting else "has not sat"


def compare(mine: Sitting, theirs: Sitting) -> Verdict:
    exam = require_same_exam(mine, theirs)
    own, other = marks.of(mine), marks.of(theirs)
    seen = leaks.trained_on(mine) | leaks.trained_on(theirs)
    fair = ~seen & np.isfinite(own) & np.isfinite(other)
    classes = scorers.classes(exam.rows, exam.scorer)
    top_answer, top_share, expected = "", None, 0.0
    if exam.scoring.compare and fair.any():
        rows = np.flatnonzero(fair)
        top_answer, top_share = figures.commonest([mine.answers[row].text for row in rows])
        expected = figures.commonest([scorers.references(exam.rows[row])[0] for row in rows])[1]
    pairs = gate.Pairs(
        mine=own[fair],
        theirs=other[fair],
        groups=np.array([row["group"] for row in exam.rows])[fair],
        classes=np.array(classes)[fair] if classes else None,
        unit=exam.scoring.unit,
        top_share=top_share,
        top_answer=top_answer,
        expected_top_share=expected,
        left_out=int(seen.sum()),
        unmarked=int((~seen & ~np.isfinite(own) & np.isfinite(other)).sum()),
        untraced=tuple(sitting.label for sitting in (mine, theirs) if leaks.cannot_be_known(sitting)),
        fields=field_marks(mine, theirs, fair) if exam.scorer == "json" else {},
        preferred=choices.preferred(mine, theirs, ~seen),
    )
    verdict = gate.judge(pairs, exam.project.thresholds)
    if judge := choices.agreement(exam):
        verdict.checks.append(
            Check(name="The judge", passed=True, caution=not judge.choices, sentence=judge.sentence)
        )
    if exam.compares:
        verdict.add(gate.lengths(*((each.figures or {})["answer_bytes"] for each in (mine, theirs))))
    verdict.sitting, verdict.rival_sitting = mine.pk, theirs.pk
    return verdict


def field_marks(mine: Sitting, theirs: Sitting, fair: np.ndarray) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    own, other = (records.fields(mine.exam.rows, sitting.answers) for sitting in (mine, theirs))
    return {name: (own[name].marks[fair], other[name].marks[fair]) for name in own}


def beside_teacher(round: Round) -> margin.Standing:
    mine, theirs = round.sitting, round.teacher_sitting
    assert mine and theirs
    exam, unseen = require_same_exam(mine, theirs), ~leaks.trained_on(mine)
    groups = np.array([row["group"] for row in exam.rows])
    found = margin.compare(
        marks.of(mine)[unseen], marks.of(theirs)[unseen], groups[unseen], round.standing.margin
    )
    found.agreement = any(row.get("by") == round.teacher.model.title for row in exam.rows)
    found.cost, found.teacher_cost = (
        (each.figures or {}).get("cost_per_thousand") for each in (mine, theirs)
    )
    found.seconds, found.teacher_seconds = mine.seconds_per_thousand, theirs.seconds_per_thousand
    return found


def require_same_exam(mine: Sitting, theirs: Sitting) -> Exam:
    if mine.exam_id != theirs.exam_id:
        raise Refusal("These sittings are of different exams, so they cannot be compared.", 409)
    if not (mine.figures and theirs.figures):
        raise Refusal("Both sittings must have ended before they can be compared.", 409)
    return mine.exam


@dataclass(frozen=True)
class Line:
    number: int
    row: ExamRow
    references: list[str]
    answers: list[tuple[str, Answer, float | None]]  # for each sitting: its label, its answer and the mark
    change: str
    reasons: list[str]  # a judge's, for each sitting

    @property
    def cells(self) -> list[tuple[str, Answer, float | None, str]]:
        return [(*each, reason) for each, reason in zip(self.answers, self.reasons, strict=True)]

    @property
    def is_wrong(self) -> bool:
        """The last sitting's answer is, and could be the label."""
        _, answer, mark = self.answers[-1]
        return mark is not None and mark < 1 and answer.stopped and bool(answer.text.strip())

    @property
    def doubt(self) -> float:
        """How sure the last sitting is of a wrong answer, if that is likelier than all others together."""
        confidence = self.answers[-1][1].confidence or 0
        return confidence if self.is_wrong and confidence > 0.5 else 0

    @property
    def rejected(self) -> str:
        return answer_text(self.row["rejected"]) if "rejected" in self.row else ""

    @property
    def prompt(self) -> str:
        if "messages" in self.row:
            return answer_text(self.row["messages"][-1])
        return self.row["text"] if "text" in self.row else str(self.row["input_ids"])


def lines(mine: Sitting, *others: Sitting | None) -> list[Line]:
    """The others' answers come first. A change is from the first of them to mine."""
    shown = [*filter(None, others), mine]
    exam = [require_same_exam(mine, each) for each in shown][-1]
    marked = [marks.of(sitting) for sitting in shown]
    gains = (marked[0] - marked[-1]) if exam.scoring.unit else (marked[-1] - marked[0])
    reasons, found = list(map(marks.reasons_of, shown)), []
    for number, (row, gain) in enumerate(zip(exam.rows, gains, strict=True)):
        wrong = not exam.scoring.unit and marked[-1][number] < 1
        change = "fixed" if gain > 0 else "broken" if gain < 0 else "both-wrong" if wrong else ""
        answers = [
            (sitting.label, sitting.answers[number], float(own[number]) if np.isfinite(own[number]) else None)
            for sitting, own in zip(shown, marked, strict=True)
        ]
        why = [each.get(number, "") for each in reasons]
        found.append(Line(number + 1, row, scorers.references(row), answers, change, why))
    return found


def doubtful(every: list[Line]) -> list[Line]:
    """Where a label is most likely to be the mistake."""
    return sorted((line for line in every if line.doubt), key=lambda line: -line.doubt)
