"""One answer as a decoder sees it: its prompt, how each token is chosen, and what has come of it so far."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import torch
from transformers import TopPLogitsWarper

from nodeagent.engine.decoding.grammars import Guide
from nodeagent.protocol.chat import Sampling
from nodeagent.protocol.errors import Refusal


class Scores(NamedTuple):
    """Of the next token. The numbers are read for a whole pass at once, so most rows never touch `logits`."""

    logits: torch.Tensor
    best: int  # -1 if the numbers are not finite
    best_chance: float  # a log-probability
    norm: float  # the logarithm of the softmax's denominator


def scores_of(logits: torch.Tensor) -> list[Scores]:
    logits = logits.float()
    best, norms = greedy(logits), logits.logsumexp(-1)
    chances = logits.gather(1, best.clamp(min=0)[:, None])[:, 0] - norms
    return list(map(Scores, logits, best.tolist(), *torch.stack([chances, norms]).tolist()))


def greedy(logits: torch.Tensor) -> torch.Tensor:
    highest, tokens = logits.max(-1)
    return tokens.where(highest.isfinite(), -1)


@dataclass(eq=False)
class Row:
    prompt: list[int]
    room: int  # the most tokens that it may have; with none, only its reference is read
    ends: Callable[[list[int]], bool] = lambda ids: False  # asked once after each token
    reference: list[int] = field(default_factory=list)  # an answer whose probability is wanted
    sampling: Sampling = field(default_factory=Sampling)
    guide: Guide | None = None
    rivals: int = 0  # how many of the likeliest tokens to note at each place
    paused: bool = False

    ids: list[int] = field(default_factory=list)
    # Log-probabilities as the model gave them, before any temperature or guide. Otherwise an answer that was
    # forced would look sure.
    chances: list[float] = field(default_factory=list)
    likeliest: list[list[tuple[int, float]]] = field(default_factory=list)
    nats: float = 0  # of the reference. NaN if any number was not finite, in the answer too
    cached: int = 0  # how much of the prompt had been computed before
    refusal: Refusal | None = None
    ended: bool = False

    @property
    def is_over(self) -> bool:
        return self.ended or len(self.ids) >= self.room

    def take(self, scores: Scores) -> None:
        """Chooses its next token."""
        if scores.best < 0:
            self.nats, self.ended = math.nan, True
            return
        try:
            token = self._choose(scores)
            if self.guide:
                self.guide.accept(token)
        except Refusal as refusal:
            self.refusal, self.ended = refusal, True
            return
        self.ids.append(token)
        own = token == scores.best
        self.chances.append(scores.best_chance if own else scores.logits[token].item() - scores.norm)
        if self.rivals:
            highest, tokens = scores.logits.topk(min(self.rivals, len(scores.logits)))
            self.likeliest.append(list(zip(tokens.tolist(), (highest - scores.norm).tolist(), strict=True)))
        self.ended = self.ends(self.ids)

    def _choose(self, scores: Scores) -> int:
        how = self.sampling
        penalised = how.frequency_penalty or how.presence_penalty
        is_greedy = not (how.temperature or penalised)
        if is_greedy and (not self.guide or self.guide.allows(scores.best)):
            return scores.best
        if how.temperature == how.top_p == 1 and not (self.guide or penalised):
            return drawn(scores, self._chance)
        logits = scores.logits.cpu()
        return choose(self.guide.masked(logits) if self.guide else logits, self.ids, how, self._chance)

    @cached_property
    def _chance(self) -> torch.Generator:
        chance = torch.Generator()
        return chance.manual_seed(chance.seed() if self.sampling.seed is None else self.sampling.seed)


def drawn(scores: Scores, chance: torch.Generator) -> int:
    """By the model's own probabilities. The likeliest token is tried first, which seldom needs the others."""
    left = torch.rand((), generator=chance, dtype=torch.float64).item() - math.exp(scores.best_chance)
    if left < 0:
        return scores.best
    others = (scores.logits.cpu() - scores.norm).exp()
    others[scores.best] = 0
    token = int(torch.searchsorted(others.cumsum(0, dtype=torch.float64), left, right=True))
    return token if token < len(others) else scores.best  # rounding has left the sum short of one


def choose(logits: torch.Tensor, earlier: list[int], sampling: Sampling, chance: torch.Generator) -> int:
    """On the CPU, so that a seed draws the same numbers whatever the device."""
    scores = logits.double()
    if earlier and (sampling.frequency_penalty or sampling.presence_penalty):
        counts = torch.tensor(earlier).bincount(minlength=len(scores))
        scores = scores - sampling.frequency_penalty * counts - sampling.presence_penalty * (counts > 0)
    if not sampling.temperature:
        return int(scores.argmax())
    scores = (scores - scores.max()) / sampling.temperature
    if sampling.top_p < 1:
        scores = TopPLogitsWarper(sampling.top_p)(None, scores[None])[0]
    # One random number and a running sum; `multinomial` draws one for every token of the vocabulary.
    sums = scores.softmax(0).cumsum(0)
    drawn = torch.rand(1, generator=chance, dtype=sums.dtype) * sums[-1]
    return int(torch.searchsorted(sums, drawn, right=True))
