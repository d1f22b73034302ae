import json
import math

import pytest

from nodeagent.protocol import scorers
from nodeagent.protocol.specs import Answer
from training.scoring.figures import figures, marks


def row(*references, group=None):
    return {
        "messages": [{"role": "user", "content": "?"}],
        "references": [{"role": "assistant", "content": text} for text in references],
        "group": group,
    }


def exam(references):
    return [row(text, group=str(n)) for n, text in enumerate(references)]


def sat(rows, texts, scorer="exact", **fields):
    answers = [Answer(row=n, text=text, **fields) for n, text in enumerate(texts)]
    return figures(rows, answers, scorer, marks(rows, answers, scorer))


def call(name="price", **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@pytest.mark.parametrize(
    ("scorer", "answer", "reference", "mark"),
    [
        ("exact", ' "Play  Music". ', "play music", 1),
        ("exact", "-5", "5", 0),
        ("exact", "1.5", "15", 0),
        ("exact", "", ".", 0),
        ("exact", "red, or blue", "red", 0),
        ("json", '```json\n{"b": 2, "a": "X"}\n```', '{"a": "x", "b": 2}', 1),
        ("json", '{"a": {"x": 1, "y": 0}}', '{"a": {"x": 1, "y": 2}}', 0.5),
        ("json", '{"a": 1, "made_up": 2}', '{"a": 1}', 0.5),
        ("json", '{"a": true}', '{"a": 1}', 0),
        ("json", '{"a": 1', '{"a": 1}', 0),
        ("tool_call", '{"name": "price", "parameters": {"of": "tea"}}', call(of="tea"), 1),
        ("tool_call", '{"name": "price", "arguments": "{\\"of\\": \\"tea\\"}"}', call(of="tea"), 1),
        ("tool_call", call("b") + call("a"), call("a") + call("b"), 1),
        ("tool_call", call(of="rice"), call(of="tea"), 0),
        ("tool_call", call("weight", of="tea"), call(of="tea"), 0),
        ("tool_call", call() + call(), call(), 0),
        ("tool_call", "Of what?", "Which one?", 1),
        ("tool_call", call(), "Which one?", 0),
        ("tool_call", '<tool_call>{"name": "pri', "Which one?", 0),
        ("tool_call", "", "Which one?", 0),
        ("chrf", "A quiet inn by the river.", "A quiet inn by the river.", 1),
        ("chrf", "", "A quiet inn by the river.", 0),
    ],
)
def test_marks(scorer, answer, reference, mark):
    assert scorers.SCORERS[scorer].mark(row(reference), Answer(row=0, text=answer)) == mark


def test_an_answer_may_match_any_reference():
    assert scorers.SCORERS["exact"].mark(row("red", "crimson"), Answer(row=0, text="crimson")) == 1


def test_bits_per_byte_do_not_depend_on_the_tokenizer():
    answers = [Answer(row=0, nats=10 * math.log(2), reference_tokens=tokens) for tokens in (1, 5)]
    assert [scorers.bits_per_byte({"text": "café"}, answer) for answer in answers] == [2, 2]


SENTENCES = [f"The inn number {n} stands by the river and serves breakfast." for n in range(20)]


@pytest.mark.parametrize(
    ("rows", "scorer"),
    [
        (exam(["red", "blue"] * 10), "exact"),
        (exam(str(n * 37) for n in range(20)), "exact"),  # chrF would reward sums with every digit wrong
        (exam(["Send it to the billing team", "Send it to the returns team"] * 10), "exact"),
        (exam(json.dumps({"n": n}) for n in range(20)), "json"),
        (exam([call()] * 5 + SENTENCES), "tool_call"),
        (exam([call(), *SENTENCES]), "chrf"),
        (exam(SENTENCES), "chrf"),
        ([{"text": "raw"}], "bits"),
        ([{"input_ids": [1, 2]}], "loss"),
    ],
)
def test_the_scorer_is_picked_from_the_references(rows, scorer):
    assert scorers.pick(rows) == scorer


def test_the_answer_limit_cuts_off_no_reference():
    assert scorers.answer_limit([row("no"), row("yes", "é" * 500)], "exact") > 1000
    assert scorers.answer_limit([{"text": "raw"}], "bits") == 0


def test_one_answer_everywhere_shows_as_no_better_than_the_commonest():
    found = sat(exam(["red"] * 6 + ["blue"] * 4), ["Red"] * 10)
    assert (found.score, found.commonest_score, found.top_share) == (0.6, 0.6, 1)
    assert (found.low, found.high) == pytest.approx((0.313, 0.832), abs=0.001)


def test_each_class_has_its_score_and_its_confusions():
    found = sat(exam(["red"] * 3 + ["blue"] * 3), ["red"] * 5 + ["pink"])
    assert [(each.name, each.rows, each.score) for each in found.classes] == [("blue", 3, 0), ("red", 3, 1)]
    assert [(each.given, each.rows) for each in found.confusions] == [("red", 2), ("(something else)", 1)]


def test_a_group_counts_once_in_the_score():
    rows = [row("a", group="large")] * 9 + [row("b", group="small")]
    assert sat(rows, ["a"] * 10).score == 0.5


def test_answers_that_are_cut_off_or_unparseable_are_counted():
    found = sat(exam(['{"a": 1}'] * 4), ['{"a": 1}'] * 3 + ['{"a"'], "json", stopped=False)
    assert (found.cut_off, found.unparseable) == (1, 0.25)


def test_the_right_tool_shows_apart_from_its_arguments():
    found = sat(exam([call(of="tea"), call(of="rice")]), [call(of="tea")] * 2, "tool_call")
    assert (found.score, found.right_tool) == (0.5, 1)


def test_never_calling_a_tool_is_the_score_to_beat():
    assert sat(exam([call()] * 5 + SENTENCES), ["Hello"] * 25, "tool_call").commonest_score == 0.8


def test_what_was_not_measured_is_unknown():
    found = sat([{"text": "raw", "group": "a"}], [""], "bits")
    assert (found.score, found.low, found.bits_per_byte, found.cut_off) == (None, None, None, None)


@pytest.mark.parametrize(
    ("answer", "reference", "mark"),
    [
        ("So she has 1,200 apples.", "6 * 200 = 1200\n#### 1200", 1),
        ("It is \\boxed{0.50}, as step 3 shows", "1/2", 1),
        ("\\boxed{\\frac{1}{4}}", ".25", 1),
        ("A loss: -$5", "#### -5", 1),
        ("10-5", "5", 1),
        ("5", "-5", 0),
        ("12 or 13", "12", 0),
        ("1/0", "1", 0),
        ("9" * 5000, "9", 0),
        ("none", "None.", 1),
    ],
)
def test_the_final_number_counts_however_it_is_written(answer, reference, mark):
    assert scorers.number(answer, reference) == mark
