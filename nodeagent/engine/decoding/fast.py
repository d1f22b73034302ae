"""A running batch that rows join and leave, over prefixes whose keys and values exist once.

A row's prompt goes through the model together with a guess at its answer: an exam's reference, or a phrase
from earlier answers. That gives the model's own choice after each beginning of the guess. Those choices are
its answer, up to and including the first that differs from the guess; from there it goes on a step at a time.
"""

import math
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from nodeagent.engine import precision
from nodeagent.engine.decoding.attention import Cache, Pass, Passes
from nodeagent.engine.decoding.passes import Feed, cut, passes
from nodeagent.engine.decoding.recall import SLACK, Guesses, Kept, Shelf
from nodeagent.engine.decoding.rows import Row, Scores, scores_of
from nodeagent.engine.tokens.examples import common_length

# For each token of a pass's budget:
CACHE_BYTES = 2**19
CACHE_TOKENS = 16
LOGITS = 2**15
SCORES = 2**12  # of one head

Run = tuple[Cache, int, list[Feed]]  # with the number of its first row


class Seat:
    """A row's place in the batch."""

    def __init__(self, row: Row, known: int) -> None:
        self.row, self.known = row, known  # how many of `tokens` the cache holds
        self.tokens, self.scoring = row.prompt + row.reference[:-1], bool(row.reference)
        self.first_wanted, self.following = len(row.prompt) - 1, True

    def feed(self, shared: int) -> Feed:
        ids = [] if self.row.paused else self.tokens[self.known :]
        return Feed(self.known - shared, ids, len(self.tokens) - max(self.first_wanted, self.known))

    def take(self, feed: Feed, scores: Iterator[Scores]) -> None:
        row = self.row
        self.known += len(feed.ids)
        for place in range(self.known - feed.wanted + 1, self.known + 1):
            each = next(scores)
            if self.scoring:
                token = row.reference[place - len(row.prompt)]
                row.nats -= each.best_chance if token == each.best else each.logits[token].item() - each.norm
            if self.following and not row.is_over:
                row.take(each)
                self.following = self.tokens[place : place + 1] == row.ids[-1:]

    def go_on(self, guess: list[int]) -> None:
        """Its next tokens write over what the cache has of a guess that was wrong."""
        own = self.row.prompt + self.row.ids
        self.tokens, self.scoring, self.following = own + guess, False, True
        self.known = self.first_wanted = len(own) - 1


@dataclass
class Lane:
    """The rows that go on from one prefix, in the order of their cache."""

    cache: Cache
    seats: list[Seat] = field(default_factory=list)


class FastDecoder:
    """The model's attention must be `attention.installed`."""

    def __init__(self, model: Any, pass_tokens: int, pulse: Callable[[], None], keep_bytes: int = 0) -> None:
        """With `keep_bytes`, it remembers rows that have ended. Without, only the newest prefix."""
        self.model, self.pass_tokens, self.pulse = model, pass_tokens, pulse
        self.shelf, self.guesses = Shelf(keep_bytes), Guesses()
        self.token_bytes = 1  # of the cache; the probe finds it out
        self.most_fed = sys.maxsize  # in one pass, if that is to be fewer than its memory allows
        self.lanes: dict[Kept | None, Lane] = {}
        self.joining: dict[Row, int | None] = {}

    def another(self) -> "FastDecoder":
        """For other weights in the same model."""
        other = FastDecoder(self.model, self.pass_tokens, self.pulse, self.shelf.most_bytes)
        other.token_bytes, other.most_fed = self.token_bytes, self.most_fed
        return other

    @property
    def budget(self) -> int:
        """How many tokens the rows' own caches may hold together."""
        return min(self.pass_tokens * CACHE_BYTES // self.token_bytes, self.pass_tokens * CACHE_TOKENS)

    @property
    def rows(self) -> list[Row]:
        return [*(seat.row for lane in self.lanes.values() for seat in lane.seats), *self.joining]

    def has_room(self) -> bool:
        held = sum(lane.cache.rows * lane.cache.capacity for lane in self.lanes.values())
        return held + sum(len(row.prompt) for row in self.joining) < self.budget

    def add(self, row: Row, shared: int | None = None) -> None:
        """`shared` is the length of its prefix, if the caller knows what it has in common with others."""
        self.joining[row] = shared

    @torch.inference_mode()
    def drop(self, rows: list[Row]) -> None:
        for row in rows:
            self.joining.pop(row, None)
        for prefix, lane in list(self.lanes.items()):
            if staying := [n for n, seat in enumerate(lane.seats) if seat.row not in rows]:
                lane.seats = [lane.seats[n] for n in lane.cache.keep(staying)]
            else:
                del self.lanes[prefix]

    def forget(self) -> None:
        self.shelf.kept.clear()

    def run(self, rows: list[Row], shared: int | None = None) -> None:
        try:
            self.joining |= dict.fromkeys(rows, shared)
            while self.joining or self.lanes:
                self.step()
        finally:
            self.joining, self.lanes = {}, {}

    @torch.inference_mode()
    def step(self) -> None:
        """Takes every row one pass further. If memory runs out, it can be called again."""
        for row, shared in list(self.joining.items()):
            self._seat(row, shared)
            del self.joining[row]
        lanes = {id(lane.cache): lane for lane in self.lanes.values()}
        keys = max((len(seat.tokens) for lane in lanes.values() for seat in lane.seats), default=1)
        limits, runs = self._limits(keys), list[Run]()
        for lane in lanes.values():
            feeds = [seat.feed(lane.cache.shared) for seat in lane.seats]
            firsts = [next(cut(feed, *limits), feed) for feed in feeds]
            runs += [(lane.cache, first, run) for first, run in passes(firsts, *limits)]
        for together in packed(runs, *limits):
            scores = iter(scores_of(self._forward(together)))
            for cache, first, feeds in together:
                for seat, feed in zip(lanes[id(cache)].seats[first:], feeds, strict=False):
                    seat.take(feed, scores)
            self.pulse()
        self.drop([row for lane in lanes.values() for row in self._plan(lane)])

    def _plan(self, lane: Lane) -> Iterator[Row]:
        """Gives each row that has been fed its next tokens, and yields those that have ended."""
        for number, seat in enumerate(lane.seats):
            row = seat.row
            if seat.known < len(seat.tokens):
                continue
            if not row.is_over:
                seat.go_on(self.guesses.following(row.ids, row.room - len(row.ids) - 1))
                continue
            if not math.isfinite(row.nats):  # a mask could not hide its numbers from the row that comes next
                for layer in lane.cache.layers:
                    layer[:, number] = 0
            elif self.shelf.most_bytes and row.ids:
                ids = np.array(row.prompt + row.ids[:-1])
                own = lane.cache.copy_of(number, len(ids) - lane.cache.shared)
                self.shelf.add(Kept(ids, own, len(row.prompt)))
                self.guesses.learn(row.ids[:-1])
            yield row

    def _seat(self, row: Row, shared: int | None) -> None:
        prompt, most = np.array(row.prompt), len(row.prompt) - 1  # its last token predicts the answer
        matches = [(min(length, most), each) for length, each in self.shelf.matches(prompt)]
        if shared is not None:  # so that its numbers do not depend on which rows came before
            matches = [(length, each) for length, each in matches if length == len(each.ids) == shared]
        known, source = max(matches, key=lambda match: match[0], default=(0, None))
        least = shared
        if shared is None:
            # A conversation that goes on is nobody else's, however long. What it parts from is shared.
            others = (np.array(each.prompt) for each in self.rows[-2 * SLACK :] if each is not row)
            parted = (length for length, each in matches if not each.asked or length < each.asked - 1)
            shared = min(max([0, *parted, *(common_length(prompt, each) for each in others)]), most)
            least = shared - SLACK
        assert least is not None
        prefixes = (each for length, each in matches if not each.asked and least <= length == len(each.ids))
        prefix = min(prefixes, key=lambda each: len(each.ids), default=None)
        if not prefix and least > 0:
            prefix = self._prefix(row.prompt[:shared], source, min(known, shared))
        if prefix:
            self.shelf.add(prefix)
        lane = self.lanes.get(prefix) or Lane(Cache(0, 0, prefix.cache if prefix else None))
        lane.cache.rows = len(lane.seats) + 1
        if source and known > lane.cache.shared:
            lane.cache.fill(len(lane.seats), source.cache, known)
        row.cached = known
        lane.seats.append(Seat(row, max(known, lane.cache.shared)))
        self.lanes[prefix] = lane

    def _prefix(self, ids: list[int], source: Kept | None, known: int) -> Kept:
        cache = Cache(1, len(ids))
        if source and known:
            cache.fill(0, source.cache, known)
        list(self.logits(cache, [Feed(known, ids[known:], 0)]))
        return Kept(np.array(ids), cache)

    def _limits(self, keys: int) -> tuple[int, int]:
        """Of one pass: its tokens, and those with logits."""
        tokens = max(min(self.most_fed, self.pass_tokens, self.pass_tokens * SCORES // keys), 1)
        return tokens, max(self.pass_tokens * LOGITS // self.model.get_input_embeddings().num_embeddings, 1)

    def logits(self, cache: Cache, feeds: list[Feed]) -> Iterator[torch.Tensor]:
        """The wanted logits of all the cache's rows, in order, a pass at a time."""
        keys = cache.shared + max(feed.start + len(feed.ids) for feed in feeds)
        for first, run in passes(feeds, *self._limits(keys)):
            yield self._forward([(cache, first, run)])
            self.pulse()

    def _forward(self, runs: list[Run]) -> torch.Tensor:
        device, mixed = self.model.device, precision.is_mixed(self.model)
        parts = [
            Pass(cache, first, [each.start for each in run], [len(each.ids) for each in run], device, mixed)
            for cache, first, run in runs
        ]
        feeds = [feed for _, _, run in runs for feed in run]
        ends = np.cumsum([len(feed.ids) for feed in feeds])
        wanted = np.concatenate([np.arange(end - f.wanted, end) for f, end in zip(feeds, ends, strict=True)])
        with precision.autocast(self.model):
            return self.model(
                input_ids=torch.tensor([[token for feed in feeds for token in feed.ids]], device=device),
                position_ids=torch.cat([part.positions for part in parts])[None],
                logits_to_keep=torch.from_numpy(wanted).to(device),
                use_cache=False,
                passes=Passes(parts),
            ).logits[0]


def packed(runs: list[Run], tokens: int, logits: int) -> Iterator[list[Run]]:
    """However few its tokens, a pass reads all the weights. So runs share one wherever they fit."""
    together, fed, wanted = list[Run](), 0, 0
    for run in runs:
        own = sum(len(feed.ids) for feed in run[2]), sum(feed.wanted for feed in run[2])
        if together and (fed + own[0] > tokens or wanted + own[1] > logits):
            yield together
            together, fed, wanted = [], 0, 0
        together.append(run)
        fed, wanted = fed + own[0], wanted + own[1]
    if together:
        yield together
