"""All that a sitting shows, from the exam's rows and the answers. Pure."""

from collections import Counter
from collections.abc import Iterable

import numpy as np
from pydantic import BaseModel

from nodeagent.protocol import scorers
from nodeagent.protocol.rows import ExamRow
from nodeagent.protocol.specs import Answer
from training.scoring import records, statistics

OTHER = "(something else)"


class ClassScore(BaseModel):
    name: str
    rows: int
    score: float | None


class Confusion(BaseModel):
    expected: str
    given: str
    rows: int


class FieldScore(ClassScore):
    """Over the rows whose reference or answer has the field."""

    confusions: list[Confusion] = []  # where its values are classes


class Figures(BaseModel):
    score: float | None
    low: float | None = None
    high: float | None = None
    rows: int
    groups: int
    trained_on: int = 0  # rows that the adapter has seen, which flatter the score
    bits_per_byte: float | None = None
    commonest_score: float | None = None  # of always giving the exam's commonest answer
    commonest_answer: str = ""
    top_answer: str = ""  # the model's own commonest, and its share
    top_share: float | None = None
    cut_off: float | None = None
    answer_bytes: float | None = None  # their mean length
    unparseable: float | None = None
    right_tool: float | None = None  # among the turns that want a call, whatever the arguments
    classes: list[ClassScore] = []
    confusions: list[Confusion] = []
    whole_records: float | None = None  # the share of JSON answers with every field right
    fields: list[FieldScore] = []  # the worst first
    unmarked: int = 0  # rows
    cost_per_thousand: float | None = None  # of answers like these


def marks(rows: list[ExamRow], answers: list[Answer], scorer: str) -> np.ndarray:
    """NaN where a row has no mark."""
    mark = scorers.SCORERS[scorer].mark
    return np.array([mark(row, answer) for row, answer in zip(rows, answers, strict=True)], float)


def mean_by_group(values: np.ndarray, groups: np.ndarray) -> float | None:
    known = np.isfinite(values)
    return float(statistics.group_means(values[known], groups[known]).mean()) if known.any() else None


def commonest(texts: list[str]) -> tuple[str, float]:
    keys = [scorers.normalise(text) for text in texts]
    key, count = Counter(keys).most_common(1)[0]
    return texts[keys.index(key)], count / len(texts)


def figures(rows: list[ExamRow], answers: list[Answer], scorer: str, own: np.ndarray) -> Figures:
    """`own` has the answers' marks."""
    scoring = scorers.SCORERS[scorer]
    groups, known = np.array([row["group"] for row in rows]), np.isfinite(own)
    found = Figures(score=mean_by_group(own, groups), rows=len(rows), groups=len(set(groups)))
    found.unmarked = int((~known).sum())
    if known.any():
        found.low, found.high = statistics.interval(statistics.group_means(own[known], groups[known]))
    if "input_ids" not in rows[0]:
        found.bits_per_byte = mean_by_group(marks(rows, answers, "bits"), groups)
    if "messages" not in rows[0]:
        return found

    said = list(map(scorers.Said.of, answers))
    found.cut_off = sum(not answer.stopped for answer in answers) / len(rows)
    found.answer_bytes = sum(len(each.text.encode()) for each in said) / len(rows)
    top_answer, found.top_share = commonest([each.text for each in said])
    found.top_answer = top_answer[:200]
    if scorer in ("json", "tool_call"):
        found.unparseable = sum(not scoring.parses(each) for each in said) / len(rows)
    if scorer == "json":
        found.whole_records = mean_by_group(np.where(known, own == 1, np.nan), groups)
        scores = (field_score(*each, groups) for each in records.fields(rows, answers).items())
        found.fields = sorted(scores, key=lambda each: each.score or 0)
    if scoring.compare:
        found.commonest_score, found.commonest_answer = constant_answer(rows, scorer, groups)
    if classes := scorers.classes(rows, scorer):
        add_classes(found, classes, said, own, groups, scorer)
    return found


def field_score(name: str, field: records.Field, groups: np.ndarray) -> FieldScore:
    found = FieldScore(
        name=name, rows=np.isfinite(field.marks).sum(), score=mean_by_group(field.marks, groups)
    )
    if (values := [each for each in field.wanted if each != records.ABSENT]) and scorers.are_classes(values):
        pairs = zip(field.wanted, field.given, field.marks, strict=True)
        found.confusions = confusions(((want, got) for want, got, mark in pairs if mark == 0), 5)
    return found


def confusions(wrong: Iterable[tuple[str, str]], most: int) -> list[Confusion]:
    return [
        Confusion(expected=want, given=got, rows=n) for (want, got), n in Counter(wrong).most_common(most)
    ]


def constant_answer(rows: list[ExamRow], scorer: str, groups: np.ndarray) -> tuple[float, str]:
    """The score of always giving the commonest answer, and that answer."""
    texts = [scorers.references(row)[0] for row in rows]
    usual = [commonest(texts)[0]]
    if scorer == "tool_call":  # any words are right wherever no call is wanted, so they count as one answer
        usual += [text for text in texts if not scorers.Said(text).calls][:1]
    return max(
        (mean_by_group(marks(rows, [Answer(row=0, text=text)] * len(rows), scorer), groups) or 0, text[:200])
        for text in usual
    )


def add_classes(
    found: Figures,
    classes: list[str],
    said: list[scorers.Said],
    own: np.ndarray,
    groups: np.ndarray,
    scorer: str,
) -> None:
    names = {scorers.normalise(name): name for name in classes}
    if scorer == "tool_call":
        given = [scorers.tool_names(each)[:100] for each in said]
        called = [want == got for want, got in zip(classes, given, strict=True) if want != scorers.NO_CALL]
        found.right_tool = sum(called) / len(called) if called else None
    else:
        given = [names.get(scorers.normalise(each.text), OTHER) for each in said]
    for name in sorted(set(classes)):
        members = np.array(classes) == name
        score = mean_by_group(own[members], groups[members])
        found.classes.append(ClassScore(name=name, rows=members.sum(), score=score))
    pairs = zip(classes, given, own, strict=True)
    found.confusions = confusions(((want, got) for want, got, mark in pairs if want != got and mark < 1), 30)
