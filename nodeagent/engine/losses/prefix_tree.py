"""Lays sequences out as a prefix tree: tokens that rows begin with appear once, and there is no padding.

The tree is stored depth first. So a token's descendants come straight after it, and token `i` may attend to
token `j` exactly if `j <= i < ends[j]`.
"""

from bisect import bisect_left
from dataclasses import dataclass
from itertools import chain, pairwise

import numpy as np

from nodeagent.engine.tokens.examples import TokenSequence, common_length


@dataclass(frozen=True)
class Tree:
    ids: np.ndarray
    positions: np.ndarray  # each token's place in its own rows
    ends: np.ndarray  # where each token's descendants end
    predictors: np.ndarray  # for each trained token, in the order of the sequences, the token before it
    targets: np.ndarray

    @classmethod
    def of(cls, sequences: list[TokenSequence]) -> "Tree":
        order, rows, shared = arranged(sequences)
        size = sum(map(len, rows)) - sum(shared)
        ids, positions, ends = np.zeros((3, size), np.int64)
        path, start, predictors = np.zeros(0, np.int64), 0, {}
        for index, row, common in zip(order, rows, shared, strict=True):
            own = np.arange(start, start + len(row) - common)
            path, start = np.concatenate([path[:common], own]), start + len(own)
            ids[path], positions[path], ends[path] = row, np.arange(len(row)), start
            predictors[index] = path[sequences[index].trained[1:]]
        targets = np.concatenate([each.ids[1:][each.trained[1:]] for each in sequences]).astype(np.int64)
        return cls(ids, positions, ends, np.concatenate([predictors[i] for i in sorted(predictors)]), targets)

    def branches(self) -> list[int]:
        """Where each run of tokens starts that does not continue the token before it, and the end."""
        return [0, *(np.flatnonzero(np.diff(self.positions) != 1) + 1).tolist(), len(self.ids)]


def arranged(sequences: list[TokenSequence]) -> tuple[list[int], list[np.ndarray], list[int]]:
    """Sorts the sequences. Returns their indices, their inputs, and how much each shares with the one before.
    A last token is no input, since nothing is predicted from it."""
    inputs = [each.ids[:-1] for each in sequences]
    order = sorted(range(len(inputs)), key=lambda index: inputs[index].tobytes())
    rows = [inputs[index] for index in order]
    return order, rows, [0, *(common_length(*pair) for pair in pairwise(rows))][: len(rows)]


def size(sequences: list[TokenSequence]) -> int:
    """How many tokens the tree has."""
    _, rows, shared = arranged(sequences)
    return sum(map(len, rows)) - sum(shared)


def trunk(sequences: list[TokenSequence]) -> int:
    """How many tokens all of the sequences share, if there are several."""
    return min(arranged(sequences)[2][1:], default=0)


def passes(sequences: list[TokenSequence], budget: int, together: int = 1) -> list[list[TokenSequence]]:
    """The fewest trees of at most `budget` tokens besides the trunk, and of about one size. Counting the
    trunk would leave a long system prompt with a pass for each row. A longer row goes alone."""
    cutter = Cutter(sequences, together)
    return cutter.into(len(cutter.starts(budget + trunk(sequences))))


def shares(sequences: list[TokenSequence], ranks: int, together: int = 1) -> list[list[TokenSequence]]:
    """A part of about the same cost for each rank. The last ones may be empty."""
    parts = Cutter(sequences, together).into(ranks)
    return parts + [[] for _ in range(ranks - len(parts))]


class Cutter:
    """Cuts the sorted sequences into runs, which keeps together those that share the most. Each `together`
    that are given in a row, such as a pair, stay so."""

    def __init__(self, sequences: list[TokenSequence], together: int) -> None:
        order, rows, self.shared = arranged(sequences[::together])
        self.units = [sequences[index * together : (index + 1) * together] for index in order]
        self.lengths = list(map(len, rows)) if together == 1 else list(map(size, self.units))

    def starts(self, limit: int) -> list[int]:
        starts, tokens = [], 0
        for index, (length, shared) in enumerate(zip(self.lengths, self.shared, strict=True)):
            tokens += length - shared
            if not index or tokens > limit:
                starts.append(index)
                tokens = length
        return starts

    def into(self, count: int) -> list[list[TokenSequence]]:
        limit = bisect_left(range(sum(self.lengths)), True, key=lambda each: len(self.starts(each)) <= count)
        return [list(chain(*self.units[start:end])) for start, end in pairwise([*self.starts(limit), None])]
