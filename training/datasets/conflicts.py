"""Prompts to which one of a round's datasets gives an answer that an earlier one does not."""

from array import array
from collections.abc import Iterator
from itertools import combinations

import numpy as np

from nodeagent.protocol.rows import answer_text
from nodeagent.protocol.scorers import normalise
from nodeagent.protocol.units import many
from training.datasets import objectives
from training.models import Dataset
from training.readers.report import LINES_LISTED, Finding


def hashes(dataset: Dataset) -> np.ndarray:
    """For each row: its prompt, that with its answer, and its line."""
    found = array("q")
    for row in objectives.taken(dataset.rows(), "sft"):
        found.extend(
            (hash(row["key"]), hash((row["key"], normalise(answer_text(row["messages"][-1])))), row["line"])
        )
    return np.array(found, np.int64).reshape(-1, 3).T


def between(datasets: list[Dataset]) -> Iterator[str]:
    chats = [each for each in datasets if each.findings.kind == "chat"]
    read = {each: hashes(each) for each in chats} if len(chats) > 1 else {}
    for (earlier, (asked, said, _)), (later, (prompts, answers, lines)) in combinations(read.items(), 2):
        if len(own := lines[np.isin(prompts, asked) & ~np.isin(answers, said)]):
            where = Finding(count=len(own), lines=own[:LINES_LISTED].tolist()).where()
            yield (
                f"{many(len(own), f'row of {later} conflicts', f'rows of {later} conflict')} with {earlier}, "
                f"by giving the same prompt another answer ({where}). Both are trained. To replace the old "
                f"ones, run `roundhouse datasets edit {earlier.pk} --fixes dataset:{later.pk}`, or do so on "
                "that dataset's page."
            )
