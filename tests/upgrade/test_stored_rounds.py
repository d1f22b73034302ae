"""Rounds that 8b90512 stored have the states, costs and scores that they had, and go on."""

import json
from pathlib import Path

import pytest

from machines.models import Attempt, Job, Machine
from tests.support.people import Person
from tests.support.stand_in import StandIn
from training.models import Mark, Round
from webapp.operations import restore

HERE = Path(__file__).parent
SAID = json.loads((HERE / "said.json").read_text())
# Each with the value that says what those rounds did.
ADDED_OPTIONS = {"thinking": False, "early_stop": False, "search": None}
ADDED_OPTIONS |= {"objective": "sft", "beta": 0.1, "samples": 8}
ADDED_TO_EXAMS = {"labelled_by": "", "judge": "", "rubric": "", "judge_agreement": None, "guard": ""}


@pytest.fixture
def owner(hub_db):
    restored = restore.read(HERE / "hub.tar.gz")
    assert not restored.missing + restored.damaged
    return Person("owner")


def test_the_api_says_what_it_said(owner):
    assert {each["state"] for each in SAID["rounds"]} == set(Job.State)
    for then in SAID["rounds"]:
        now = owner.api("GET", f"rounds/{then['id']}")
        then["options"] |= ADDED_OPTIONS
        then["exam"] = then["exam"] and then["exam"] | ADDED_TO_EXAMS
        live = any(attempt["state"] == "live" for attempt in then["attempts"])
        changing = {"cost", "attempts", "reason", "cause"} if live else set()  # its machine is not connected
        assert {name: now[name] for name in then.keys() - changing} == {
            name: then[name] for name in then.keys() - changing
        }
        assert Round.objects.in_state(then["state"]).filter(pk=then["id"]).exists()
        owner.page(then["url"])
    trial = owner.api("GET", "trials/1")
    assert (trial["state"], [each["score"] for each in trial["entries"]]) == (
        "done",
        [each["score"] for each in SAID["trial"]["entries"]],
    )
    for sitting, marks in SAID["marks"].items():
        assert [row["mark"] for row in owner.api("GET", f"sittings/{sitting}/answers")] == marks
    assert Mark.objects.count() == sum(map(len, SAID["marks"].values()))
    assert Attempt.objects.get(state="live").cost_allowed == pytest.approx(0.8, abs=0.01)
    assert not Job.objects.filter(log_bytes=0).exists()


def test_a_round_that_was_wedged_or_stopped_goes_on(owner):
    Machine.objects.filter(name="two").update(name="earlier")
    two = StandIn(owner, "two")
    two.work()
    assert Round.objects.filter(project__name="wedged").first().status.state == "done"
    for name in ("stop", "failed"):
        round = Round.objects.get(project__name=name)
        owner.api("POST", f"rounds/{round.pk}/resume", {"anywhere": True})
        two.work()
        assert (owner.round(round)["state"], bool(owner.round(round)["verdict"])) == ("done", True)


def test_a_stored_project_is_shared_with_its_datasets_and_its_rounds_are_repeated(owner):
    round, member = Round.objects.in_state("done").filter(continues=None).last(), Person("member")
    owner.api("PUT", f"projects/{round.project}/members", {"user": "member", "role": "editor"})
    new = {"project": str(round.project), "config": member.api("GET", f"rounds/{round.pk}/config")["toml"]}
    again = Round.objects.get(pk=member.api("POST", "rounds", new)["id"])
    inputs = [
        {each.name: each.file.sha256 for each in own.job.files.filter(role="input")} for own in (round, again)
    ]
    assert inputs[0] == inputs[1] != {} and again.options.recipe == round.options.recipe
