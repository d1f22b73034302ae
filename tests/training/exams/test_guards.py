"""Guards, and going back to a version of the exam."""

import pytest

from nodeagent.protocol.specs import TRAIN_ROWS
from tests.support.people import STUDENT, colours_csv
from tests.support.stand_in import StandIn, right, wrong
from training.models import Project

PROJECT = "projects/owner/colours"


def guard(owner, name="old", start=1000):
    return owner.api(
        "PUT", f"{PROJECT}/guards/{name}", {"dataset": owner.dataset(colours_csv(40, start))["id"]}
    )


def is_old(row):
    return int(row["messages"][0]["content"].split()[1]) >= 1000


@pytest.mark.parametrize(("forgets", "verdict"), [(True, "worse"), (False, "better")])
def test_a_round_that_forgets_a_guard_is_not_promoted(owner, staff, forgets, verdict):
    guard(owner)
    round = owner.train()
    StandIn(owner).work(
        adapter=lambda row: wrong(row) if forgets and is_old(row) else right(row),
        bare=lambda row: right(row) if is_old(row) else wrong(row),
    )
    found = owner.round(round)
    assert (found["state"], found["score"], found["verdict"]) == ("done", 1, verdict)
    assert (found["guards"][0]["score"], found["guards"][0]["baseline_score"]) == (1 - forgets, 1)
    assert staff.request("POST", f"rounds/{round.pk}/promote").status_code == (409 if forgets else 200)


def test_a_guard_that_comes_later_must_be_sat_and_one_that_goes_need_not(owner):
    round, box = owner.train(), StandIn(owner)
    box.work()
    guard(owner)
    gate = f"rounds/{round.pk}/gate"
    assert "has not sat guard old" in owner.api("GET", gate)["checks"][1]["sentence"]
    assert owner.api("POST", gate)["pending"]
    box.work()
    assert owner.api("GET", gate)["checks"][-1]["name"] == "No worse on guard old"
    guard(owner, start=2000)
    assert not owner.api("GET", gate)["passed"]
    owner.api("DELETE", f"{PROJECT}/guards/old")
    assert owner.api("GET", gate)["passed"]
    owner.api("DELETE", f"rounds/{round.pk}")


def test_a_guards_rows_are_never_trained_on(owner):
    guard(owner, start=0)
    round, box = owner.train(), StandIn(owner)
    box.take()
    assert round.split["overlap"] == 40 and "item 7 is" not in str(box.rows(TRAIN_ROWS))
    assert "for good" in owner.refusal("PUT", f"{PROJECT}/guards/all", {"dataset": round.datasets.get().pk})


def test_a_trial_sits_a_guard_and_leaves_the_exam(owner):
    exam = owner.train().exam
    guard(owner)
    new = {"project": "colours", "students": [STUDENT]}
    assert "It has: old" in owner.refusal("POST", "trials", new | {"guard": "odd"})
    assert owner.api("POST", "trials", new | {"guard": "old"})["exam"]["guard"] == "old"
    assert Project.objects.get().exam == exam


def test_an_exam_is_downloaded_as_itself_and_gone_back_to(owner):
    first = owner.train().exam
    download = b"".join(owner.request("GET", f"{PROJECT}/exams/1/download"))
    owner.train(exam=owner.dataset(colours_csv(40, 1000))["id"])
    assert [(each["version"], each["present"]) for each in owner.api("GET", f"{PROJECT}/exams")] == [
        (2, True),
        (1, False),
    ]
    owner.api("POST", f"{PROJECT}/exams/1/use")
    assert owner.train().exam == first
    assert (
        owner.train("other", exam=owner.dataset(download, "exam.jsonl")["id"]).exam.file.sha256
        == first.file.sha256
    )
    assert "no exam of version 9" in owner.refusal("POST", f"{PROJECT}/exams/9/use")
