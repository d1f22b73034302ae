"""Intervals and paired tests. A group counts once, however many rows it has, since its rows go together."""

from collections.abc import Sequence
from statistics import NormalDist

import numpy as np

RESAMPLES = 2000
POWER = 0.8


def group_means(values: Sequence[float] | np.ndarray, groups: Sequence[object] | np.ndarray) -> np.ndarray:
    index = np.unique(np.asarray(groups), return_inverse=True)[1]
    return np.bincount(index, np.asarray(values, float)) / np.bincount(index)


def resampled(values: np.ndarray) -> np.ndarray:
    """Seeded, so that the same evidence always gives the same verdict."""
    return values[
        np.random.default_rng(0).integers(len(values), size=(RESAMPLES, len(values)), dtype=np.int32)
    ]


def interval(means: np.ndarray) -> tuple[float, float]:
    """95%: Wilson's where each group is right or wrong, else a percentile bootstrap."""
    from scipy.stats import binomtest

    if np.isin(means, (0, 1)).all():
        low, high = binomtest(int(means.sum()), len(means)).proportion_ci(method="wilson")
    else:
        low, high = np.quantile(resampled(means).mean(axis=1), [0.025, 0.975])
    return float(low), float(high)


def p_of_gain(gains: np.ndarray) -> float:
    """One-sided and paired: exact McNemar where each group is fixed, broken or the same, else a bootstrap."""
    from scipy.special import bdtrc

    differing = np.count_nonzero(gains)
    if gains.sum() <= 0:
        return 1.0
    if len(np.unique(np.abs(gains[gains != 0]))) == 1:
        return float(bdtrc(np.count_nonzero(gains > 0) - 1, differing, 0.5))
    samples = resampled(gains - gains.mean())
    # Studentised, by cross-multiplying, since a sample may have no spread.
    as_large = samples.mean(axis=1) * gains.std() >= gains.mean() * samples.std(axis=1)
    # A bootstrap overrates a few small wins; no exact test could give less than one way in 2^n.
    return float(max((as_large.sum() + 1) / (RESAMPLES + 1), 0.5**differing))


def smallest_gain(gains: np.ndarray, alpha: float, is_share: bool) -> float:
    """The true gain that this many groups would show four times in five, given how the two models differ."""
    z = NormalDist().inv_cdf
    estimate = (z(1 - alpha) + z(POWER)) * gains.std() / np.sqrt(len(gains))
    fewest_wins = np.ceil(-np.log2(alpha))
    return float(min(1, max(estimate, fewest_wins / len(gains))) if is_share else estimate)
