"""A chat job's running batch, its constraints and its wire."""

import json
import math
import os
import threading
from collections import Counter
from multiprocessing.connection import Pipe

import jsonschema_rs
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from nodeagent.engine.decoding import attention
from nodeagent.engine.decoding.fast import FastDecoder
from nodeagent.engine.decoding.grammars import Grammars
from nodeagent.engine.decoding.rows import Row
from nodeagent.engine.tokens.rendering import Renderer
from nodeagent.protocol.chat import WINDOW, Question, Sampling
from nodeagent.protocol.messages import Ask, Said
from nodeagent.protocol.shapes import Shape
from tests.nodeagent.engine.jobs import load, question, turns
from tests.nodeagent.engine.test_chat import Chat
from tests.support.families import SHAPES

NUMBER = {"type": "integer", "minimum": 0, "maximum": 9}
PAIR = {"type": "object", "properties": {"a": NUMBER}, "required": ["a"], "additionalProperties": False}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": PAIR}} for name in ("add", "take")]
CLASSES = Shape(choices=["red", "reddish", 'é "blue"'])


@pytest.fixture(scope="module")
def loaded(tiny_student):
    """One model with its own attention, and one with the decoder's."""
    own, ours = load(tiny_student), load(tiny_student)
    attention.install(ours)
    return own, ours, Renderer(tiny_student)


@torch.inference_mode()
def alone(model, prompt, count):
    ids, chances = [], []
    for _ in range(count):
        chance, token = model(input_ids=torch.tensor([prompt + ids])).logits[0, -1].log_softmax(-1).max(-1)
        ids.append(token.item()), chances.append(chance.item())
    return ids, chances


OPENINGS = [[], [5] * 40, [5] * 40 + [6] * 40, [7] * 70]
ARRIVALS = st.tuples(
    st.sampled_from(OPENINGS),
    st.lists(st.integers(1, 2), min_size=1, max_size=3),
    st.integers(1, 7),  # its length
    st.integers(0, 3),  # steps before the next arrives
    st.sampled_from(["", "", "pause", "leave", "follow"]),
)


@given(
    st.lists(ARRIVALS, min_size=2, max_size=8), st.sampled_from([1, 2**16, 2**30]), st.sampled_from([16, 999])
)
@settings(max_examples=25, derandomize=True, deadline=None)
def test_a_row_answers_as_it_does_alone_whoever_joins_leaves_or_came_before(loaded, arrivals, keep, tokens):
    own, ours, _ = loaded
    decoder, stayed = FastDecoder(ours, tokens, lambda: None, keep), []
    for opening, rest, room, steps, habit in arrivals:
        earlier = stayed[-1].prompt + stayed[-1].ids if habit == "follow" and stayed else opening
        decoder.add(row := Row(earlier + rest, room, paused=habit == "pause"))
        for _ in range(steps):
            decoder.step()
        decoder.drop([row]) if habit == "leave" else stayed.append(row)
    for row in stayed:
        row.paused = False
    decoder.run([])
    for row in stayed:
        ids, chances = alone(own, row.prompt, row.room)
        assert row.ids == ids and row.chances == pytest.approx(chances, abs=1e-3)
    assert len(decoder.shelf.kept) <= 1 or decoder.shelf._bytes() <= keep


def test_a_prefix_is_computed_once_and_an_answer_that_repeats_takes_two_passes(loaded, monkeypatch):
    def counting(self, runs):
        fed.append(sum(len(feed.ids) for _, _, feeds in runs for feed in feeds))
        return forward(self, runs)

    forward, fed = FastDecoder._forward, []
    monkeypatch.setattr(FastDecoder, "_forward", counting)
    decoder, prompt = FastDecoder(loaded[1], 999, lambda: None, 2**30), [5] * 100 + [1]
    decoder.run([Row(prompt, 6), Row(prompt, 6)])
    assert fed == [100, *[2] * 6]
    fed.clear()
    decoder.run([again := Row(prompt, 6)])
    assert (fed, again.cached, again.ids) == ([1, 5], 100, alone(loaded[0], prompt, 6)[0])


LEAVES = st.sampled_from(
    [
        NUMBER,
        {"type": "number", "minimum": -1, "maximum": 1},
        {"type": "boolean"},
        {"type": "string", "maxLength": 3},
        {"type": "string", "pattern": "^[a-c]{2}$"},
        {"type": "string", "format": "date"},
        {"enum": ["é", 'a"b', None, 3]},
    ]
)


def objects(inner):
    named = st.dictionaries(st.sampled_from(["a", "b c", "ü"]), inner, max_size=3)
    return named.map(lambda own: PAIR | {"properties": own, "required": list(own)[:2]})


def nested(inner):
    arrays = inner.map(lambda each: {"type": "array", "items": each, "maxItems": 2})
    return arrays | objects(inner) | st.lists(inner, min_size=1, max_size=2).map(lambda each: {"anyOf": each})


def test_every_answer_that_is_not_cut_off_fits_its_schema(loaded):
    _, model, renderer = loaded
    grammars, whole = Grammars(renderer, model.config.vocab_size), []

    @given(objects(st.recursive(LEAVES, nested, max_leaves=4)), st.integers(0, 999))
    @settings(max_examples=30, derandomize=True, deadline=None)
    def check(schema, seed):
        rules = [grammars.words(Shape(json_schema=json.dumps(schema)))]
        ways = [Sampling(), Sampling(temperature=1, seed=seed), Sampling(temperature=2, top_p=0.5, seed=seed)]
        batch = [
            Row([seed % 200], 90, lambda ids: ids[-1] == renderer.end, [], way, grammars.guide(rules, False))
            for way in ways
        ]
        FastDecoder(model, 999, lambda: None).run(batch)
        for row in (row for row in batch if row.ids[-1] == renderer.end):
            whole.append(answer := json.loads(renderer.decode(row.ids[:-1])))
            jsonschema_rs.validate(schema, answer, validate_formats=False)

    check()
    assert len(whole) > 45 and sum(map(bool, whole)) > 20


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_a_held_answer_is_a_class_and_its_confidence_is_not_raised_by_that(jobs, student, family):
    folder = student(family, **SHAPES[family])
    chat = Chat(jobs, folder)
    key = chat.ask("1 + 1", shape=CLASSES, max_tokens=40, logprobs=2)
    said = chat.finish().said(key)
    [sat] = jobs.sit([question("1 + 1", said)], 40, student=folder, shape=CLASSES).answers
    assert said in CLASSES.choices and sat.text == said
    assert math.log(sat.confidence) == pytest.approx(-sat.nats, rel=1e-4) and sat.confidence < 1e-4
    assert math.log(chat.last(key).confidence) == pytest.approx(-sat.nats, rel=1e-4)
    tokens = [each for piece in chat.pieces(key) for each in piece.logprobs]
    assert bytes(byte for each in tokens for byte in each.bytes).decode() == said
    assert all(each.logprob <= each.top_logprobs[0].logprob for each in tokens)


def test_several_answers_differ_and_follow_their_seed(jobs):
    chat = Chat(jobs)
    keys = [chat.ask("hi", n=3, temperature=1.5, seed=1) for _ in range(2)]
    chat.finish()
    one, other = (
        ["".join(piece.content for piece in chat.pieces(key) if piece.index == n) for n in range(3)]
        for key in keys
    )
    assert one == other and len(set(one)) == 3


def test_a_call_that_is_demanded_fits_its_tool(jobs, student):
    chat = Chat(jobs, student(max_position_embeddings=1024))
    how = {"tools": TOOLS, "max_tokens": 250, "parallel_calls": False}
    named, either = (chat.ask("?", must_call=name, **how) for name in ("take", ""))
    cut = chat.ask("?", must_call="", **how | {"max_tokens": 20})
    chat.finish()
    for key, names in ((named, {"take"}), (either, {"add", "take"})):
        [call] = chat.last(key).calls
        assert call.name in names and jsonschema_rs.is_valid(PAIR, call.arguments) and not chat.said(key)
    assert (chat.last(cut).finish, chat.said(cut)) == ("length", "")


@pytest.mark.parametrize(
    ("given", "strict", "kept"), [(7, ["add"], True), ("x", ["add"], False), ("x", [], True)]
)
def test_a_free_call_of_a_strict_tool_is_made_again_if_it_does_not_fit(
    jobs, monkeypatch, given, strict, kept
):
    renderer, choose = Renderer(jobs.student), Row._choose
    call = json.dumps({"name": "add", "arguments": {"a": given}})
    ids = [*renderer.encode(f"So.\n<tool_call>\n{call}\n</tool_call>"), renderer.end]
    monkeypatch.setattr(
        Row, "_choose", lambda row, scores: choose(row, scores) if row.guide else ids[len(row.ids)]
    )
    chat = Chat(jobs)
    key = chat.ask("?", tools=TOOLS[:1], strict=strict, max_tokens=99)
    [call] = chat.finish().last(key).calls
    assert chat.said(key) == "So."
    assert call.arguments == {"a": given} if kept else jsonschema_rs.is_valid(PAIR, call.arguments)


class Wired:
    """A chat job on a thread, with the agent's end of its wire."""

    def __init__(self, jobs):
        self.wire, engines = Pipe()
        self.chat = Chat(jobs, idle_seconds=600)
        self.chat.task.wire = os.dup(engines.fileno())
        self.thread = threading.Thread(target=self.chat.finish, daemon=True)
        self.thread.start()

    def tell(self, number, **fields):
        self.wire.send_bytes(Ask(attempt=1, key=f"{number:032x}", **fields).model_dump_json().encode())

    def ask(self, number, tokens, **fields):
        text = Question(messages=turns("?"), sampling=Sampling(max_tokens=tokens), **fields).model_dump_json()
        self.tell(number, part=text[:9])
        self.tell(number, part=text[9:], last=True)

    def until_finished(self, number):
        """How many pieces each question has had meanwhile, and that one's last."""
        counts = Counter()
        while True:
            assert self.wire.poll(120)
            piece = Said.model_validate_json(self.wire.recv_bytes()).piece
            counts[int(piece.question, 16)] += 1
            if piece.finish and int(piece.question, 16) == number:
                return counts, piece


def test_an_answer_waits_for_its_reader_and_holds_up_no_other(jobs, monkeypatch):
    monkeypatch.setattr(Row, "_choose", lambda row, _: 40 + len(row.ids) % 50)
    wired = Wired(jobs)
    wired.ask(1, 400)
    wired.ask(2, 3 * WINDOW, streamed=False)
    counts, last = wired.until_finished(2)
    assert (counts[1], last.tokens) == (WINDOW, 3 * WINDOW) and counts[2] <= 3
    wired.tell(1, read=400)
    assert wired.until_finished(1)[1].tokens == 400

    wired.ask(3, 400)
    wired.ask(4, 5, adapter="adapter-not-here-yet")
    wired.tell(3, gone=True)
    wired.ask(5, 2 * WINDOW, streamed=False)
    assert wired.until_finished(5)[0][3] < WINDOW
    wired.chat.folder.request_stop("displaced")
    assert wired.until_finished(4)[1].finish == "elsewhere"
    wired.thread.join(120)
    assert wired.chat.ending == ("snapshot", "displaced")
