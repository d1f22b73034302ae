"""One rank's part of a step: its sequences, in passes that fit the memory."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch

from nodeagent.engine import precision
from nodeagent.engine.decoding.passes import by_length
from nodeagent.engine.job import Job
from nodeagent.engine.losses import fast, prefix_tree, weights
from nodeagent.engine.losses.plain import token_losses
from nodeagent.engine.losses.weights import Weight
from nodeagent.engine.objectives.formulas import Loss
from nodeagent.engine.tokens.examples import TokenSequence

OnPass = Callable[[list[TokenSequence]], None]


@dataclass(frozen=True)
class Work:
    loss: Loss
    sequences: list[TokenSequence]  # this rank's share of the loss's
    scale: float | None  # of the gradient; with none, no gradient is taken
    pass_tokens: int
    recompute: bool  # gradient checkpointing
    fast: bool
    dtype: torch.dtype


def run(job: Job, model: Any, work: Work, on_pass: OnPass = lambda _: None) -> np.ndarray:
    """Returns the nats of each of the loss's sequences, with zero for other ranks'. It leaves the gradient in
    the model."""
    if work.dtype == torch.float32 != precision.of(model):
        precision.widen(model)
    if work.recompute:
        recompute(model)
    model.zero_grad()
    nats, together = np.zeros(len(work.loss.sequences)), work.loss.together
    if work.fast:
        groups, losses = prefix_tree.passes(work.sequences, work.pass_tokens, together), fast.losses
    else:
        groups, losses = padded_passes(work.sequences, work.pass_tokens, together), padded_losses
    for group in groups:
        numbers = np.array([each.number for each in group])  # type: ignore[attr-defined]
        weight = None if work.scale is None else work.loss.weight(numbers, work.scale)
        nats[numbers] = weights.nats(group, losses(model, group, weight))
        job.pulse()
        on_pass(group)
    return nats


def padded_passes(sequences: list[TokenSequence], budget: int, together: int) -> list[list[TokenSequence]]:
    units = [sequences[start : start + together] for start in range(0, len(sequences), together)]
    return [
        list(chain(*each)) for each in by_length(units, lambda unit: together * max(map(len, unit)), budget)
    ]


def recompute(model: Any) -> None:
    if not getattr(model, "recomputes", False):
        renamed = getattr(model, "activation_checkpointing_enable", None)  # not yet in 5.15
        (renamed or model.gradient_checkpointing_enable)({"use_reentrant": False})
        model.recomputes = True


def padded_losses(model: Any, sequences: list[TokenSequence], weight: Weight | None = None) -> torch.Tensor:
    with torch.set_grad_enabled(weight is not None):
        losses = token_losses(model, sequences)
        if weight is not None:
            own = weights.of_tokens(weight, sequences, lambda: losses)
            (losses * torch.as_tensor(own, device=losses.device)).sum().backward()
    return losses.detach()
