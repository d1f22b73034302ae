"""What a round's job is given, and what its exam keeps, through the API."""

import json
from collections import Counter
from pathlib import Path

import pytest
from django.core.files.storage import default_storage
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from nodeagent.protocol import scorers
from nodeagent.protocol.rows import is_trained
from nodeagent.protocol.specs import TRAIN_ROWS, VALIDATION_ROWS
from tests.support.people import STUDENT, colours_csv
from training.models import Dataset, Project

PROJECT = "projects/owner/colours"


def given_rows(round, name):
    with round.job.files.get(name=name).file.open() as file:
        return [json.loads(line) for line in file.read().splitlines()]


def prompts(rows):
    return {row["messages"][0]["content"] for row in rows}


def trained(round):
    return prompts(given_rows(round, TRAIN_ROWS) + given_rows(round, VALIDATION_ROWS))


def notes(round):
    return " ".join(round.split["notes"])


def test_training_validation_and_exam_share_no_row_and_lose_none(owner):
    round = owner.train()
    sides = [prompts(given_rows(round, name)) for name in (TRAIN_ROWS, VALIDATION_ROWS)]
    sides.append(prompts(round.exam.rows))
    assert [len(side) for side in sides] == [143, 7, 50]
    assert len(set.union(*sides)) == 200
    assert {file.name for file in round.job.files.all()} == {TRAIN_ROWS, VALIDATION_ROWS}


def test_a_file_sorted_by_label_gives_an_exam_with_every_class_in_proportion(owner):
    labels = ["rare"] * 30 + ["some"] * 90 + ["most"] * 180
    round = owner.train(content=("q,a\n" + "".join(f"ask {n},{a}\n" for n, a in enumerate(labels))).encode())
    assert Counter(scorers.references(row)[0] for row in round.exam.rows) == {
        "rare": 5,
        "some": 15,
        "most": 30,
    }


def test_a_later_round_keeps_the_exam_and_counts_the_overlap(owner):
    first, second = owner.train(), owner.train(content=colours_csv().upper().replace(b" IS", b"  IS"))
    assert second.exam == first.exam
    assert (second.split["held_out"], second.split["overlap"]) == (0, 50)
    assert "50 rows are left out" in owner.page(second.get_absolute_url())


def test_groups_from_new_data_wait_until_the_exam_is_refreshed(owner):
    first = owner.train(scorer="chrf")
    assert "No new rows wait" in owner.refusal("POST", f"{PROJECT}/refresh-exam")
    second = owner.train(content=colours_csv(400))
    assert second.exam == first.exam
    assert "Refresh with 20 new groups" in owner.page(first.project.get_absolute_url())
    owner.browser.post(f"/projects/{first.project_id}/exam/")
    exam = Project.objects.get().exam
    assert (exam.version, exam.group_count, exam.scorer) == (2, 70, "chrf")
    assert not prompts(exam.rows) & (trained(first) | trained(second))


def test_an_exam_file_replaces_the_exam_and_its_rows_stay_out_for_good(owner):
    drawn = owner.train().exam
    owner.train(content=colours_csv(400))
    round = owner.train(exam=owner.dataset(colours_csv(40), "exam.csv")["id"])
    assert (round.exam.version, round.exam.source, round.exam.row_count) == (2, "exam.csv", 40)
    assert "on the training side until now" in notes(round)
    assert not trained(owner.train(no_exam=True)) & prompts(round.exam.rows + drawn.rows)
    assert "No new rows wait" in owner.refusal("POST", f"{PROJECT}/refresh-exam")


@pytest.mark.slow
@settings(
    derandomize=True,
    deadline=None,
    max_examples=30,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(
    steps=st.lists(
        st.tuples(st.sampled_from(["grow", "refresh", "replace"]), st.integers(0, 9)), min_size=3, max_size=4
    )
)
def test_no_prompt_is_on_both_sides_as_data_grows_and_the_exam_changes(owner, steps):
    name, rows, examined, seen = f"project-{Project.objects.count()}", 100, set(), set()
    for what, amount in [("grow", 0), *steps]:
        rows += 30 + 10 * amount
        exam = owner.dataset(colours_csv(30, 20 * amount))["id"] if what == "replace" else None
        round = owner.train(name, colours_csv(rows), exam=exam)
        seen |= trained(round)
        if what == "refresh":
            owner.request("POST", f"projects/owner/{name}/refresh-exam")
        exam = Project.objects.get(name=name).exam
        examined |= prompts(exam.rows)
        assert not trained(round) & examined
        assert exam.source or not seen & prompts(exam.rows)


def test_a_group_column_keeps_its_rows_together(owner):
    table = "q,a,shop\n" + "".join(f"{n % 100}: ask {n},yes,shop {n % 100}\n" for n in range(300))
    round = owner.train(datasets=[owner.dataset(table.encode(), mapping={"group_column": "shop"})["id"]])
    sides = (given_rows(round, TRAIN_ROWS), given_rows(round, VALIDATION_ROWS), round.exam.rows)
    shops = [{prompt.partition(":")[0] for prompt in prompts(side)} for side in sides]
    assert sum(map(len, shops)) == 100
    assert (round.exam.group_count, round.exam.row_count) == (33, 99)


def test_several_datasets_are_split_as_one(owner):
    round = owner.train(datasets=[owner.dataset(colours_csv(150, start))["id"] for start in (0, 100)])
    assert len(trained(round)) == 200
    assert not trained(round) & prompts(round.exam.rows)


def test_a_trial_and_then_a_round_hold_out_once(owner):
    new = {"project": "colours", "students": [STUDENT], "datasets": [owner.dataset()["id"]]}
    owner.api("POST", "trials", new)
    owner.api("POST", "trials", new)
    assert len(trained(owner.train())) == 150


@pytest.mark.parametrize(("rows", "exam_rows"), [(20, None), (60, 12)])
def test_too_little_data_trains_and_says_that_it_cannot_be_promoted(owner, rows, exam_rows):
    round = owner.train(content=colours_csv(rows))
    assert (round.job.ready, round.exam and round.exam.row_count) == (True, exam_rows)
    assert "cannot be promoted on evidence" in owner.page(round.get_absolute_url())


@pytest.mark.parametrize(
    ("options", "sentence"),
    [
        ({"exam_rows": 200}, "cannot be drawn from 200"),
        ({"validation_rows": 150}, "would leave none"),
        ({"scorer": "loss"}, "cannot be scored by loss"),
    ],
)
def test_a_split_that_cannot_be_made_fails_the_round_with_the_reason(owner, options, sentence):
    shown = owner.round(owner.train(**options))
    assert shown["state"] == "failed"
    assert sentence in shown["reason"]


def test_an_exam_file_that_covers_all_the_data_changes_nothing(owner):
    round = owner.train(exam=owner.dataset(name="exam.csv")["id"])
    assert "nothing is left to train on" in owner.round(round)["reason"]
    assert owner.api("GET", PROJECT)["exam"] is None


def test_data_of_another_kind_than_the_exam_is_refused(owner):
    owner.train(datasets=[owner.dataset("\n".join(f"line {n}" for n in range(60)).encode(), "a.txt")["id"]])
    round = owner.train(datasets=[owner.dataset(b'{"input_ids": [1, 2, 3]}\n', "ids.jsonl")["id"]])
    assert "of different kinds" in owner.round(round)["reason"]


def test_a_dataset_that_lost_rows_in_storage_is_not_trained_on(owner):
    dataset = owner.dataset()["id"]
    path = Path(default_storage.path(Dataset.objects.get().file.path))
    path.write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[:100]))
    assert "is damaged" in owner.round(owner.train(datasets=[dataset]))["reason"]
    assert owner.train().job.ready


def test_several_answers_to_a_prompt_are_one_row_with_several_references(owner, shared_data):
    content = (shared_data / "formats/e2e/devset.csv").read_bytes()
    dataset = owner.dataset(content, mapping={"prompt_column": "mr", "answer_column": "ref"})["id"]
    round = owner.train(datasets=[dataset])
    assert (round.exam.row_count, round.exam.scorer) == (54, "chrf")
    keys = {row["key"] for row in round.exam.rows}
    held = [row for row in Dataset.objects.get().rows() if row["key"] in keys]
    assert {(row["key"], text) for row in round.exam.rows for text in scorers.references(row)} == {
        (row["key"], row["messages"][1]["content"]) for row in held
    }
    assert not trained(round) & prompts(round.exam.rows)


def test_every_trained_turn_is_examined_so_tool_calls_are(owner, shared_data):
    content = (shared_data / "formats/foundry/stock_toolcall_training.jsonl").read_bytes()
    exam = owner.train(datasets=[owner.dataset(content, "tools.jsonl")["id"]]).exam
    groups = {row["group"] for row in exam.rows}
    held = [row["messages"] for row in Dataset.objects.get().rows() if row["group"] in groups]
    turns = {json.dumps(each[: n + 1]) for each in held for n, turn in enumerate(each) if is_trained(turn)}
    assert {json.dumps([*row["messages"], each]) for row in exam.rows for each in row["references"]} == turns
    assert exam.scorer == "tool_call"
    assert all(row["tools"] for row in exam.rows)
