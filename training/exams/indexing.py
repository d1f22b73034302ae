"""What a round or trial asks of the exam, and its data as arrays of hashes."""

import hashlib
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain

import numpy as np

from nodeagent.protocol import scorers
from nodeagent.protocol.rows import Example, split_reasoning
from nodeagent.protocol.specs import Objective
from training.datasets import objectives
from training.models import Dataset
from training.models.askings import Brief
from training.scoring.splits import Rows

MOST_FILE_GROUPS = 10_000


@dataclass
class ExamRequest:
    datasets: list[Dataset]
    source: Dataset | None = None  # an exam file
    groups: int | None = None
    scorer: str = ""
    no_exam: bool = False
    trains: bool = True  # false for a trial, which may hold out every row
    judge: Brief = field(default_factory=Brief)
    objective: Objective = "sft"
    left_out: list[int] | None = None  # the numbers of the rows not to train on, where a config gives them


def examples(datasets: Iterable[Dataset], objective: Objective = "sft") -> Iterator[Example]:
    return objectives.taken(chain.from_iterable(dataset.rows() for dataset in datasets), objective)


def last_words(row: Example) -> str:
    return split_reasoning(row["messages"][-1]["content"])[1]


def index(rows: Iterable[Example], classes: bool) -> Rows:
    group, key, label = array("Q"), array("Q"), array("Q")
    for row in rows:
        group.append(int(row["group"], 16))
        key.append(int(row["key"], 16))
        answer = str(row["good"]) if "good" in row else scorers.normalise(last_words(row)) if classes else ""
        label.append(
            int.from_bytes(hashlib.blake2b(answer.encode(), digest_size=8).digest()) if answer else 0
        )
    return Rows(*(np.array(column, np.uint64) for column in (group, key, label)))


def index_of(datasets: list[Dataset], objective: Objective = "sft") -> Rows:
    return index(examples(datasets, objective), all(dataset.findings.classes for dataset in datasets))
