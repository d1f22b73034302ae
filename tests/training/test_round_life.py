import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from machines.models import Job
from tests.support import forms
from tests.support.chatting import promoted
from tests.support.people import STUDENT
from tests.support.stand_in import StandIn, wrong
from training.models import Round
from webapp.cli.progress import describe_round


def test_a_round_trains_then_sits_beside_its_bare_student(owner):
    round = owner.train()
    assert owner.round(round)["reason"] == "No machine has joined yet."
    StandIn(owner).work()
    shown = owner.round(round)
    assert (shown["state"], shown["baseline_score"], shown["score"], shown["verdict"]) == (
        "done",
        0,
        1,
        "better",
    )
    assert "100.0%" in owner.page(round.get_absolute_url())


def test_a_round_says_at_once_that_its_machine_has_gone_and_that_it_is_back(owner, monkeypatch):
    round, box, woken = owner.train(), StandIn(owner), []
    box.take()
    monkeypatch.setattr("machines.wake.send", lambda groups: woken.extend(groups))
    box.connection.close()
    shown = owner.round(round)
    assert (shown["state"], shown["cause"]) == ("running", "disconnected")
    assert "box has lost its connection" in owner.page(round.get_absolute_url())
    box.beat()
    assert not owner.round(round)["reason"] and woken.count(f"job-{round.job_id}") == 2


def test_a_round_is_running_between_its_jobs(owner):
    round, box = owner.train(), StandIn(owner)
    box.take()
    box.finish_training()
    assert (owner.round(round)["state"], owner.round(round)["score"]) == ("running", None)


def test_a_rounds_sittings_go_before_the_next_rounds_training(owner):
    _, _, box = owner.train(), owner.train(), StandIn(owner)
    box.take()
    box.finish_training()
    assert box.take().job.kind == "exam"


def test_a_failed_sitting_keeps_the_adapter_and_resumes_alone(owner):
    round, box = owner.train(), StandIn(owner)
    box.take()
    box.finish_training()
    for _ in range(2):
        box.take()
        box.report("failed", detail="No room.")
    failed = owner.round(round)
    assert failed["state"] == "failed" and "No room." in failed["reason"] and failed["adapter"]
    owner.api("POST", f"rounds/{round.pk}/resume")
    box.work()
    assert (owner.round(round)["state"], len(owner.round(round)["attempts"])) == ("done", 1)


def test_cancel_spares_a_sitting_that_another_round_awaits(owner):
    first, second = owner.train(), owner.train()
    boxes = [StandIn(owner, "one"), StandIn(owner, "two")]
    for box in boxes:
        box.take()
    for box in boxes:
        box.finish_training()
    owner.api("POST", f"rounds/{first.pk}/cancel")
    assert owner.round(first)["state"] == "cancelled"
    for box in boxes * 2:
        box.work()
    assert [owner.round(round)["state"] for round in (first, second)] == ["cancelled", "done"]


def test_a_stopped_rounds_partial_adapter_is_examined_and_marked(owner):
    round, box = owner.train(), StandIn(owner)
    box.take()
    box.checkpoint(9)
    box.report("snapshot", cause="requested")
    owner.api("POST", f"rounds/{round.pk}/examine")
    box.work()
    shown = owner.round(round)
    assert (shown["state"], shown["partial"], shown["score"]) == ("stopped", True, 1)
    assert "-partial" in owner.request("GET", f"rounds/{round.pk}/download")["Content-Disposition"]
    assert "The partial adapter" in owner.page(round.get_absolute_url())
    assert owner.api("POST", f"rounds/{round.pk}/resume")["score"] is None


def test_a_key_makes_a_retry_return_the_same_round(owner):
    assert owner.train(key="k") == owner.train(key="k") != owner.train(key="other")


def test_a_project_remembers_its_student_and_system_prompt(owner):
    owner.train(system="Be brief.")
    assert (owner.train(student="").student, owner.train().system, owner.train(system="").system) == (
        STUDENT,
        "Be brief.",
        "",
    )


def test_a_round_that_loses_ground_shows_the_score_that_it_began_at(owner):
    parent, box = owner.train(), StandIn(owner)
    box.work()
    round = owner.train(parent=parent.pk)
    box.work(adapter=wrong)
    shown = owner.round(round)
    assert (shown["parent_score"], shown["score"], shown["rival"]) == (1, 0, "the bare student")
    assert f"continues round {parent.pk}, which scored 100.0%" in forms.words(
        owner.page(round.get_absolute_url())
    )
    assert f"100.0%, of round {parent.pk}" in describe_round(shown, "")


def test_a_parents_score_is_left_out_if_it_is_the_baseline_or_on_another_exam(owner, staff):
    parent, box = owner.train(), StandIn(owner)
    box.work()
    rescored = owner.train(parent=parent.pk, scorer="chrf")
    box.work()
    promoted(staff, box, rescored)
    from_live = owner.train(parent=rescored.pk)
    box.work()
    for round in (rescored, from_live):
        shown = owner.round(round)
        assert shown["verdict"] and shown["parent_score"] is None
        assert "which scored" not in owner.page(round.get_absolute_url())


def test_continuing_takes_the_adapter_its_rank_and_a_fifth_of_the_rate(owner):
    parent, box = owner.train(rank=4), StandIn(owner)
    box.work()
    assert "belongs to /models/tiny" in owner.refusal(
        "POST",
        "rounds",
        {"project": "colours", "datasets": [owner.dataset()["id"]], "parent": parent.pk, "student": "/x"},
    )
    owner.train(parent=parent.pk)
    box.take()
    briefing = box.api("GET", "node/attempt")
    assert (briefing["spec"]["recipe"]["rank"], briefing["spec"]["recipe"]["lr"]) == (4, pytest.approx(2e-4))
    assert "adapter.tar.gz" in [each["name"] for each in briefing["inputs"]]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"project": "no spaces"}, "letters, digits"),
        ({"batch_size": 0}, "batch_size"),
        ({"fit": True}, "number of hours"),
        ({"datasets": []}, "needs a dataset"),
        ({"epoch": 2}, "epoch"),
        ({"parent": "live"}, "no live adapter"),
    ],
)
def test_a_refused_round_leaves_nothing_behind(owner, change, words):
    new = {"project": "p", "student": STUDENT, "datasets": [owner.dataset()["id"]]}
    assert words in owner.refusal("POST", "rounds", new | change)
    assert owner.api("GET", "projects")["count"] == 0


def test_the_form_keeps_what_was_typed_when_it_refuses(owner):
    form = {
        "project": "p",
        "student": STUDENT,
        "datasets": owner.dataset()["id"],
        "system": "Mine.",
        "rank": 0,
    }
    page = owner.browser.post("/rounds/new/", form).content.decode()
    assert "Give 1 or more." in page and "Mine." in page


def test_only_an_ended_round_is_removed_and_its_files_go_with_it(owner):
    round, box = owner.train(), StandIn(owner)
    assert "Stop or cancel it first" in owner.refusal("DELETE", f"rounds/{round.pk}")
    box.work()
    round.refresh_from_db()
    files = [round.adapter, round.trained, *(each.file for each in round.job.files.all())]
    owner.api("DELETE", f"rounds/{round.pk}")
    assert not any(file.is_there for file in files)
    assert [job.title for job in Job.objects.all()] == ["exam 1 of colours for the bare student (tiny)"]


def test_listing_rounds_takes_the_same_queries_for_any_number(owner):
    def queries():
        with CaptureQueriesContext(connection) as captured:
            owner.api("GET", "rounds")
        return len(captured)

    box = StandIn(owner)
    owner.train()
    box.work()
    few = queries()
    for _ in range(3):
        owner.train()
    box.work()
    assert queries() == few


def test_a_removed_round_still_counts_as_a_try(owner):
    removed, kept = owner.train(), owner.train()
    StandIn(owner).work()
    owner.api("DELETE", f"rounds/{removed.pk}")
    assert owner.api("GET", f"rounds/{kept.pk}/gate")["rounds_sat"] == 2


def test_a_reused_sitting_stays_out_of_a_later_rounds_log(owner):
    box = StandIn(owner)
    for expected in (True, False):
        round = owner.train()
        box.work()
        assert ("for the bare student" in str(owner.api("GET", f"rounds/{round.pk}/log"))) == expected


def test_the_form_clears_a_system_prompt_only_if_it_showed_it(owner):
    form = {"project": "colours", "datasets": owner.train(system="Be brief.").datasets.get().pk}
    for address, expected in [("/rounds/new/", "Be brief."), ("/rounds/new/?project=colours", "")]:
        assert owner.browser.post(address, form).status_code == 302
        assert Round.objects.first().system == expected
