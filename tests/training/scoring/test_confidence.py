"""The threshold, the watch over it, and many tries at the gate, in simulation."""

import numpy as np
import pytest
from scipy.stats import binomtest

from training.scoring import confidence, gate, statistics
from training.scoring.confidence import Watch

DRAWS = 400


def test_the_bound_is_clopper_and_pearsons():
    for wrong, rows in ((0, 99), (7, 500), (3, 3)):
        exact = binomtest(wrong, rows, alternative="less").proportion_ci(0.95).high
        assert confidence.upper_bound(wrong, rows) == pytest.approx(exact)


@pytest.mark.parametrize(
    ("rows", "bound", "overconfidence"), [(150, 0.02, 1), (500, 0.03, 1), (500, 0.03, 4)]
)
def test_the_bound_fails_in_at_most_one_draw_of_twenty(rows, bound, overconfidence):
    chance = np.random.default_rng(0)
    sure = 1 - chance.beta(0.15, 2, 200_000)
    wrong = chance.random(len(sure)) < overconfidence * (1 - sure)
    error = {each: (wrong & (sure >= each)).mean() for each in confidence.GRID} | {None: 0}
    exams = chance.integers(len(sure), size=(DRAWS, rows))
    found = [confidence.threshold(sure[exam], wrong[exam], bound) for exam in exams]
    assert np.mean([error[each] > bound for each in found]) <= 0.05
    assert np.mean([(sure >= (each or 2)).mean() for each in found[:50]]) > 0.6


def test_too_few_rows_give_no_threshold_and_say_how_many_would():
    sure, right = np.ones(98), np.zeros(98, bool)
    assert confidence.threshold(sure, right, 0.03) is None and confidence.rows_needed(sure, right, 0.03) == 99
    assert confidence.threshold(np.ones(99), np.zeros(99, bool), 0.03) == confidence.GRID[-1]
    assert confidence.rows_needed(sure, np.arange(98) < 10, 0.03) is None


def checks_until_broken(outcomes, bound):
    watch = Watch()
    return next((watch.checks for wrong in outcomes if watch.note(wrong, bound) or watch.is_broken), None)


def test_the_watch_seldom_breaks_at_the_bound_and_soon_after_a_drift():
    chance = np.random.default_rng(0)
    alarms = [checks_until_broken((chance.random(600) < 0.03).tolist(), 0.03) for _ in range(150)]
    assert np.mean([each is not None for each in alarms]) <= 0.05
    drifting = np.concatenate([chance.random(20_000) < 0.015, chance.random(1000) < 0.15]).tolist()
    assert 20_000 < checks_until_broken(drifting, 0.03) < 20_300


def test_twenty_automatic_tries_promote_an_equal_model_in_at_most_one_case_of_twenty():
    chance, plain, spent = np.random.default_rng(0), 0, 0
    for _ in range(100):
        ease = chance.beta(2, 0.5, 200)
        live, *tries = (chance.random((21, 200)) < ease).astype(float)
        found = [statistics.p_of_gain(each - live) for each in tries]
        plain += min(found) <= 0.05
        spent += any(p <= gate.level_of_try(number, 0.05) for number, p in enumerate(found, 1))
    assert spent <= 5 < plain
    assert sum(gate.level_of_try(number, 0.05) for number in range(1, 10_000)) < 0.05


def test_a_gain_after_several_tries_comes_with_its_corrected_figure():
    assert gate.caution(0.02, 1, 0.05) == gate.caution(0.2, 5, 0.05) == ""
    assert gate.caution(0.02, 5, 0.05).endswith("p = 0.100: the gain may be chance after all.")
