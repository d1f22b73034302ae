"""Repeating a round from its config, and comparing rounds."""

import tomllib

import pytest

from nodeagent.protocol.specs import TRAIN_ROWS, VALIDATION_ROWS
from tests.support.people import colour_pairs, colours_csv
from tests.support.stand_in import StandIn
from training.models import Round, Sides


def config_of(owner, round):
    return owner.api("GET", f"rounds/{round.pk}/config")["toml"]


def repeat(person, config, project="again", **new):
    return Round.objects.get(
        pk=person.api("POST", "rounds", {"project": project, "config": config} | new)["id"]
    )


def given_to_the_engine(round):
    files = {each.name: each.file.sha256 for each in round.job.files.filter(role="input")}
    assert {TRAIN_ROWS, VALIDATION_ROWS} <= files.keys()
    return files, {
        name: round.job.spec[name] for name in ("student", "system", "recipe", "scorer", "answer_limit")
    }


@pytest.fixture
def second(owner):
    """Its split depends on an earlier round, and its datasets are not in the order of their content."""
    owner.train(content=colours_csv(120))
    datasets = [owner.dataset(colours_csv(100, start), f"{start}.csv")["id"] for start in (300, 50)]
    return owner.train(datasets=datasets, system='Say "it".\r\n\x1b', lr=3e-4, seed=5)


def test_a_config_gives_the_engine_the_same_in_any_project_and_for_another_owner(owner, outsider, second):
    config, wanted = config_of(owner, second), given_to_the_engine(second)
    assert (
        given_to_the_engine(repeat(owner, config))
        == given_to_the_engine(repeat(owner, config, "colours"))
        == wanted
    )
    assert "lacks 300.csv" in outsider.refusal("POST", "rounds", {"project": "p", "config": config})
    downloads = [
        b"".join(owner.request("GET", f"datasets/{each.pk}/download")) for each in second.datasets.all()
    ]
    theirs = repeat(
        outsider, config, datasets=[outsider.dataset(each, "d.jsonl")["id"] for each in downloads]
    )
    assert (
        given_to_the_engine(theirs) == wanted
        and theirs.exam.row_count == second.split["held_out"] + second.split["overlap"]
    )


def test_a_round_from_before_splits_were_recorded_has_the_same_config(owner, second):
    config = config_of(owner, second)
    Sides.objects.all().delete()
    assert config_of(owner, second) == config


@pytest.mark.parametrize(
    "how", [{"content": colour_pairs(), "beta": 0.3}, {"objective": "reward", "no_exam": True}]
)
def test_other_objectives_and_what_they_continue_are_repeated(owner, how):
    first = owner.train()
    StandIn(owner).work()
    round = owner.train(parent=first.pk, **how)
    assert given_to_the_engine(repeat(owner, config_of(owner, round))) == given_to_the_engine(round)


def test_the_request_outranks_the_config_and_mistakes_are_named(owner, second):
    config = config_of(owner, second)
    changed = repeat(owner, config, lr=1e-3, max_steps=7, student="", name="faster")
    assert (changed.options.lr, changed.options.seed, changed.student) == (1e-3, 5, second.student)

    def refusal(text, **new):
        return owner.refusal("POST", "rounds", {"project": "p", "config": text} | new)

    assert "not TOML" in refusal("lr = ") and "learning_rate" in refusal("learning_rate = 1\n" + config)
    assert "other rows" in refusal(config, datasets=[owner.dataset(colours_csv(7))["id"]])
    owner.train("held", exam=owner.dataset(colours_csv(40, 300))["id"])
    assert "Use a new project" in repeat(owner, config, "held").status.reason
    assert tomllib.loads(config)["system"] == second.system


def test_a_comparison_has_only_what_differs_and_the_answers_side_by_side(owner):
    rounds, box = [], StandIn(owner)
    for lr, answer in ((1e-3, "red"), (2e-3, "blue"), (3e-3, "green")):
        rounds.append(owner.train(lr=lr, name=f"always {answer}"))
        box.work(adapter=lambda _, answer=answer: answer)
    owner.api("PATCH", f"rounds/{rounds[0].pk}", {"notes": "too slow"})
    found = owner.api("GET", "rounds/compare?" + "&".join(f"ids={each.pk}" for each in rounds))
    assert found["differing"] == ["lr"] and found["same_exam"]
    assert (found["rounds"][0]["name"], found["rounds"][0]["notes"]) == ("always red", "too slow")
    page = owner.page("/rounds/compare/?" + "&".join(f"round={each.pk}" for each in rounds))
    assert all(page.count(f'data-label="Round {each.pk}"') == 25 for each in rounds)
    assert "from 2 to 8" in owner.refusal("GET", f"rounds/compare?ids={rounds[0].pk}")
