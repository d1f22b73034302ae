"""Browsing and editing rows, and what that does to rounds and exams."""

import json

import pytest

from machines import chores
from nodeagent.protocol.specs import TRAIN_ROWS
from tests.support.people import COLOURS, colour_pairs, colours_csv, jsonl
from tests.support.stand_in import StandIn, right
from training.models import Dataset, Project


def with_ids(rows=200):
    return jsonl(
        {"id": f"r{n}", "prompt": f"item {n} is {COLOURS[n % 4]}", "answer": COLOURS[n % 4]}
        for n in range(rows)
    )


def labels(owner, dataset):
    lines = b"".join(owner.request("GET", f"datasets/{dataset}/download")).splitlines()
    return {row["messages"][0]["content"]: row["messages"][-1]["content"] for row in map(json.loads, lines)}


def fixed(owner, dataset, content, **how):
    fixes = owner.dataset(content if isinstance(content, bytes) else jsonl(content), "fixes", **how)["id"]
    return owner.api("POST", f"datasets/{dataset}/edit", {"fixes": fixes})


def references(exam):
    return {
        row["messages"][0]["content"]: [each["content"] for each in row["references"]] for row in exam.rows
    }


@pytest.fixture
def data(owner):
    return owner.dataset(with_ids(), "colours.jsonl")["id"]


def test_rows_are_searched_filtered_and_paged(owner):
    extra = [{"prompt": 'Say "Ça"', "answer": "red"}, {"prompt": "ITEM 3 is amber", "answer": "red"}]
    data = owner.dataset(with_ids() + jsonl(extra), "colours.jsonl")["id"]

    def lines(query):
        found = owner.api("GET", f"datasets/{data}/rows?{query}")
        return found["count"], [row["line"] for row in found["items"]]

    assert lines("offset=199&limit=2") == (202, [200, 201])
    assert (
        lines('search="ça"') == (1, [201])
        and lines("search=r17") == (1, [18])
        and lines("search=role") == (0, [])
    )
    assert lines("show=repeated") == (2, [4, 202]) and lines("answer=red&offset=51") == (52, [202])
    assert "id r60" in owner.page(f"/datasets/{data}/rows/?page=2")


def test_a_download_has_ids_and_on_request_lines(owner, data):
    first = [
        json.loads(next(iter(owner.request("GET", f"datasets/{data}/download{query}"))).splitlines()[0])
        for query in ("", "?lines=true")
    ]
    assert [list(row) for row in first] == [["id", "messages"], ["id", "line", "messages"]]


def test_edits_wait_until_they_are_saved_as_a_version_and_old_rounds_keep_theirs(owner, data):
    round, rows = owner.train(datasets=[data]), f"/datasets/{data}/rows/"
    owner.browser.post(f"{rows}1/", {"part-0": "item 1 is green", "part-1": "teal\r\nor so"})
    for button in ({"delete": 2}, {"delete": 3}, {"undo": 3}):
        owner.browser.post(rows, button)
    assert "2 changes" in owner.page(rows) and labels(owner, data)["item 1 is green"] == "green"
    page = owner.browser.post(rows, {"save": ""}, follow=True).text
    new = Dataset.objects.first()
    assert "1 changed, 1 deleted" in page and (new.version, new.findings.kept) == (2, 199)
    assert labels(owner, new.pk)["item 1 is green"] == "teal\nor so" and list(round.datasets.all()) == [
        new.parent
    ]
    assert [bool(each["after"]) for each in owner.api("GET", f"datasets/{new.pk}/changes")] == [True, False]
    assert owner.browser.post(rows, {"save": ""}).status_code == 409
    assert "Choose one" in owner.refusal("POST", "rounds", {"project": "colours", "datasets": [data, new.pk]})


def test_an_edit_that_could_not_be_trained_is_refused(owner, data):
    response = owner.browser.post(f"/datasets/{data}/rows/1/", {"part-0": "item", "part-1": " "})
    assert "the answer is empty" in response.text and not Dataset.objects.get().edits.exists()
    assert owner.browser.get(f"/datasets/{data}/rows/200/").status_code == 404


def test_fixes_replace_by_id_or_else_by_prompt_and_others_are_added(owner, data):
    fixes = [
        {"id": "r0", "prompt": "reworded", "answer": "teal"},
        {"id": "unknown", "prompt": " ITEM 1 is green", "answer": "plum"},
        {"prompt": "a new one", "answer": "red"},
    ]
    new = fixed(owner, data, fixes)
    found = labels(owner, new["id"])
    assert (found["reworded"], found["item 1 is green"], found["a new one"], len(found)) == (
        "teal",
        "plum",
        "red",
        201,
    )
    only_ids = fixed(
        owner, data, b"id;label\nr2;rose\n", mapping={"prompt_column": "id", "answer_column": "label"}
    )
    assert labels(owner, only_ids["id"])["item 2 is blue"] == "rose" and only_ids["version"] == 3


@pytest.mark.parametrize(
    ("answers", "reason"),
    [
        ({"item 0 is red": ["teal", "plum"]}, "two ways"),
        ({"other": ["red"]}, "None of the fixes"),
        ({"item 0 is red": ["red"]}, "change nothing"),
    ],
)
def test_fixes_that_cannot_be_meant_are_refused(owner, data, answers, reason):
    new = fixed(
        owner, data, [{"prompt": prompt, "answer": each} for prompt, own in answers.items() for each in own]
    )
    assert new["state"] == "failed" and reason in new["reason"]


def test_a_fix_that_falls_in_the_exam_makes_a_new_version_that_old_data_does_not_undo(owner, data):
    first = owner.train(datasets=[data])
    prompt, *_ = references(first.exam)
    second = owner.train(datasets=[fixed(owner, data, [{"prompt": prompt, "answer": "teal"}])["id"]])
    assert references(second.exam) == references(first.exam) | {prompt: ["teal"]}
    assert second.replaces_exam == 1 and "1 relabelled" in second.split["notes"][0]
    assert second.split["train"] == first.split["train"]
    assert owner.train(datasets=[data]).exam == second.exam
    owner.train(content=colours_csv(start=1000))
    owner.api("POST", "projects/owner/colours/refresh-exam")
    assert references(Project.objects.get().exam)[prompt] == ["teal"]


def test_a_second_file_corrects_the_exam_and_its_conflicts_are_reported(owner, data):
    first = owner.train(datasets=[data])
    held = next(iter(references(first.exam)))
    trained = next(each for each in labels(owner, data) if each not in references(first.exam))
    fixes = owner.dataset(jsonl({"prompt": each, "answer": "teal"} for each in (held, trained)), "fixes")[
        "id"
    ]
    second = owner.train(datasets=[data, fixes])
    assert references(second.exam)[held] == ["teal"]
    assert "2 rows of fixes conflict with colours.jsonl" in " ".join(second.split["notes"])


def test_a_row_that_is_deleted_or_reworded_leaves_the_exam_and_keeps_its_side(owner, data):
    first, box = owner.train(datasets=[data]), StandIn(owner)
    box.work()
    gone, reworded = first.exam.rows[:2]
    owner.browser.post(f"/datasets/{data}/rows/", {"delete": gone["line"] - 1})
    owner.browser.post(
        f"/datasets/{data}/rows/{reworded['line'] - 1}/", {"part-0": "reworded", "part-1": "red"}
    )
    owner.browser.post(f"/datasets/{data}/rows/", {"save": ""})
    second = owner.train(datasets=[Dataset.objects.first().pk])
    box.take()
    assert second.exam.row_count == first.exam.row_count - 1 and "reworded" in references(second.exam)
    assert "reworded" not in str(box.rows(TRAIN_ROWS))
    assert owner.train(content=b"q,a\nreworded,red\nnew,red\n").split["overlap"] == 1


def test_an_edited_pair_changes_the_exam_of_preferences(owner):
    first = owner.train(content=colour_pairs())
    prompt = next(iter(references(first.exam)))
    new = fixed(owner, first.datasets.get().pk, [{"prompt": prompt, "chosen": "teal", "rejected": "grey"}])
    owner.train(datasets=[new["id"]], objective="sft")
    second, third = (owner.train(datasets=[new["id"]]).exam for _ in range(2))
    assert references(second) == references(first.exam) | {prompt: ["teal"]} and third == second


class Sure(StandIn):
    def confidence(self, row):
        return 0.9 if "1 is" in row["messages"][0]["content"] else 0.3


def disagreeing(row):
    return "teal" if row["messages"][0]["content"].split()[1][-1] in "12" else right(row)


def test_the_label_is_wrong_corrects_the_dataset_and_the_exam(owner, data):
    round = owner.train(datasets=[data])
    Sure(owner).work(adapter=disagreeing)
    sitting = owner.round(round)["sitting"]
    row, *others = owner.api("GET", f"sittings/{sitting}/answers?doubtful=true")
    assert all("1 is" in each["prompt"] for each in (row, *others)) and row["id"] == f"r{row['line'] - 1}"
    assert (
        "1 correction" in owner.browser.post(f"/sittings/{sitting}/", {"row": row["row"]}, follow=True).text
    )
    owner.browser.post(f"/sittings/{sitting}/", {"save": ""})
    chores.find_missed()
    exam, new = Project.objects.get().exam, Dataset.objects.first()
    assert (exam.version, references(exam)[row["prompt"]], labels(owner, new.pk)[row["prompt"]]) == (
        2,
        ["teal"],
        "teal",
    )
    assert "corrects rows of exam 1: 1 relabelled." in owner.page(new.get_absolute_url())
    assert owner.train(datasets=[new.pk]).exam == exam


def test_an_adapter_checks_all_of_a_datasets_labels_and_that_is_no_exam(owner, data):
    round, box = owner.train(datasets=[data]), Sure(owner)
    box.work()
    sitting = owner.api("POST", f"datasets/{data}/check", {"round": round.pk})["id"]
    assert owner.api("POST", f"datasets/{data}/check", {"round": round.pk})["id"] == sitting
    box.work(adapter=disagreeing)
    assert len(owner.api("GET", f"sittings/{sitting}/answers?doubtful=true")) == 20
    assert "The label is wrong" in owner.page(f"/sittings/{sitting}/?show=doubtful")
    assert len(owner.api("GET", "projects/owner/colours/exams")) == 1
    assert owner.api("GET", f"rounds/{round.pk}/gate")["rounds_sat"] == 1
    owner.api("DELETE", f"rounds/{round.pk}")
    owner.api("DELETE", f"datasets/{data}")


def test_two_peoples_edits_of_one_version_add_up_unless_they_meet(owner, staff, data):
    rows = f"/datasets/{data}/rows/"
    for person, row in ((owner, 0), (staff, 5), (staff, 0)):
        person.browser.post(rows, {"delete": row})
    owner.browser.post(rows, {"save": ""})
    assert "changed the row from line 1 too" in staff.browser.post(rows, {"save": ""}).text
    staff.browser.post(rows, {"undo": 0}), staff.browser.post(rows, {"save": ""})
    last = Dataset.objects.first()
    assert labels(owner, data).keys() - labels(owner, last.pk).keys() == {"item 0 is red", "item 5 is green"}
    assert "later versions" in owner.refusal("DELETE", f"datasets/{last.parent_id}")


def test_edits_that_cannot_be_saved_are_kept(owner):
    data = owner.dataset(with_ids(1), "one.jsonl")["id"]
    owner.browser.post(rows := f"/datasets/{data}/rows/", {"delete": 0})
    assert "No row would be left" in owner.browser.post(rows, {"save": ""}, follow=True).text
    assert "1 change of yours" in owner.page(rows)


def test_a_fix_rates_its_answer_as_good_and_goes_by_its_prompt_before_an_id(owner):
    rated = [
        {"id": 1, "prompt": "2", "answer": "a", "label": False},
        {"id": 2, "prompt": "x", "answer": "b", "label": True},
    ]
    new = fixed(owner, owner.dataset(jsonl(rated), "rated.jsonl")["id"], [{"prompt": "2", "answer": "c"}])
    assert labels(owner, new["id"]) == {"2": "c", "x": "b"} and new["report"]["good"] == 2


def test_a_preference_corrects_no_reference(owner, data):
    first = owner.train(datasets=[data])
    pairs = jsonl({"prompt": each, "chosen": "less bad", "rejected": "bad"} for each in labels(owner, data))
    owner.train(content=pairs)
    assert Project.objects.get().exam == first.exam


def test_the_same_exam_file_again_keeps_its_corrections(owner, data):
    source = owner.dataset(colours_csv(40, 1000))["id"]
    owner.train(datasets=[data], exam=source)
    fixed(owner, source, [{"prompt": "item 1000 is red", "answer": "teal"}])
    assert references(owner.train(datasets=[data], exam=source).exam)["item 1000 is red"] == ["teal"]
