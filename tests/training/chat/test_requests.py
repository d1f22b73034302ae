"""Kept requests, feedback, and the datasets that are made of them."""

from datetime import timedelta

import pytest
from django.db.models import F, Sum
from django.utils import timezone

from machines import chores
from tests.support.chat_service import completion
from tests.support.chatting import item, promoted, trained
from tests.support.people import colour_pairs
from tests.support.stand_in import StandIn
from training.datasets import editing, lifecycle, objectives
from training.models import Dataset, KeptRequest, Serving
from training.requests import finding, keeping
from training.requests.masking import masked
from webapp.accounts.models import User

SECRET = "sk-" + "a1" * 20


def answers(dataset):
    return {
        row["messages"][-2]["content"]: (row["messages"][-1]["content"], row.get("by"))
        for row in objectives.taken(dataset.rows(), "sft")
    }


def assert_counted():
    assert Serving.objects.get().kept_bytes == (KeptRequest.objects.aggregate(size=Sum("size"))["size"] or 0)


def test_requests_are_kept_only_when_and_while_the_project_says(owner, project):
    project.ask(item(1)), project.ask(item(2)), project.ask(item(3), store=False)
    assert [each["prompt"] for each in project.kept()] == [item(2), item(1)]
    assert owner.user.used_bytes == Serving.objects.get().kept_bytes > 0
    KeptRequest.objects.filter(prompt=item(1)).update(at=F("at") - timedelta(days=31))
    Serving.objects.update(look_at=timezone.now())
    chores.find_missed()
    assert [each["prompt"] for each in project.kept()] == [item(2)]
    project.serve(keep_days=0)
    project.ask(item(4))
    chores.find_missed()
    assert not project.kept() and not owner.user.used_bytes


def test_keeping_never_fails_an_answer(project, monkeypatch):
    User.objects.update(quota_gib=1e-9)
    assert project.ask(item(1)).content() == "green" and project.serving()["last_hour"]["unkept"] == 1
    User.objects.update(quota_gib=None)
    assert project.ask("a \0 red").content() == "red" and len(project.kept()) == 1
    monkeypatch.setattr(keeping, "keep", lambda *_: 1 / 0)
    assert project.ask(item(1)).content() == "green"


@pytest.mark.parametrize(
    "private",
    [
        "a.b+c@mail.example.org",
        "+44 20 7946 0958",
        "(415) 555-0132",
        "415-555-0132",
        "020 7946 0958",
        "+4915112345678",
    ],
)
def test_addresses_and_numbers_are_masked(private):
    assert masked(f"To {private}.") == f"To [{'e-mail' if '@' in private else 'phone'}]."


@pytest.mark.parametrize(
    "plain",
    ["2026-12-31 10:30", "01.02.2026", "order 123456789", "0.123456789", "1,000,000.50", "10.0.0.1", "@home"],
)
def test_dates_amounts_and_ids_are_not(plain):
    assert masked(plain) == plain


def test_masks_cover_answers_and_corrections_and_secrets_stay_out_of_datasets(project, teacher):
    project.serve(masks=True)
    asked = project.ask("mail ada@example.org")
    assert asked.content() == "ada@example.org"
    project.feedback(asked, correction="call 415-555-0132")
    project.ask(f"{SECRET} is red")
    assert [each["prompt"] for each in project.kept("secrets")] == [f"{SECRET} is red"]
    stored = str(list(KeptRequest.objects.values()))
    assert "example.org" not in stored and "555" not in stored.partition("call")[2][:20]
    assert answers(project.dataset()) == {"mail [e-mail]": ("[e-mail]", "endpoint:big (large)")}
    assert_counted()


def test_an_apps_feedback_covers_its_own_completions_and_waits_to_be_accepted(owner, outsider, project):
    first, second = project.ask(item(1)), project.ask(item(2))
    other = project.api("POST", "tokens", {"name": "other"})["token"]
    assert [project.feedback(first, token, good=True).status_code for token in (other, outsider.token)] == [
        404,
        404,
    ]
    assert [
        project.feedback(first, **bad).status_code for bad in ({}, {"good": "no"}, {"correction": {}})
    ] == [400] * 3
    assert not project.feedback(first, correction="teal").json()["accepted"]
    project.feedback(second, good=False)
    assert answers(before := project.dataset())[item(1)] == ("green", "endpoint:big (large)")
    assert project.dataset() == before
    assert project.api("POST", "requests/accept", {"show": "waiting"}) == {"count": 2}
    assert answers(project.dataset()) == {item(1): ("teal", None)}
    assert project.feedback(first, correction="again").status_code == 409
    assert project.feedback(first, owner.token, correction={"role": "assistant", "content": "jade"}).json()[
        "accepted"
    ]
    project.ask(item(1))
    assert answers(project.dataset()) == {item(1): ("jade", None)}


def test_a_dataset_has_no_duplicates_and_keeps_a_conversation_on_one_side(project, teacher):
    for texts in ([item(1)], [item(1)], [item(1), "green", item(2)], [item(3)]):
        project.ask(*texts)
    teacher.answer = lambda _: completion("cut o", "length")
    project.ask(item(4))
    opening, later, other = project.dataset().rows()
    assert opening["group"] == later["group"] != other["group"]
    assert [(turn["role"], turn.get("weight")) for turn in later["messages"]] == [
        ("user", None),
        ("assistant", 0),
        ("user", None),
        ("assistant", None),
    ]


def test_system_prompts_that_vary_stay_in_the_rows(project):
    project.ask(item(1), system="One."), project.ask(item(1), system="Two.")
    assert [row["messages"][0]["content"] for row in project.dataset().rows()] == ["One.", "Two."]


def test_the_adapters_own_answers_are_learned_only_if_a_person_approves_them(owner, staff, project, box):
    promoted(staff, box, trained(owner, box))
    project.serve(route="student")
    box.start().answers = lambda _: ("mine", 0.9)
    liked, _ = project.ask(item(1)), project.ask(item(2))
    assert "no request with a teacher's answer" in owner.refusal(
        "POST", "projects/owner/colours/requests/dataset"
    )
    project.feedback(liked, owner.token, good=True)
    [row] = project.dataset().rows()
    assert (row["messages"][-1]["content"], row["unexamined"]) == ("mine", True)


def test_a_round_trains_on_old_rows_too_and_is_examined_only_on_what_was_drawn(owner, staff, project, box):
    first = promoted(staff, box, trained(owner, box))
    project.fill(100, start=1000)
    project.dataset()
    keeping.drop(
        first.project_id, list(KeptRequest.objects.values_list("pk", flat=True))
    )  # as when they expire
    project.fill(300, start=2000)
    KeptRequest.objects.update(drawn=False)
    round = trained(owner, box, datasets=[project.dataset().pk], no_exam=False)
    assert sum(each.findings.kept for each in round.datasets.all()) == 200 + 100 + 300
    assert {row["messages"][0]["content"] for row in round.exam.rows} <= set(map(item, range(1000, 1100)))
    assert round.exam.labelled_by == "endpoint:big (large)"


def test_deleting_names_the_datasets_that_still_hold_it_and_later_ones_leave_it_out(project):
    project.fill(3)
    first = project.dataset()
    project.fill(1, start=3)
    newest, *_, oldest = (each["id"] for each in project.kept())
    assert project.api("POST", "requests/delete", {"ids": [newest]}) == {"deleted": 1, "datasets": []}
    assert project.api("POST", "requests/delete", {"ids": [oldest]}) == {"deleted": 1, "datasets": [first.pk]}
    assert set(answers(project.dataset())) == {item(1), item(2)} and item(0) in answers(first)
    assert_counted()
    project.fill(1, start=4)
    for _ in range(2):  # also when the datasets between are deleted
        latest = project.dataset()
        assert set(answers(latest)) == {item(1), item(2), item(4)}
        Dataset.objects.filter(pk__gt=first.pk, pk__lte=latest.pk).delete()


def test_a_search_reads_a_stretch_at_a_time(owner, project, monkeypatch):
    monkeypatch.setattr(finding, "SEARCHED", 5)
    project.fill(12)
    project.ask('say "É%" red')
    found, before = [], ""
    while before is not None:
        page = project.api("GET", f"requests?show=all&search=IS+RED{before and f'&before={before}'}")
        found, before = found + [each["prompt"] for each in page["items"]], page["older"]
    assert found == [item(8), item(4), item(0)]
    assert len(project.kept(search="%25")) == len(project.kept("review", '"É')) == 1


def test_requests_are_reviewed_one_after_another(owner, project):
    project.fill(3)
    newest, middle, oldest = (f"/requests/{each['id']}/?show=review" for each in project.kept())
    assert owner.browser.post(newest, {"verdict": "good"})["Location"] == middle
    assert owner.browser.post(middle, {"verdict": "correct", "correction": "a\r\nb"})["Location"] == oldest
    assert owner.browser.post(oldest, {"verdict": "bad"})["Location"].endswith("/requests/?show=review")
    assert answers(project.dataset()) == {item(2): ("blue", None), item(1): ("a\nb", None)}


def test_corrections_become_pairs_and_thumbs_ratings(owner, project):
    given = [{"correction": "teal"}, {"good": True}, {"good": False}, {}]
    for number, feedback in enumerate(given):
        asked = project.ask(item(number))
        assert not feedback or project.feedback(asked, owner.token, **feedback).status_code == 200
    rows = list((dataset := project.dataset()).rows())
    assert [(row.get("good"), "rejected" in row) for row in rows] == [
        (None, True),
        (True, False),
        (False, False),
        (None, False),
    ]
    assert (rows[0]["messages"][-1]["content"], rows[0]["rejected"]["content"]) == ("teal", "red")
    again = owner.dataset(b"".join(owner.request("GET", f"datasets/{dataset.pk}/download")), "again.jsonl")
    assert lifecycle.digest_of(Dataset.objects.get(pk=again["id"])) == lifecycle.digest_of(dataset)
    sizes = {
        name: owner.train(datasets=[dataset.pk], no_exam=True, **how).split["train"]
        for name, how in {"usual": {}, "dpo": {"objective": "dpo"}, "kto": {"objective": "kto"}}.items()
    }
    assert sizes == {"usual": 3, "dpo": 1, "kto": 3}


def test_edits_of_a_dataset_of_requests_last_into_the_next(owner, project):
    project.fill(4)
    first = project.dataset()
    editing.draft(owner.user, first, 0, lambda _: None)
    editing.draft(owner.user, first, 1, lambda row: editing.rewritten(row, [item(1), "teal"]))
    editing.save(owner.user, first)
    project.fill(1, start=4)
    found = answers(project.dataset())
    assert list(found) == [item(n) for n in (1, 2, 3, 4)] and found[item(1)] == ("teal", None)


def test_a_round_from_traffic_takes_the_newest_of_the_examples_behind_what_is_live(owner, staff, project):
    first, box = owner.train(), StandIn(owner)
    box.work()
    tuned = owner.train(content=colour_pairs(), parent=first.pk)
    box.work()
    staff.api("POST", f"rounds/{tuned.pk}/promote")
    editing.draft(owner.user, first.datasets.get(), 0, lambda _: None)
    edited = editing.save(owner.user, first.datasets.get())
    project.fill(4, start=900)
    requests = project.dataset()
    for given in ([requests.pk], [requests.pk, edited.pk]):
        assert set(owner.train(datasets=given).datasets.all()) == {requests, edited}
