"""Is a candidate better than what it must beat? Pure: paired marks in, a verdict with its checks out."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from pydantic import BaseModel, computed_field

from nodeagent.protocol import units
from training.scoring import statistics

Word = Literal["better", "worse", "cannot tell"]
GAIN = "A real gain"


@dataclass(frozen=True)
class Thresholds:
    min_groups: int = 30
    alpha: float = 0.05
    min_class_rows: int = 5


@dataclass(frozen=True)
class Pairs:
    """One element for each exam row that neither side trained on."""

    mine: np.ndarray
    theirs: np.ndarray
    groups: np.ndarray
    classes: np.ndarray | None = None
    unit: str = ""  # set where less is better
    top_share: float | None = None  # of the candidate's commonest answer
    top_answer: str = ""
    expected_top_share: float = 0  # of the commonest reference
    left_out: int = 0
    unmarked: int = 0  # rows that are not here because the candidate alone has no mark for them
    untraced: tuple[str, ...] = ()  # the sides that trained on rows which the hub does not know
    # Both sides' marks for each field of JSON answers, with NaN where there is no such field.
    fields: Mapping[str, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict)
    preferred: tuple[int, int, int] = (0, 0, 0)  # groups on which people chose it, its rival, and neither


class Check(BaseModel):
    name: str
    passed: bool
    sentence: str
    caution: bool = False  # it could not be made, or wants a look; neither stops a promotion


class Verdict(BaseModel):
    verdict: Word = "cannot tell"
    passed: bool = False
    checks: list[Check] = []
    rival: str = ""
    exam: int | None = None  # its version
    sitting: int | None = None
    rival_sitting: int | None = None
    pending: bool = False  # a sitting is under way
    score: float | None = None
    rival_score: float | None = None
    p: float | None = None
    groups: int = 0
    left_out: int = 0
    fixed: int = 0
    broken: int = 0
    smallest_gain: float | None = None
    smallest_gain_text: str = ""
    rounds_sat: int = 0
    caution: str = ""  # what those tries make of `p`
    sat_on: str = ""  # whose machines gave the evidence

    @computed_field  # type: ignore[prop-decorator]
    @property
    def fingerprint(self) -> str:
        """Changes with the evidence, and not with other rounds' tries."""
        evidence = self.model_dump_json(exclude={"rounds_sat", "caution", "sat_on", "fingerprint"})
        return hashlib.sha256(evidence.encode()).hexdigest()[:16]

    def add(self, check: Check, failing: Word = "cannot tell") -> None:
        self.checks.append(check)
        if not check.passed and self.verdict != "worse":
            self.verdict, self.passed = failing, False

    @property
    def objections(self) -> str:
        return " ".join(check.sentence for check in self.checks if not check.passed)


def amount(value: float, unit: str) -> str:
    return f"{value:.3f} {unit}" if unit else f"{100 * value:.1f} points"


def p_text(p: float) -> str:
    return "p < 0.001" if p < 0.001 else f"p = {p:.3f}"


def level_of_try(number: int, alpha: float) -> float:
    """For promotions that no person looks at. The levels of all tries, however many, add up to `alpha`."""
    return alpha / (number * (number + 1))


def caution(p: float | None, tries: int, alpha: float) -> str:
    """By Bonferroni's correction."""
    if p is None or tries < 2 or p > alpha:
        return ""
    corrected = min(1, p * tries)
    finding = "the gain still stands" if corrected <= alpha else "the gain may be chance after all"
    return f"Corrected for {tries:,} tries at this exam, {p_text(corrected)}: {finding}."


def judge(pairs: Pairs, thresholds: Thresholds) -> Verdict:
    groups = len(np.unique(pairs.groups))
    seen = units.many(pairs.left_out, "row")
    left_out = f", after leaving out {seen} that one side trained on" if pairs.left_out else ""
    sentence = (
        f"The exam has {units.many(groups, 'group')}{left_out}; it needs at least {thresholds.min_groups}."
    )
    size = Check(name="Enough evidence", passed=groups >= max(thresholds.min_groups, 1), sentence=sentence)
    if not groups:
        return Verdict(checks=[size], left_out=pairs.left_out)

    row_gains = (pairs.theirs - pairs.mine) if pairs.unit else (pairs.mine - pairs.theirs)
    gains = statistics.group_means(row_gains, pairs.groups)
    p, p_of_loss = statistics.p_of_gain(gains), statistics.p_of_gain(-gains)
    verdict = Verdict(
        score=statistics.group_means(pairs.mine, pairs.groups).mean(),
        rival_score=statistics.group_means(pairs.theirs, pairs.groups).mean(),
        p=p,
        groups=groups,
        left_out=pairs.left_out,
        fixed=np.count_nonzero(gains > 0),
        broken=np.count_nonzero(gains < 0),
        smallest_gain=(smallest := statistics.smallest_gain(gains, thresholds.alpha, not pairs.unit)),
        smallest_gain_text=amount(smallest, pairs.unit),
    )
    if p <= thresholds.alpha:
        finding = f"a gain of {amount(gains.mean(), pairs.unit)}, too large for chance ({p_text(p)})"
    elif p_of_loss <= thresholds.alpha:
        finding = f"a loss of {amount(-gains.mean(), pairs.unit)}, too large for chance ({p_text(p_of_loss)})"
        verdict.verdict = "worse"
    else:
        finding = (
            f"a difference that may be chance ({p_text(min(p, p_of_loss))})" if gains.sum() else "no gain"
        )
    mine, theirs = (units.score(score, pairs.unit) for score in (verdict.score, verdict.rival_score))
    sentence = (
        f"It scores {mine} against {theirs}, "
        f"better on {verdict.fixed:,} of {groups:,} groups and worse on {verdict.broken:,}: {finding}."
    )
    gain = Check(name=GAIN, passed=p <= thresholds.alpha, sentence=sentence)
    verdict.checks = [
        size,
        *provenance(pairs),
        *completeness(pairs),
        gain,
        *variety(pairs),
        *classes(pairs, thresholds),
        *fields(pairs, thresholds),
        *preference(pairs, thresholds),
    ]
    if all(check.passed for check in verdict.checks):
        verdict.verdict, verdict.passed = "better", True
    return verdict


def guard(name: str, found: Verdict) -> Check:
    """`found` compares the two on that exam. Nothing is shown by a guard whose rows were all trained on."""
    title = f"No worse on {name}"
    if not found.groups:
        return Check(name=title, passed=False, sentence="One side has trained on all of its rows.")
    gain = next(check for check in found.checks if check.name == GAIN)
    return Check(name=title, passed=found.verdict != "worse", sentence=gain.sentence)


def lengths(mine: float, theirs: float) -> Check:
    """A preference is often learned as a length."""
    change = (
        f"{abs(mine / theirs - 1):.0%} {'longer' if mine > theirs else 'shorter'}" if theirs else "longer"
    )
    sentence = f"Its answers have {mine:,.0f} bytes on average, against {theirs:,.0f}"
    sentence += f": {change}." if round(mine) != round(theirs) else "."
    return Check(
        name="Length", passed=True, caution=not theirs / 1.5 <= mine <= 1.5 * theirs, sentence=sentence
    )


def provenance(pairs: Pairs) -> list[Check]:
    sentence = (
        f"It is unknown whether {' or '.join(pairs.untraced)} trained on the exam's rows: a script trained "
        "it outside the hub, on rows that the hub cannot compare with them. If it did, its score is too high."
    )
    check = Check(name="Training rows unknown", passed=True, caution=True, sentence=sentence)
    return [check] if pairs.untraced else []


def completeness(pairs: Pairs) -> list[Check]:
    """Or a model would gain by failing on its hardest rows."""
    sentence = f"It has no mark for {units.many(pairs.unmarked, 'row')} that the other side has one for."
    return [Check(name="Every row marked", passed=False, sentence=sentence)] if pairs.unmarked else []


def variety(pairs: Pairs) -> list[Check]:
    """Collapsed is more than halfway from the exam's own share to all, so lopsided classes are no fault."""
    if pairs.top_share is None:
        return []
    collapsed = pairs.top_share > (1 + pairs.expected_top_share) / 2
    opening = "Its answers have collapsed: it gives" if collapsed else "At most, it gives"
    sentence = (
        f"{opening} “{pairs.top_answer[:60]}” to {pairs.top_share:.0%} of rows, where the "
        f"exam's commonest answer has {pairs.expected_top_share:.0%}."
    )
    return [Check(name="Varied answers", passed=not collapsed, sentence=sentence)]


def classes(pairs: Pairs, thresholds: Thresholds) -> list[Check]:
    if pairs.classes is None:
        return []
    parts = {name: (pairs.classes == name, pairs.mine, pairs.theirs) for name in np.unique(pairs.classes)}
    return [none_worse("class", "classes", parts, pairs, thresholds)]


def fields(pairs: Pairs, thresholds: Thresholds) -> list[Check]:
    """A side that rightly leaves out a field is right, on a row where the other has made it up."""
    parts = {
        name: (
            np.isfinite(mine) | np.isfinite(theirs),
            np.nan_to_num(mine, nan=1),
            np.nan_to_num(theirs, nan=1),
        )
        for name, (mine, theirs) in pairs.fields.items()
    }
    return [none_worse("field", "fields", parts, pairs, thresholds)] if parts else []


def none_worse(
    one: str, many: str, parts: Mapping[str, tuple[np.ndarray, ...]], pairs: Pairs, thresholds: Thresholds
) -> Check:
    """Each part has the rows that belong to it, and both sides' marks."""
    worse, few = [], 0
    for name, (own, mine, theirs) in parts.items():
        losses = (mine - theirs if pairs.unit else theirs - mine)[own]
        if own.sum() < max(thresholds.min_class_rows, 1):
            few += 1
        elif (
            p := statistics.p_of_gain(statistics.group_means(losses, pairs.groups[own]))
        ) <= thresholds.alpha:
            before, after = (units.score(marks[own].mean(), pairs.unit) for marks in (theirs, mine))
            worse.append(f"{name} from {before} to {after} ({p_text(p)})")
    sentence = f"None of the {len(parts) - few} {many} got significantly worse"
    if worse:
        sentence = f"{len(worse)} of {len(parts)} {many} got significantly worse: {', '.join(worse)}"
    sentence += f"; {few} with under {thresholds.min_class_rows} rows cannot be judged." if few else "."
    return Check(name=f"No {one} worse", passed=not worse, sentence=sentence)


def preference(pairs: Pairs, thresholds: Thresholds) -> list[Check]:
    mine, theirs, neither = pairs.preferred
    if not any(pairs.preferred):
        return []
    p = statistics.p_of_gain(np.repeat([1, -1], [max(mine, theirs), min(mine, theirs)]))
    chance = "too large for chance" if p <= thresholds.alpha else "that may be chance"
    sentence = (
        f"Choosing blind, people preferred its answer on {mine:,} groups, the other on {theirs:,} "
        f"and neither on {neither:,}" + (f": a lead {chance} ({p_text(p)})." if mine != theirs else ".")
    )
    return [Check(name="People's choices", passed=mine >= theirs or p > thresholds.alpha, sentence=sentence)]
