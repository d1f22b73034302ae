"""Rounds that learn from pairs, ratings and rewards, as the hub sees them."""

import pytest

from nodeagent.protocol.events import Sample, Samples, Step
from nodeagent.protocol.specs import TRAIN_ROWS
from tests.support.people import COLOURS, STUDENT, colour_pairs, jsonl
from tests.support.stand_in import StandIn, right, wrong
from training.models import Choice, Project


@pytest.fixture
def box(owner):
    return StandIn(owner)


def ratings(rows=400):
    return jsonl(
        {"prompt": f"item {n}", "completion": COLOURS[n % 4], "label": bool(n % 3)} for n in range(rows)
    )


def prompts(rows):
    return {row["messages"][0]["content"] for row in rows}


def test_pairs_choose_dpo_and_the_held_out_ones_go_through_the_gate(owner, staff, box):
    round = owner.train(content=colour_pairs())
    spec, trained = box.take().job.spec, box.rows(TRAIN_ROWS)
    assert spec["recipe"]["objective"] == "dpo" and not spec["recipe"]["early_stop"]
    assert all(row["rejected"]["content"] == "grey" for row in trained)
    box.work()
    found, project = owner.round(round), Project.objects.get()
    assert not project.exam and not prompts(trained) & prompts(project.preference_exam.rows)
    assert (found["exam"]["scorer"], found["score"], found["baseline_score"]) == ("preference", 1, 0)
    assert found["verdict"] == "better" and found["answer_bytes"] < found["baseline_answer_bytes"]
    assert "shorter" in owner.page(round.get_absolute_url())
    staff.api("POST", f"rounds/{round.pk}/promote")
    assert owner.train(content=colour_pairs()).exam == project.preference_exam


def test_a_round_that_wins_on_pairs_and_forgets_the_ordinary_exam_is_refused(owner, staff, box):
    first = owner.train()
    box.work(adapter=lambda row: "grey" if "rejected" in row else right(row))
    staff.api("POST", f"rounds/{first.pk}/promote")
    round = owner.train(content=colour_pairs(), parent="live")
    assert (
        prompts(round.exam.rows) == prompts(Project.objects.get().exam.rows)
        and round.options.lr < first.options.lr
    )

    def answer(row):
        is_new = box.attempt.job.sitting.adapter != Project.objects.get().live.round.adapter
        return right(row) if is_new == ("rejected" in row) else wrong(row)

    box.work(adapter=answer)
    found = owner.round(round)
    assert (found["score"], found["verdict"], found["guards"][0]["score"]) == (1, "worse", 0)
    assert "too large for chance" in staff.refusal("POST", f"rounds/{round.pk}/promote")


def test_examples_after_pairs_are_examined_on_the_rows_that_are_held_out_already(owner):
    data = owner.dataset(colour_pairs())["id"]
    pairs, examples = owner.train(datasets=[data]), owner.train(datasets=[data], objective="sft")
    assert examples.exam.scorer == "exact" and prompts(examples.exam.rows) == prompts(pairs.exam.rows)
    assert examples.split["train"] == pairs.split["train"]


def test_ratings_choose_kto_and_each_is_used_once_in_the_exam(owner, box):
    round = owner.train(content=ratings())
    box.take()
    trained, rows = box.rows(TRAIN_ROWS), round.exam.rows
    held = prompts(rows) | prompts(row["rejected_after"] for row in rows)
    assert round.options.objective == "kto" and {row["good"] for row in trained} == {True, False}
    assert len(held) == 2 * len(rows) >= 60 and not held & prompts(trained)
    download = owner.request("GET", "projects/owner/colours/exams/1/download")
    again = owner.dataset(b"".join(download), "exam.jsonl")
    assert (again["report"]["good"], again["report"]["bad"]) == (len(rows), len(rows))


@pytest.mark.parametrize(
    ("objective", "fields", "each"), [("kto", {"messages", "good"}, 2), ("sft", {"messages"}, 1)]
)
def test_pairs_serve_other_objectives_too(owner, box, objective, fields, each):
    round = owner.train(content=colour_pairs(), objective=objective)
    box.take()
    assert [set(row) for row in box.rows(TRAIN_ROWS)] == [fields] * (each * round.split["train"])


def test_what_cannot_work_is_refused_at_once(owner):
    plain, pairs = owner.dataset()["id"], owner.dataset(colour_pairs(), "pairs.jsonl")["id"]

    def refusal(*datasets, **new):
        return owner.refusal(
            "POST", "rounds", {"project": "p", "student": STUDENT, "datasets": datasets} | new
        )

    assert "needs pairs" in refusal(plain, objective="dpo")
    assert "Choose the objective" in refusal(plain, pairs)
    assert "right or wrong" in refusal(plain, objective="reward", scorer="chrf")
    assert "dpo and kto" in refusal(plain, beta=0.5)
    assert "can answer already" in refusal(pairs, method="scratch")


def test_a_reward_round_has_the_projects_scorer_and_shows_what_it_samples(owner, box):
    round = owner.train(objective="reward")
    spec = box.take().job.spec
    assert (spec["scorer"], spec["answer_limit"], spec["recipe"]["batch_size"]) == ("exact", 24, 8)
    counts = {"groups": 40, "skipped": 39, "solved": 0}
    shown = Samples(step=1, prompt="<i>asked", reference="red", answers=[Sample(text="<b>blue", reward=0)])
    box.send(Step(step=1, steps=9, loss=0, reward=0.25, distance=0.5, **counts), shown)
    assert owner.api("GET", f"rounds/{round.pk}/chart")["measures"] == {
        "reward": [[1, 0.25]],
        "distance": [[1, 0.5]],
    }
    page = owner.page(round.get_absolute_url())
    assert "&lt;b&gt;blue" in page and "Train on examples first" in page


def test_free_text_cannot_be_rewarded(owner):
    essays = jsonl(
        {"prompt": f"item {n}", "answer": f"It has {n} sides, as far as I know"} for n in range(100)
    )
    assert "right or wrong" in owner.round(owner.train(content=essays, objective="reward"))["reason"]


def test_blind_choices_become_pairs_that_are_examined_on_and_never_trained(owner, box):
    round = owner.train()
    box.work()
    round.refresh_from_db()
    for row in range(3):
        Choice.objects.create(first=round.baseline, second=round.sitting, row=row, by=owner.user, gain=1)
    made = owner.api("POST", "projects/owner/colours/requests/dataset")["id"]
    more = owner.dataset(colour_pairs(20, start=1000), "more.jsonl")["id"]
    later = owner.train(datasets=[made, more], objective="dpo")
    assert [row["rejected"]["content"][:7] for row in later.exam.rows].count("no idea") == 3
    assert later.split["train"] + later.split["validation"] == 20


def test_too_few_pairs_for_an_exam_still_sit_the_ordinary_one(owner, box):
    owner.train()
    round = owner.train(content=colour_pairs(20, start=1000))
    box.work()
    found = owner.round(round)
    assert (found["state"], found["exam"], found["guards"][0]["score"]) == ("done", None, 1)
    assert "Further exams" in owner.page(round.get_absolute_url())
