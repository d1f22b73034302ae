"""Which examples each step takes, and at what rate. All pure, so a resume cannot drift."""

import hashlib
import math
from functools import lru_cache

import numpy as np

from nodeagent.protocol.specs import Recipe


def steps_per_epoch(examples: int, recipe: Recipe) -> int:
    return math.ceil(examples / recipe.batch_size)


@lru_cache(maxsize=1)
def epoch_order(examples: int, seed: int, epoch: int) -> np.ndarray:
    # A hash, since no library promises the same shuffle across versions, and the next machine has others.
    keys = hashlib.shake_128(f"{seed}/{epoch}".encode()).digest(8 * examples)
    return np.argsort(np.frombuffer(keys, "<u8"), kind="stable")


def batch(examples: int, recipe: Recipe, step: int) -> list[int]:
    """The examples of `step`, which counts from one. An epoch's last batch may be short."""
    epoch, index = divmod(step - 1, steps_per_epoch(examples, recipe))
    start = index * recipe.batch_size
    return epoch_order(examples, recipe.seed, epoch)[start : start + recipe.batch_size].tolist()


def learning_rate(peak: float, step: int, steps: int) -> float:
    """Warms up over 5% of the steps, then falls along a cosine to a tenth."""
    warm_up = math.ceil(0.05 * steps)
    if step <= warm_up:
        return peak * step / warm_up
    return peak * (0.55 + 0.45 * math.cos(math.pi * (step - warm_up) / (steps - warm_up)))


def validation_interval(examples: int, validation_examples: int, recipe: Recipe) -> int:
    """About ten times a round, unless that would cost more than a tenth of it."""
    wanted = min(math.ceil(recipe.steps(examples) / 10), 500)
    return max(wanted, math.ceil(4 * validation_examples / recipe.batch_size))
