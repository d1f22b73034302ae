"""How sure an adapter must be to answer within a chosen error, and whether random checks still bear that out.

The error is the share of all requests that the adapter answers, and answers wrongly.
"""

import math

import numpy as np
from pydantic import BaseModel

ALPHA = 0.05
# From the strictest. It is fixed beforehand, and tried in order, so trying many costs nothing.
GRID: tuple[float, ...] = (
    0.9999,
    0.9995,
    0.999,
    0.998,
    0.995,
    0.99,
    0.985,
    0.98,
    0.97,
    0.96,
    0.95,
    0.94,
    0.92,
    0.9,
    0.875,
)
GRID += (0.85, 0.825, 0.8, 0.75, 0.7, 0.65, 0.6, 0.55, 0.5, 0.45, 0.4, 0.35, 0.3, 0.2, 0.1)
MOST_ROWS = 10**6
WORSE = (1.5, 2.5, 5, 10)  # times the bound: the errors that the watch looks out for


def upper_bound(wrong: float, rows: int) -> float:
    """One-sided, by Clopper and Pearson."""
    from scipy.special import betaincinv

    return float(betaincinv(wrong + 1, rows - wrong, 1 - ALPHA)) if wrong < rows else 1.0


def threshold(confidences: np.ndarray, wrong: np.ndarray, max_error: float) -> float | None:
    found = None
    for each in GRID:
        if upper_bound(int(wrong[confidences >= each].sum()), len(wrong)) > max_error:
            break
        found = each
    return found


def rows_needed(confidences: np.ndarray, wrong: np.ndarray, max_error: float) -> int | None:
    """For the strictest threshold to pass, if errors go on at their rate. None if no number would do."""
    rate = float(wrong[confidences >= GRID[0]].sum()) / max(len(wrong), 1)
    low, high = len(wrong), MOST_ROWS
    if upper_bound(rate * high, high) > max_error:
        return None
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if upper_bound(rate * middle, middle) <= max_error else (middle, high)
    return high


class Watch(BaseModel):
    """Bets, at each random check, that the error is above the bound. While it is not, the winnings ever reach
    twenty times the stake with a chance of at most 5%, however often they are looked at (Ville's inequality).
    A part of the stake comes in at each check, so months of good answers do not hide a sudden drift."""

    checks: int = 0
    wrong: int = 0
    winnings: list[float] = [0.0] * len(WORSE)

    def note(self, wrong: bool, max_error: float) -> None:
        stake = (unstaked(self.checks) - unstaked(self.checks + 1)) / len(WORSE)
        rivals = (min(times * max_error, (1 + max_error) / 2) for times in WORSE)
        odds = (each / max_error if wrong else (1 - each) / (1 - max_error) for each in rivals)
        self.winnings = [
            min((own + stake) * each, 1e30) for own, each in zip(self.winnings, odds, strict=True)
        ]
        self.checks, self.wrong = self.checks + 1, self.wrong + wrong

    @property
    def is_broken(self) -> bool:
        return sum(self.winnings) + unstaked(self.checks) >= 1 / ALPHA


def unstaked(checks: int) -> float:
    return 1 / math.log(checks + math.e)
