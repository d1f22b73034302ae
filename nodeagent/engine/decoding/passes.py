"""Cuts what rows have to feed the model into forward passes that stay within their limits."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

T = TypeVar("T")


@dataclass
class Feed:
    """Tokens that a row adds after its first `start`. Logits are wanted after the last `wanted` of them."""

    start: int
    ids: list[int]
    wanted: int


def passes(feeds: list[Feed], tokens: int, logits: int) -> Iterator[tuple[int, list[Feed]]]:
    """Cuts and packs the rows' feeds into runs of neighbouring rows, each with the number of its first."""
    first, run, width, wanted = 0, list[Feed](), 0, 0
    for row, feed in enumerate(feeds):
        for piece in cut(feed, tokens, logits):
            width, wanted = max(width, len(piece.ids)), wanted + piece.wanted
            if not run or row != first + len(run) or width * (len(run) + 1) > tokens or wanted > logits:
                if run:
                    yield first, run
                first, run, width, wanted = row, [], len(piece.ids), piece.wanted
            run.append(piece)
    if run:
        yield first, run


def cut(feed: Feed, tokens: int, logits: int) -> Iterator[Feed]:
    start, first_wanted = 0, len(feed.ids) - feed.wanted
    while start < len(feed.ids):
        end = min(len(feed.ids), start + tokens, max(start, first_wanted) + logits)
        yield Feed(feed.start + start, feed.ids[start:end], max(end - max(start, first_wanted), 0))
        start = end


def by_length(items: Iterable[T], length: Callable[[T], int], budget: int) -> list[list[T]]:
    """Each batch, padded to its longest, stays within `budget`, unless it is one item."""
    batches: list[list[T]] = []
    for item in sorted(items, key=length, reverse=True):
        if batches and (len(batches[-1]) + 1) * length(batches[-1][0]) <= budget:
            batches[-1].append(item)
        else:
            batches.append([item])
    return batches
