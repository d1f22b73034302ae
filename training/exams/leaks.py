"""Which exam rows an adapter has trained on, although no round is ever given its own exam's groups: the exam
may have been replaced since, the adapter may continue another project's, or two conversations open alike."""

from collections.abc import Iterator

import numpy as np

from nodeagent.protocol.rows import Example, Message, is_trained
from training.exams import ledgers
from training.models import Exam, Round, Sitting
from training.readers.examples import key_of
from training.scoring import splits

# Hashes that stand for rows which the hub never saw, one for each kind of exam. Like any other hash, they
# pass to the rounds that continue an adapter.
UNKNOWN = {"messages": 1, "text": 2, "input_ids": 3}


def unknown(but: str = "") -> np.ndarray:
    return np.array([each for field, each in UNKNOWN.items() if field != but], np.uint64)


def is_unknown(hashes: np.ndarray, exam: Exam) -> bool:
    return any(np.uint64(each) in hashes for field, each in UNKNOWN.items() if field in exam.rows[0])


def prompt_key(messages: list[Message]) -> int:
    return int(key_of(messages), 16)


def openings(example: Example) -> Iterator[int]:
    """The prompts of a conversation's earlier trained turns. Its own key stands only for the last."""
    messages = example.get("messages", [])
    return (prompt_key(messages[:n]) for n, each in enumerate(messages[:-1]) if is_trained(each))


def hashes_of(sitting: Sitting) -> np.ndarray:
    """With those of any adapter that this one continued."""
    rounds = Round.objects.filter(adapter__sha256=sitting.adapter.sha256) if sitting.adapter else []
    return np.concatenate([splits.none(), *(ledgers.read(r.trained).trained for r in rounds)])


def cannot_be_known(sitting: Sitting) -> bool:
    return is_unknown(hashes_of(sitting), sitting.exam)


def trained_on(sitting: Sitting) -> np.ndarray:
    """One element for each exam row."""
    rows, hashes = sitting.exam.rows, hashes_of(sitting)
    group, key = np.array([(int(row["group"], 16), int(row["key"], 16)) for row in rows], np.uint64).T
    asked = np.array([prompt_key(row["messages"]) if "messages" in row else 0 for row in rows], np.uint64)
    return np.isin(group, group[np.isin(group, hashes) | np.isin(key, hashes)]) | np.isin(asked, hashes)
