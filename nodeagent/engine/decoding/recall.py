"""What a decoder keeps of earlier rows: keys and values to start from, and phrases to guess."""

from dataclasses import dataclass, field

import numpy as np

from nodeagent.engine.decoding.attention import Cache
from nodeagent.engine.tokens.examples import common_length

MOST_KEPT = 64
SLACK = 32  # tokens that are cheaper to hold for each row than to give a prefix of their own
LONGEST_GUESS = 8
STREAK = 2  # times in a row that a token has followed two others, before it is guessed
MOST_PAIRS = 100_000
START = -1


@dataclass(eq=False)
class Kept:
    ids: np.ndarray
    cache: Cache  # of one row
    asked: int = 0  # the length of its prompt, if it is a conversation and not a prefix


@dataclass
class Shelf:
    """The most recently used comes last, and stays whatever its size."""

    most_bytes: int
    kept: list[Kept] = field(default_factory=list)

    def add(self, new: Kept) -> None:
        self.kept = [each for each in self.kept[1 - MOST_KEPT :] if each is not new] + [new]
        while len(self.kept) > 1 and self._bytes() > self.most_bytes:
            del self.kept[0]

    def _bytes(self) -> int:
        """A prefix is in memory for as long as any conversation goes on from it."""
        caches = {id(part): part for each in self.kept for part in (each.cache, each.cache.prefix) if part}
        return sum(cache.nbytes for cache in caches.values())

    def matches(self, prompt: np.ndarray) -> list[tuple[int, Kept]]:
        return [(common_length(prompt, each.ids), each) for each in self.kept]


class Guesses:
    """A narrow task's answers repeat themselves. What is guessed goes through the model in one pass, which
    costs little more than a single token does, and counts only as far as the model then chooses the same."""

    def __init__(self) -> None:
        self.after: dict[tuple[int, int], tuple[int, int]] = {}  # the token, and its streak

    def learn(self, ids: list[int]) -> None:
        if len(self.after) > MOST_PAIRS:
            self.after.clear()
        for pair, token in zip(zip([START, *ids], ids, strict=False), ids[1:], strict=False):
            before, streak = self.after.get(pair, (token, 0))
            self.after[pair] = token, streak + 1 if before == token else 1

    def following(self, ids: list[int], most: int) -> list[int]:
        found = [START, *ids[-2:]][-2:]
        while len(found) < 2 + min(most, LONGEST_GUESS):
            token, streak = self.after.get((found[-2], found[-1]), (0, 0))
            if streak < STREAK:
                break
            found.append(token)
        return found[2:]
