import pytest
from hypothesis import given
from hypothesis import strategies as st

from nodeagent.engine.decoding.passes import by_length
from nodeagent.engine.training import plan
from nodeagent.protocol.specs import Recipe


def epoch(examples, number, **options):
    recipe = Recipe(**options)
    steps = plan.steps_per_epoch(examples, recipe)
    return [i for step in range(steps) for i in plan.batch(examples, recipe, number * steps + step + 1)]


@given(st.integers(1, 60), st.integers(1, 70), st.integers(0, 5), st.integers(0, 2**32 - 1))
def test_an_epoch_holds_every_example_once_in_an_order_that_only_seed_and_epoch_decide(n, size, number, seed):
    order = epoch(n, number, batch_size=size, seed=seed)
    assert sorted(order) == list(range(n))
    assert order == epoch(n, number, batch_size=1, seed=seed, lr=1, max_steps=7)


def test_the_order_is_the_same_on_every_machine_and_differs_by_seed_and_epoch():
    assert epoch(8, 0) == [7, 3, 2, 6, 5, 0, 1, 4]
    assert len({tuple(epoch(20, number, seed=seed)) for number in (0, 1) for seed in (0, 1)}) == 4


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({}, 150),
        ({"max_steps": 999}, 999),
        ({"epochs": 1, "max_steps": 999}, 50),
        ({"epochs": 1, "max_steps": 9}, 9),
        ({"epochs": 1.1}, 55),
        ({"epochs": 1e-9}, 1),
    ],
)
def test_epochs_and_maximum_steps_decide_the_length(options, steps):
    assert Recipe(batch_size=2, **options).steps(99) == steps


def test_the_rate_warms_up_and_falls_to_a_tenth():
    rates = [plan.learning_rate(1, step, 105) for step in range(1, 106)]
    assert rates[:6] == pytest.approx([n / 6 for n in range(1, 7)])
    assert rates[5:] == sorted(rates[5:], reverse=True)
    assert rates[-1] == pytest.approx(0.1)
    assert plan.learning_rate(1, 1, 1) == 1


@given(st.lists(st.integers(1, 50)), st.integers(0, 200))
def test_passes_hold_everything_once_within_the_budget(lengths, budget):
    groups = by_length(lengths, int, budget)
    assert sorted(length for group in groups for length in group) == sorted(lengths)
    assert all(len(group) == 1 or len(group) * max(group) <= budget for group in groups)


def test_validation_comes_ten_times_unless_that_is_too_dear():
    recipe = Recipe(max_steps=1000)
    assert [plan.validation_interval(9999, rows, recipe) for rows in (16, 1600)] == [100, 400]
