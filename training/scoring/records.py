"""JSON answers, as whole records and field by field. Pure."""

import json
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from nodeagent.protocol import scorers
from nodeagent.protocol.rows import ExamRow
from nodeagent.protocol.specs import Answer

MOST_FIELDS = 100
ABSENT, UNPARSEABLE = "(left out)", "(not JSON)"
Leaves = dict[tuple[str, ...], Any]


@dataclass(frozen=True)
class Field:
    """Each has one element for each row of the exam."""

    wanted: list[str]
    given: list[str]
    marks: np.ndarray  # NaN where neither the reference nor the answer has the field


def fields(rows: list[ExamRow], answers: list[Answer]) -> dict[str, Field]:
    """Those that references have, the commonest first. An answer is set against its closest reference."""
    texts = [scorers.Said.of(answer).text for answer in answers]
    closest = [
        max(scorers.references(row), key=lambda each: scorers.json_fields(text, each))
        for row, text in zip(rows, texts, strict=True)
    ]
    wanted, given = [leaves_of(text) or {} for text in closest], list(map(leaves_of, texts))
    paths = Counter(path for row in rows for path in leaves_of(scorers.references(row)[0]) or {})
    return {
        storable(".".join(path)): Field(
            wanted=[spelt(each, path) for each in wanted],
            given=[spelt(each, path) for each in given],
            marks=np.array(
                [mark(mine or {}, theirs, path) for mine, theirs in zip(given, wanted, strict=True)]
            ),
        )
        for path, _ in paths.most_common(MOST_FIELDS)
    }


def leaves_of(text: str) -> Leaves | None:
    return None if (value := scorers.as_object(text)) is None else scorers.leaves(value)


def spelt(leaves: Leaves | None, path: tuple[str, ...]) -> str:
    if leaves is None or path not in leaves:
        return UNPARSEABLE if leaves is None else ABSENT
    value = leaves[path]
    return storable(
        value if isinstance(value, str) and value.strip() else json.dumps(value, ensure_ascii=False)
    )


def storable(text: str) -> str:
    """JSON can spell a NUL, or half an emoji."""
    return text[:100].replace("\0", "").encode(errors="replace").decode()


def mark(mine: Leaves, theirs: Leaves, path: tuple[str, ...]) -> float:
    if path in mine and path in theirs:
        return float(scorers.canonical(mine[path]) == scorers.canonical(theirs[path]))
    return 0.0 if path in mine or path in theirs else np.nan
