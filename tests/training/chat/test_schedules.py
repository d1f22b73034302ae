"""Scheduled rounds, promotions that nobody looks at, and trusted sittings."""

from datetime import timedelta

import pytest
from django.utils import timezone

from machines import chores, dispatch
from machines.models import Machine
from tests.support.people import STUDENT
from tests.support.stand_in import right, wrong
from training.models import Project, Round, Schedule

API = "projects/owner/colours/schedule"


@pytest.fixture
def schedule(project):
    project.api("PUT", "schedule", {"cron": "0 3 * * *", "min_rows": 300, "student": STUDENT})


def come_due(days=0):
    Schedule.objects.update(next_at=timezone.now() - timedelta(days=days))
    return outcome()


def outcome():
    for _ in range(3):
        chores.find_missed()
    return Schedule.objects.get().outcome


def let_it_promote_itself(staff):
    fields = {"min_groups": 30, "alpha": 0.05, "min_class_rows": 5, "promotes_itself": "on"}
    staff.browser.post(f"/admin/training/project/{Project.objects.get().pk}/change/", fields)


def test_it_says_why_it_did_not_run_and_a_missed_time_runs_once(project, box, schedule):
    project.fill(299)
    assert come_due() == "It did not run. It needs 300 requests with new labels, and has 299."
    project.fill(101, start=299)
    assert come_due(days=9) == f"It has started {Round.objects.get()}."
    assert Schedule.objects.get().next_at > timezone.now()
    assert come_due() == f"It did not run, because {Round.objects.get()} has not ended."
    box.work()
    assert "asked staff to promote" in outcome() and Round.objects.get().requested_at
    assert come_due().endswith("and has 0.")


def test_a_round_that_fails_or_gains_nothing_is_not_put_forward(project, box, schedule):
    project.fill(400)
    come_due()
    box.take()
    box.report("failed", detail="No such student.")
    assert outcome().endswith("is not promoted. It is failed. No such student.")
    assert "has started" in come_due()  # its rows are still new
    box.work(adapter=wrong)
    assert "The gate says “cannot tell”" in outcome() and not Round.objects.exclude(requested_at=None)


def test_a_time_or_a_cap_that_cannot_be_kept_is_refused(owner, project, box):
    for new, words in [
        ({"cron": "every night"}, "five fields"),
        ({"cron": "0 0 31 2 *"}, "five fields"),
        ({"cron": "* * * * * *"}, "five fields"),
        ({"cron": "@daily", "max_cost": 1}, "needs an hourly price"),
        ({"cron": "@daily", "launch": "modal"}, "needs a limit"),
    ]:
        assert words in owner.refusal("PUT", API, new)
    owner.api("PUT", API, {"cron": "@daily"})
    assert owner.api("PUT", API, {"off": True})["next_at"] is None


def test_a_project_that_promotes_itself_sits_only_on_trusted_machines(owner, staff, project, box, schedule):
    let_it_promote_itself(staff)
    project.fill(400)
    come_due()
    box.work()
    assert "needs a machine that staff trust; box is not one" in owner.round(Round.objects.get())["reason"]
    staff.browser.post("/admin/machines/machine/", {"action": "trust", "_selected_action": box.machine.pk})
    dispatch.place_jobs()
    box.work()
    assert "has promoted itself. Try 1 against the bare student needs p ≤ 0.025" in outcome()
    promotion = Project.objects.get().live
    assert promotion.by == staff.user and promotion.evidence["sat_on"].count("owner/box (trusted)") == 2


def test_each_try_against_one_adapter_must_pass_a_stricter_level(staff, project, box, schedule):
    def nearly_bare(row):
        return right(row) if int(row["key"], 16) % 2 or row["key"] in fixed else wrong(row)

    Machine.objects.update(trusted=True)
    let_it_promote_itself(staff)
    project.fill(400)
    come_due()
    fixed = set()
    box.work(adapter=nearly_bare, bare=nearly_bare)
    assert "cannot tell" in outcome()
    fixed = set([row["key"] for row in Project.objects.get().exam.rows if not int(row["key"], 16) % 2][:6])
    project.fill(300, start=400)
    come_due()
    box.work(adapter=nearly_bare)
    assert "asked staff to promote" in (said := outcome()) and not Project.objects.get().live
    assert said.endswith("Try 2 against the bare student needs p ≤ 0.0083, and has p = 0.016.")
    page = staff.page(f"/rounds/{Round.objects.first().pk}/promotion/")
    assert "Corrected for 2 tries at this exam, p = 0.031" in page
