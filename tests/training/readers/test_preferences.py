"""Pairs and ratings, as each trainer's users write them."""

import json

import pytest

from nodeagent.protocol.errors import Refusal
from nodeagent.protocol.rows import as_downloaded, content_of
from tests.support.people import jsonl
from training.readers import Limits, Mapping, Reading

ASKED, YES, NO = (
    {"role": role, "content": text}
    for role, text in (("user", "Tea?"), ("assistant", "Yes"), ("assistant", "No"))
)
PAIR = {"messages": [ASKED, YES], "rejected": NO}
TOOLS = [{"type": "function", "function": {"name": "brew", "parameters": {"type": "object"}}}]
CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"type": "function", "function": {"name": "brew", "arguments": {}}}],
}


@pytest.fixture
def rows_of(tmp_path):
    def rows_of(content, **mapping):
        name = "data.csv" if isinstance(content, str) else "data.jsonl"
        (path := tmp_path / name).write_bytes(
            content.encode() if isinstance(content, str) else jsonl(content)
        )
        reading = Reading(path, name, Mapping(**mapping), Limits())
        return list(reading), reading.report

    return rows_of


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "Tea?", "chosen": "Yes", "rejected": "No"},
        {"prompt": [ASKED], "chosen": [YES], "rejected": [NO]},
        {"chosen": [ASKED, YES], "rejected": [ASKED, NO]},
        {
            "prompt": "Tea?",
            "chosen": [ASKED, YES],
            "rejected": [ASKED, NO],
            "messages": [ASKED, YES],
            "score_chosen": 9,
        },
        {"input": {"messages": [ASKED]}, "preferred_output": [YES], "non_preferred_output": [NO]},
        {
            "conversations": [{"from": "human", "value": "Tea?"}],
            "chosen": {"from": "gpt", "value": "Yes"},
            "rejected": {"from": "gpt", "value": "No"},
        },
        {"instruction": "Tea?", "input": "", "output": "Maybe", "chosen": "Yes", "rejected": "No"},
        {"system": "", "Question": "Tea?", "CHOSEN": "Yes", "Rejected": "No"},
        PAIR,
    ],
)
def test_each_spelling_of_a_pair_is_the_same_row(rows_of, record):
    (row,), report = rows_of([record])
    assert content_of(row) == PAIR and (report.objective, report.mapping.answer_column) == ("dpo", "")


@pytest.mark.parametrize(
    "record",
    [
        {
            "input": {"messages": [ASKED], "tools": TOOLS},
            "preferred_output": [CALL],
            "non_preferred_output": [NO],
        },
        {"prompt": [ASKED], "chosen": [CALL], "rejected": [NO], "tools": json.dumps(TOOLS)},
    ],
)
def test_a_pair_keeps_its_tools(rows_of, record):
    assert content_of(rows_of([record])[0][0]) == {"messages": [ASKED, CALL], "rejected": NO, "tools": TOOLS}


def test_a_pair_is_the_first_answer_that_differs_and_earlier_ones_are_context(rows_of):
    before = [ASKED, YES, ASKED]
    (row,), report = rows_of([{"chosen": [*before, YES, ASKED, YES], "rejected": [*before, NO]}])
    assert row["messages"] == [ASKED, YES | {"weight": 0}, ASKED, YES] and "are not used" in report.notes[0]


def test_what_is_no_pair_is_left_out_with_its_reason(rows_of):
    other = {"role": "user", "content": "Coffee?"}
    bad = [[ASKED, YES], [other, NO], [ASKED, NO | {"content": ""}]]
    report = rows_of([{"chosen": [ASKED, YES], "rejected": each} for each in [[ASKED, NO], *bad]])[1]
    assert [each.reason.split()[-1] for each in report.left_out] == ["same", "prompts", "empty"]
    with pytest.raises(Refusal, match="no prompt"):
        rows_of([{"chosen": "Human: Tea? Assistant: Yes", "rejected": "Human: Tea? Assistant: No"}])


def test_chosen_columns_still_make_examples(rows_of):
    (row,), report = rows_of("q;chosen;rejected\nTea?;Yes;No\n", prompt_column="q", answer_column="chosen")
    assert content_of(row) == {"messages": [ASKED, YES]} and report.objective == "sft"


@pytest.mark.parametrize(
    "content",
    [
        [{"prompt": "Tea?", "completion": a, "label": good} for a, good in (("Yes", True), ("No", False))],
        [{"prompt": [ASKED], "completion": [a], "label": good} for a, good in ((YES, True), (NO, False))],
        [{"messages": [ASKED, a], "label": good} for a, good in ((YES, True), (NO, False))],
        [{"instruction": "Tea?", "output": a, "kto_tag": good} for a, good in (("Yes", True), ("No", False))],
        "prompt,answer,Thumbs\nTea?,Yes,👍\nTea?,No,DOWN\n",
        "prompt,answer,disliked\nTea?,Yes,FALSE\nTea?,No,TRUE\n",
    ],
)
def test_each_spelling_of_a_rating_is_the_same_row_and_reads_back(rows_of, content):
    rows, report = rows_of(content)
    wanted = [{"messages": [ASKED, YES], "good": True}, {"messages": [ASKED, NO], "good": False}]
    assert list(map(content_of, rows)) == wanted and (report.objective, report.conflicts.count) == ("kto", 0)
    assert list(map(content_of, rows_of(list(map(as_downloaded, rows)))[0])) == wanted


def test_a_row_keeps_its_id(rows_of):
    rows, report = rows_of("ID,prompt,answer\nq-1,Tea?,Yes\n,Tea?,No\n")
    assert [each.get("id") for each in rows] == ["q-1", None] and not report.notes
