"""Which questions are answered together: those that begin alike, and among them those of like length."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from nodeagent.engine.exams.questions import Question
from nodeagent.engine.tokens.examples import common_length


@dataclass
class Prefix:
    ids: list[int]
    questions: list[Question]


def by_prefix(questions: list[Question], worth: int) -> list[Prefix]:
    """Sets apart the questions of each prefix that saves more than `worth` tokens, so that an exam may have
    several system prompts, and one odd row spoils nothing. The rest stay together."""
    ordered = sorted(questions, key=lambda question: question.prompt)
    common = [len(shared(list(pair))) for pair in pairwise(ordered)]
    parts, rest, spans = [], [], [(0, len(ordered))] if ordered else []
    while spans:
        start, end = spans.pop()
        saved, first, last = best_run(common[start : end - 1])
        if saved > worth:
            parts.append(ordered[start + first : start + last + 1])
            spans += [(a, b) for a, b in ((start, start + first), (start + last + 1, end)) if a < b]
        else:
            rest += ordered[start:end]
    rest.sort(key=lambda question: question.prompt)
    return [Prefix(shared(part), part) for part in (*parts, rest) if part]


def shared(ordered: list[Question]) -> list[int]:
    """A prompt's last token stays its own, since that one predicts the answer."""
    if len(ordered) < 2:
        return []
    # Sorted prompts share whatever the first and the last do, and a short one may lie between them.
    most = max(min(len(question.prompt) for question in ordered) - 1, 0)
    first, last = ordered[0].prompt[:most], ordered[-1].prompt[:most]
    return first[: common_length(np.array(first), np.array(last))]


def best_run(common: list[int]) -> tuple[int, int, int]:
    """`common[i]` is how much rows i and i + 1 share. Returns the most tokens that neighbours can save with
    one prefix, and the first and the last of those rows: the largest rectangle under a histogram."""
    best = (0, 0, 0)
    rising: list[tuple[int, int]] = []
    for row, length in enumerate([*common, 0]):
        first = row
        while rising and rising[-1][1] >= length:
            first, height = rising.pop()
            best = max(best, (height * (row - first), first, row))
        rising.append((first, length))
    return best
