import json

import pytest

from nodeagent.protocol.errors import Refusal
from training.readers import UnclearShape

HI, YO = {"role": "user", "content": "hi"}, {"role": "assistant", "content": "yo"}
CHAT = {"messages": [HI, YO]}
KEY = "106bce4401410416"
FUNCTION = {"name": "weather", "parameters": {"type": "object"}}
CALL = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}


@pytest.mark.parametrize(
    "row",
    [
        CHAT,
        {"Messages": [{"Role": "USER", "Content": "hi"}, {**YO, "weight": 1, "tool_calls": None}]},
        {"messages": [{**HI, "content": [{"type": "text", "text": t} for t in "hi"]}, YO]},
        {"conversations": [{"from": "human", "value": "hi"}, {"from": "gpt", "value": "yo"}]},
        {
            "contents": [
                {"role": "user", "parts": [{"text": "hi"}]},
                {"role": "model", "parts": [{"text": "yo"}]},
            ]
        },
        {"instruction": "hi", "input": "", "output": "yo", "text": "### Instruction: hi"},
        {"prompt": "hi", "completion": "yo"},
        {"prompt": [HI], "completion": [YO]},
        {"q": "hi", "a": "yo"},
        {"Question": "hi", "Answer": "yo", "label": "greetings"},
        {"input": "hi", "output": "yo", "image": None},
    ],
)
def test_every_shape_gives_the_same_row(read, row):
    assert read([row]).rows == [{**CHAT, "key": KEY, "group": KEY, "line": 1}]


def test_keys_never_change(read):
    two_turns = {"messages": [HI, YO, {**HI, "content": "Straße"}, YO], "topic": "Greetings"}
    [row] = read([two_turns], group_column="topic").rows
    assert (row["key"], row["group"]) == ("3ac53821f061ee40", "b337b5ca8a117a99")
    assert read([{"text": "hi"}]).rows[0]["key"] == KEY
    assert read([{"input_ids": [1, 23]}]).rows[0]["key"] == "46343f6e19b67708"


def test_a_key_ignores_case_spacing_the_system_prompt_and_the_answer(read):
    rows = [
        {"q": "Café  au lait", "a": "1"},
        {"system": "Be brief", "q": " ＣAFE\u0301\xa0au\nlait", "a": "2"},
    ]
    imported = read([*rows, {"q": "Cafe au lait", "a": "1"}])
    first, second, third = (row["key"] for row in imported.rows)
    assert first == second != third


def test_alpaca_joins_its_input_even_if_it_first_appears_late(read):
    late = {"instruction": "Add", "input": "1 2", "output": "3", "system": "Count", "history": [["a", "b"]]}
    imported = read([{"instruction": "hi", "output": "yo"}] * 50 + [late])
    assert imported.pairs[-1] == ("Count", "a", "b", "Add\n\n1 2", "3")


def test_the_resolved_mapping_gives_the_same_rows(read):
    rows = [{"Instruction": "Add", "Context": "1 2", "Response": "3"}]
    first = read(rows)
    assert first.pairs == [("Add\n\n1 2", "3")]
    assert read(rows, **first.report.mapping.model_dump()).rows == first.rows


def test_tools_calls_and_weights_are_kept(read):
    sent = {"id": "c1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    result = {"role": "tool", "content": "cold", "tool_call_id": "c1"}
    turns = [HI, {"role": "assistant", "tool_calls": [sent], "weight": 0}, result, YO]
    [row] = read([{"messages": turns, "tools": [{"type": "function", "function": FUNCTION}]}]).rows
    called = {"role": "assistant", "content": "", "tool_calls": [{"id": "c1", **CALL}], "weight": 0}
    assert row["messages"] == [HI, called, result, YO]
    assert row["tools"] == [{"type": "function", "function": FUNCTION}]


def test_older_and_sharegpt_tool_calls_are_the_same(read):
    old = {
        "messages": [HI, {"role": "assistant", "function_call": CALL["function"]}],
        "functions": [FUNCTION],
    }
    turns = [
        {"from": "human", "value": "hi"},
        {"from": "function_call", "value": json.dumps(CALL["function"])},
    ]
    for row in read([old, {"conversations": turns, "tools": json.dumps([FUNCTION])}]).rows:
        assert row["messages"][1] == {"role": "assistant", "content": "", "tool_calls": [CALL]}
        assert row["tools"] == [{"type": "function", "function": FUNCTION}]


def test_only_the_completion_of_a_conversational_prompt_is_trained(read):
    [row] = read([{"prompt": [HI, YO, HI], "completion": [YO]}]).rows
    assert row["messages"] == [HI, {**YO, "weight": 0}, HI, YO]


@pytest.mark.parametrize(
    ("messages", "reason"),
    [
        (None, "no conversation"),
        ("hello", "not a JSON list"),
        ([HI], "no assistant turn"),
        ([HI, {**YO, "weight": 0}], "no assistant turn"),
        ([HI, {**YO, "weight": 0.5}], "weight"),
        ([YO], "no user turn"),
        ([HI, {**YO, "content": " "}], "answer is empty"),
        ([HI, {**YO, "role": "narrator"}], "role"),
        ([{**HI, "content": [{"type": "image_url", "image_url": {"url": "a.png"}}]}, YO], "image"),
        ([HI, {**YO, "tool_calls": [{"function": {"name": "f", "arguments": "{oops"}}]}], "arguments"),
    ],
)
def test_a_conversation_that_cannot_be_trained_is_left_out(read, messages, reason):
    assert read([CHAT, {"messages": messages}, CHAT]).lines_left_out(reason) == [2]


def test_whatever_is_not_used_is_named(read):
    imported = read([{"messages": [HI, {**YO, "mood": "glad"}], "source": "web"}])
    assert '"mood"' in imported.notes
    assert '"source"' in imported.notes


@pytest.mark.parametrize("column", ["text", "content", "code"])
def test_raw_text_may_have_metadata(read, column):
    imported = read([{column: "x = 1\n", "id": 1, "path": "x.py"}])
    assert (imported.report.kind, imported.rows[0]["text"]) == ("text", "x = 1\n")


def test_labelled_text_is_not_taken_for_raw_text(read):
    rows = [{"text": "play it", "intent": "Play"}]
    with pytest.raises(UnclearShape, match='"text", "intent"'):
        read(rows)
    assert read(rows, answer_column="intent").pairs == [("play it", "Play")]
    assert read(rows, prompt_column="text", answer_column="text").rows[0]["text"] == "play it"


def test_plain_text_is_split_at_blank_lines_or_else_at_line_ends(read):
    paragraphs = read("One,\r\n  two.\r\n\r\n\r\nThree.\r\n", "notes.txt")
    assert [(row["line"], row["text"]) for row in paragraphs.rows] == [(1, "One,\n  two."), (5, "Three.")]
    assert [row["text"] for row in read("One\nTwo\n", "notes.txt").rows] == ["One", "Two"]


def test_token_ids_are_checked_and_lose_their_padding(read):
    bad = [{"input_ids": ids} for ids in ([], [-1], [1.0], [True], "x")]
    imported = read([{"input_ids": [5, 6, 0], "attention_mask": [1, 1, 0], "labels": [-100, 6, -100]}, *bad])
    assert [row["input_ids"] for row in imported.rows] == [[5, 6]]
    assert imported.lines_left_out("token ids") == [2, 3, 4, 5, 6]
    assert "Padding" in imported.notes
    assert '"labels"' in imported.notes


def test_nested_values_can_be_chosen(read):
    rows = [{"question": "Who?", "context": "Me.", "answers": {"text": ["me", "I"]}}]
    with pytest.raises(UnclearShape) as unclear:
        read(rows)
    assert "answers.text.0" in unclear.value.columns
    imported = read(rows, answer_column="answers.text.0", input_column="context")
    assert imported.pairs == [("Who?\n\nMe.", "me")]
    assert 'Only one of the items in "answers.text"' in imported.notes


@pytest.mark.parametrize("option", ["prompt_column", "answer_column", "group_column"])
def test_a_missing_column_is_named_with_those_found(read, option):
    with pytest.raises(UnclearShape, match=r'no column "nope".*"q", "a"'):
        read([{"q": "hi", "a": "yo"}], **{option: "nope"})


def test_an_option_of_a_quiz_is_not_taken_for_the_answer(read):
    with pytest.raises(UnclearShape):
        read("question,A,B,correct\n1+1?,1,2,B\n", "quiz.csv")


@pytest.mark.parametrize(
    ("row", "what"),
    [
        ({"prompt": "hi", "response_a": "yo", "response_b": "no", "winner": "a"}, "preference pairs"),
        ({"image": "cat.png", "text": "A cat"}, "images"),
        ({**CHAT, "images": ["cat.png"]}, "image"),
    ],
)
def test_data_for_other_training_is_never_taken_for_answers(read, row, what):
    with pytest.raises(Refusal, match=what):
        read([row])
    test_a_stray_preference_is_never_taken_for_an_answer(read, row, what)


@pytest.mark.parametrize(
    ("row", "what"),
    [
        ({"prompt": "hi", "chosen": "yo", "rejected": "no"}, "preference pairs"),
        ({**CHAT, "chosen": [HI, YO], "rejected": [HI, YO]}, "preference pairs"),
        ({"input": CHAT, "preferred_output": [YO], "non_preferred_output": [YO]}, "preference pairs"),
        ({"prompt": "hi", "completion": "yo", "label": False}, "rated"),
    ],
)
def test_a_stray_preference_is_never_taken_for_an_answer(read, row, what):
    assert read([CHAT] * 30 + [row]).lines_left_out(what) == [31]
    assert read([row] + [CHAT] * 30).lines_left_out(what) == [1]


@pytest.mark.parametrize("row", [{"prompt": "hi", "response": "yo", "helpfulness": 0}, {**CHAT, "score": 1}])
@pytest.mark.parametrize("at", [0, 5, 30])
def test_scored_answers_are_refused_but_one_among_others_is_noted(read, row, at):
    with pytest.raises(Refusal, match="rated answers"):
        read([row])
    imported = read([CHAT] * at + [row] + [CHAT] * (30 - at))
    assert imported.pairs == [("hi", "yo")] * 31
    assert f'whatever their rating in "{list(row)[-1]}" (line {at + 1})' in imported.notes


def test_the_better_answer_of_a_pair_can_be_chosen_but_not_the_worse(read):
    rows = [{"prompt": "hi", "chosen": [HI, YO], "rejected": "no"}]
    assert read(rows, prompt_column="prompt", answer_column="chosen").pairs == [("hi", "yo")]
    with pytest.raises(Refusal, match="preference"):
        read(rows, prompt_column="prompt", answer_column="rejected")


def test_answers_rated_bad_stay_out_when_columns_are_chosen(read):
    imported = read("prompt,completion,label\na,b,TRUE\nc,d,FALSE\n", "r.csv", answer_column="completion")
    assert imported.left_out == {"the answer is rated as bad": [3]}


@pytest.mark.parametrize(
    ("column", "good", "bad"),
    [
        ("thumbs", "up", "down"),
        ("Feedback", "positive", "Negative"),
        ("vote", "1", "-1"),
        ("rating", "thumbs_up", "Thumbs-down"),
        ("label", "👍🏽", "👎"),
        ("thumbs_down", "FALSE", "TRUE"),
    ],
)
def test_answers_voted_down_are_never_examples(read, column, good, bad):
    text = f"prompt,completion,{column}\na,b,Not sure\nc,d,{good}\ne,f,{bad}\ng,h,\n"
    assert [row.get("good") for row in read(text, "rows.csv").rows] == [None, True, False, None]
    imported = read(text, "rows.csv", prompt_column="prompt", answer_column="completion")
    assert imported.left_out == {"the answer is rated as bad": [4]}
    assert f'whatever their rating in "{column}" (line 2)' in imported.notes


def test_a_few_votes_in_a_table_cost_only_the_rows_voted_down(read):
    imported = read("q,a,thumbs,score\n" + "a,b,,\n" * 25 + "c,d,down,\ne,f,,4\n", "rows.csv")
    assert imported.left_out == {"the answer is rated as bad": [27]}
    assert '"score" (line 28)' in imported.notes


def test_a_sentiment_or_a_remark_is_no_vote(read):
    assert read([{"q": "hi", "a": "yo", "label": "negative", "feedback": "Too short"}]).pairs == [
        ("hi", "yo")
    ]


@pytest.mark.parametrize("passage", [{"context": "A\n\nB"}, {"Passage": "A\n\nB"}, {"contexts": ["A", "B"]}])
def test_a_questions_passage_is_in_its_prompt_unless_other_columns_are_chosen(read, passage):
    rows = [{**passage, "question": "Who?", "answer": "Me"}]
    assert read(rows).pairs == [("Who?\n\nA\n\nB", "Me")]
    assert read(rows, **read(rows).report.mapping.model_dump()).rows == read(rows).rows
    chosen = read(rows, prompt_column="question", answer_column="answer")
    assert (chosen.pairs, "--input-column" in chosen.notes) == ([("Who?", "Me")], True)


def test_class_number_zero_is_not_a_bad_rating(read):
    rows = [{"text": "oh", "label": 0, "label_text": "sad"}]
    assert read(rows, prompt_column="text", answer_column="label_text").pairs == [("oh", "sad")]
