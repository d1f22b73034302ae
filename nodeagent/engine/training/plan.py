"""Which examples each step takes, at what rate, and in which passes. All pure, so a resume cannot drift."""

import hashlib
import math
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import TypeVar

import numpy as np

from nodeagent.protocol.specs import Recipe

T = TypeVar("T")
DEFAULT_EPOCHS = 3


def steps_per_epoch(examples: int, recipe: Recipe) -> int:
    return math.ceil(examples / recipe.batch_size)


def total_steps(examples: int, recipe: Recipe) -> int:
    if recipe.max_steps and not recipe.epochs:
        return recipe.max_steps
    exact = (recipe.epochs or DEFAULT_EPOCHS) * steps_per_epoch(examples, recipe)
    steps = math.ceil(exact * (1 - 1e-12))  # in floating point, 1.1 * 50 is more than 55
    return min(steps, recipe.max_steps or steps)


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
    wanted = min(math.ceil(total_steps(examples, recipe) / 10), 500)
    return max(wanted, math.ceil(4 * validation_examples / recipe.batch_size))


def passes(items: Iterable[T], length: Callable[[T], int], budget: int) -> list[list[T]]:
    """Groups items of like length, so that each group, padded, stays within `budget` tokens."""
    groups: list[list[T]] = []
    for item in sorted(items, key=length, reverse=True):
        if groups and (len(groups[-1]) + 1) * length(groups[-1][0]) <= budget:
            groups[-1].append(item)
        else:
            groups.append([item])
    return groups
