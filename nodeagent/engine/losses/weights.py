"""How much each token's loss counts in the gradient."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from nodeagent.engine.tokens.examples import TokenSequence

# One for all tokens, one for each sequence, or a function that finds those from the sequences' nats.
Weight = float | np.ndarray | Callable[[np.ndarray], np.ndarray]


def counts(sequences: list[TokenSequence]) -> np.ndarray:
    return np.array([each.trained.sum() for each in sequences], np.int64)


def nats(sequences: list[TokenSequence], losses: Tensor) -> np.ndarray:
    """Each sequence's negative log-probability, from its tokens'."""
    sizes = counts(sequences)
    return np.add.reduceat(losses.detach().cpu().numpy().astype(float), sizes.cumsum() - sizes)


def of_tokens(weight: Weight, sequences: list[TokenSequence], losses: Callable[[], Tensor]) -> float | Tensor:
    if callable(weight):
        weight = weight(nats(sequences, losses()))
    if isinstance(weight, np.ndarray):
        return torch.tensor(weight.repeat(counts(sequences)), dtype=torch.float32)
    return weight
