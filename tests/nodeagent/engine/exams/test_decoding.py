import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nodeagent.engine import devices
from nodeagent.engine.decoding import attention
from nodeagent.engine.decoding.passes import Feed, passes
from nodeagent.engine.exams.batches import best_run, by_prefix
from nodeagent.engine.exams.questions import Question
from nodeagent.engine.models import students
from nodeagent.engine.tokens.examples import TokenSequence
from nodeagent.engine.tokens.rendering import Renderer
from nodeagent.protocol.rows import with_system
from tests.nodeagent.engine.jobs import load, plain_losses, question
from tests.support.families import SHAPES, WINDOW

LIMIT = 12
SYSTEM = "Answer in a word, and kindly."
FALLBACK = "the plain way"
# Options that few real students have, and a soft cap low enough to show.
ODD = {
    "llama": {},
    "qwen2": WINDOW | {"use_sliding_window": True},
    "qwen3": {},
    "gemma2": {"attn_logit_softcapping": 0.3},
    "gemma3_text": {},
    "gemma4_text": {},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "mistral": {"sliding_window": 20},
}
FAST = {name: SHAPES[name] | {"tie_word_embeddings": False} | odd for name, odd in ODD.items()}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [9.0] * 8, "rope_theta": 1e4}
PLAIN = {
    "lfm2": SHAPES["lfm2"],
    "bloom": {},  # no AttentionInterface
    "phi3": {"rope_parameters": LONGROPE, "original_max_position_embeddings": 72},
}


class Alone:
    """One row at a time, and the whole of it again for each token: no batch, no cache."""

    def __init__(self, folder):
        self.model, self.renderer = load(folder), Renderer(folder)

    def prompt(self, row):
        return self.renderer.prompt(with_system(row["messages"], SYSTEM), None)

    @torch.inference_mode()
    def answer(self, row):
        prompt, ids = self.prompt(row), []
        while len(self.renderer.decode(ids).rstrip("\ufffd").encode()) <= LIMIT and len(ids) <= LIMIT:
            token = self.model(input_ids=torch.tensor([prompt + ids])).logits[0, -1].argmax().item()
            if token == self.renderer.end:
                break
            ids.append(token)
        return self.renderer.decode(ids).encode()[:LIMIT].decode(errors="ignore"), len(ids)

    def nats(self, row):
        reference = self.renderer.encode(row["references"][0]["content"] + "<|im_end|>")
        return plain_losses(self.model, TokenSequence.of(self.prompt(row), reference)).sum().item()


def speaking_ascii(folder):
    """So that an answer, as text, can be a reference. Rows then end at different times, too."""
    model, renderer = load(folder), Renderer(folder)
    head = model.get_output_embeddings().weight.data
    head[[token for token in range(len(head)) if not renderer.decode([token]).isalnum()]] *= 0.1
    head[renderer.end] *= 12
    model.save_pretrained(folder)
    return folder


def exam_for(alone, rows=8):
    """Its references agree with the model's answers for none, some or all of their length."""
    asked = [f"{n}" + "why? "[: n % 5] * n for n in range(rows)]
    answers = [alone.answer(question(text, "")) for text in asked]
    references = [[text, "#" * 20, text[:2] + "#", text + "#"][n % 4] for n, (text, _) in enumerate(answers)]
    return list(map(question, asked, references)), answers


def assert_as_alone(run, alone, rows, expected):
    assert [(answer.text, answer.tokens) for answer in run.answers] == expected
    assert [answer.nats for answer in run.answers] == pytest.approx(list(map(alone.nats, rows)), rel=1e-4)


@pytest.mark.parametrize("family", FAST)
def test_a_batch_on_one_prefix_answers_as_each_row_does_alone(jobs, student, monkeypatch, family):
    folder = speaking_ascii(student(family, **FAST[family]))
    rows, expected = exam_for(alone := Alone(folder))
    for tokens in (1024, 16):  # which cuts the prefix and most rows into several passes
        monkeypatch.setattr(devices, "pass_tokens", lambda _, tokens=tokens: tokens)
        run = jobs.sit(rows, LIMIT, student=folder, system=SYSTEM)
        assert FALLBACK not in run.text
        assert_as_alone(run, alone, rows, expected)


@pytest.mark.parametrize("family", PLAIN)
def test_a_student_that_is_built_another_way_falls_back_and_says_so(jobs, student, family):
    folder = speaking_ascii(student(family, **PLAIN[family]))
    rows, expected = exam_for(alone := Alone(folder), rows=4)
    run = jobs.sit(rows, LIMIT, student=folder, system=SYSTEM)
    assert FALLBACK in run.text
    if family == "phi3":  # whose `generate` differs from whole passes once a row crosses the length
        each = [jobs.sit([row], LIMIT, student=folder, system=SYSTEM).answers[0] for row in rows]
        expected = [(answer.text, answer.tokens) for answer in each]
    assert_as_alone(run, alone, rows, expected)


@pytest.mark.parametrize(("family", "layer"), [("qwen3_5_text", "linear_attention"), ("lfm2", "conv")])
def test_layers_with_a_state_are_ruled_out_however_little_a_probe_would_see(jobs, student, family, layer):
    folder = student(family, **SHAPES[family] | {"initializer_range": 0.002})
    run = jobs.sit([question("a", "b")], 2, student=folder, precision="fp16")
    assert f"{FALLBACK}, which is slower, because it has layers of the kind {layer}" in run.text


@pytest.mark.parametrize(("window", "words"), [(8, "would differ"), (64, "windows of another kind")])
def test_a_window_that_only_the_models_mask_knows_is_noticed(jobs, student, monkeypatch, window, words):
    attend = attention.Pass.attend
    monkeypatch.setattr(attention.Pass, "attend", lambda *args: attend(*args[:-1], None))
    assert words in jobs.sit([question("a", "b")], student=student("mistral", sliding_window=window)).text


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_takes_the_fast_way_too(jobs, precision):
    rows = [question("a" * n, "yes") for n in range(1, 4)]
    half, full = (jobs.sit(rows, system=SYSTEM, precision=each) for each in (precision, "fp32"))
    assert FALLBACK not in half.text
    assert [a.nats for a in half.answers] == pytest.approx([a.nats for a in full.answers], rel=0.02)


def in_common(*rows):
    return sum(1 for _ in itertools.takewhile(lambda each: len(set(each)) == 1, zip(*rows, strict=False)))


def test_the_prefix_and_each_prompt_are_computed_once_and_finished_rows_leave(jobs, student, monkeypatch):
    def counting(*args):
        model = ready(*args)
        model.register_forward_pre_hook(lambda _, __, given: fed.append(given["input_ids"]), with_kwargs=True)
        return model

    folder, ready, fed = speaking_ascii(student()), students.ready, []
    rows, expected = exam_for(alone := Alone(folder))
    monkeypatch.setattr(students, "ready", counting)
    monkeypatch.setattr("nodeagent.engine.decoding.probe.check", lambda *_: None)
    answers = jobs.sit(rows, LIMIT, student=folder, system=SYSTEM).answers

    prefix = in_common(*map(alone.prompt, rows))
    own = sum(len(alone.prompt(r)) - prefix + len(r["references"][0]["content"]) for r in rows)
    agreed = [
        in_common(text, row["references"][0]["content"])
        for row, (text, _) in zip(rows, expected, strict=True)
    ]
    steps = [answer.tokens - n - (not answer.stopped) for answer, n in zip(answers, agreed, strict=True)]
    assert min(steps) == 0 and len(set(steps)) > 2
    live = [sum(count > step for count in steps) for step in range(max(steps))]
    assert [ids.numel() for ids in fed] == [prefix, own, *live]


def test_rows_with_several_prefixes_and_raw_rows_answer_as_they_do_alone(jobs, monkeypatch):
    monkeypatch.setattr(devices, "pass_tokens", lambda _: 64)
    rows = [question(opening * 30 + f"{n}" * n, "b") for n in range(3) for opening in "xy"]
    rows += [question("odd", "b"), {"text": "raw text"}]
    together, alone = jobs.sit(rows).answers, [jobs.sit([row]).answers[0] for row in rows]
    assert [a.text for a in together] == [a.text for a in alone]
    assert [a.nats for a in together] == pytest.approx([a.nats for a in alone], rel=1e-4)


def asking(prompts):
    return [Question(row, prompt, []) for row, prompt in enumerate(prompts)]


def test_each_system_prompt_is_a_prefix_and_an_odd_row_spoils_none():
    prompts = [[0] + [system] * 50 + [n] for n in range(4) for system in (1, 3)] + [[0, 2, 2], [0, 4, 4]]
    found = {tuple(each.ids): len(each.questions) for each in by_prefix(asking(prompts), worth=20)}
    assert found == {(0, *[1] * 50): 4, (0, *[3] * 50): 4, (0,): 2}


@given(st.lists(st.lists(st.integers(0, 1), max_size=6), max_size=10), st.integers(0, 6))
def test_every_question_has_one_prefix_which_leaves_it_a_token_of_its_own(prompts, worth):
    prefixes = by_prefix(asking(prompts), worth)
    assert sorted(q.row for each in prefixes for q in each.questions) == list(range(len(prompts)))
    for each in prefixes:
        assert all(q.prompt[:-1][: len(each.ids)] == each.ids for q in each.questions)


@given(st.lists(st.integers(0, 9), max_size=8))
def test_the_best_run_saves_the_most(common):
    def saved(first, last):
        return (last - first) * min(common[first:last], default=0)

    most, *run = best_run(common)
    every = itertools.combinations_with_replacement(range(len(common) + 1), 2)
    assert most == saved(*run) == max(itertools.starmap(saved, every))


FEEDS = st.lists(st.tuples(st.integers(1, 12), st.integers(0, 12)), min_size=1, max_size=6)


@given(FEEDS, st.integers(1, 20), st.integers(1, 8))
def test_passes_keep_their_limits_and_feed_every_token_once_in_order(shapes, tokens, logits):
    def spelled(row, feed):
        return [(row, feed.start + n, t, len(feed.ids) - n <= feed.wanted) for n, t in enumerate(feed.ids)]

    feeds = [Feed(3, list(range(length)), min(wanted, length)) for length, wanted in shapes]
    fed = []
    for first, run in passes(feeds, tokens, logits):
        assert len(run) * max(len(piece.ids) for piece in run) <= tokens
        assert sum(piece.wanted for piece in run) <= logits
        fed += [token for row, piece in enumerate(run, first) for token in spelled(row, piece)]
    assert fed == [token for row, feed in enumerate(feeds) for token in spelled(row, feed)]
