"""What a round gets where its owner names no rate or no length."""

import pytest

from nodeagent.protocol.specs import Recipe
from tests.support import hugging_face
from training.models import Round
from training.rounds.recipes import default_rate, fill_in
from training.web.new_views import choices_of


@pytest.mark.parametrize(
    ("parameters", "change", "rate"),
    [
        (1000, {}, 2e-3),
        (135e6, {}, 2e-3),
        (360e6, {}, 1.4e-3),
        (1.7e9, {"method": "qlora"}, 8.6e-4),
        (8e9, {}, 5.1e-4),
        (32e9, {}, 3.2e-4),
        (None, {}, 1e-3),
        (135e6, {"rank": 64}, 1e-3),
        (135e6, {"batch_size": 4}, 1e-3),
        (135e6, {"rank": 4, "batch_size": 64}, 2e-3),
        (8e9, {"method": "full", "batch_size": 1}, 3e-5),
    ],
)
def test_the_rate_falls_with_a_larger_student_a_higher_rank_and_a_smaller_batch(parameters, change, rate):
    assert default_rate(Recipe(**change), parameters) == rate


@pytest.mark.parametrize("continues", [False, True])
@pytest.mark.parametrize(("objective", "rate"), [("dpo", 1.4e-4), ("kto", 4e-4), ("reward", 2e-4)])
def test_the_other_objectives_get_the_rates_that_were_measured(objective, rate, continues):
    recipe = Recipe(objective=objective, scorer="exact" if objective == "reward" else None)
    fill_in(recipe, {"objective"}, 135e6, continues)
    assert recipe.lr == rate


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, (2e-3, True)),
        ({"lr": 2e-4}, (2e-4, True)),
        ({"epochs": None, "max_steps": None}, (2e-3, True)),
        ({"epochs": 3}, (2e-3, False)),
        ({"max_steps": 9, "early_stop": True}, (2e-3, False)),
        ({"early_stop": False}, (2e-3, False)),
    ],
)
def test_the_job_gets_what_was_given_and_defaults_for_the_rest(owner, monkeypatch, given, expected):
    with hugging_face.serving(monkeypatch):
        recipe = owner.train(student="acme/small", **given).job.spec["recipe"]
    assert (recipe["lr"], recipe["early_stop"]) == expected


def test_starting_again_leaves_a_default_rate_open_even_once_a_folders_size_is_known(owner):
    left, given = owner.train(), owner.train(lr=2e-4)
    Round.objects.update(parameters=135_000_000)
    assert [choices_of(Round.objects.get(pk=each.pk))["lr"] for each in (left, given)] == [None, 2e-4]
