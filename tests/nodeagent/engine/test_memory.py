from unittest.mock import Mock

import pytest
import torch
from transformers import Qwen2Config

from nodeagent.engine import devices, memory
from nodeagent.engine.models import students
from tests.nodeagent.engine.jobs import chat, question, stop_at

ROWS = [chat("abcdefghijkl"[n] * (60 + n), f"{n}") for n in range(12)]  # with no beginning to share
EXAM = [question("x" * (20 + n), f"{n}") for n in range(12)]


@pytest.fixture(autouse=True)
def room_to_halve_twice(monkeypatch):
    monkeypatch.setattr(memory, "CPU_PASS", 1024)


@pytest.fixture
def room(monkeypatch):
    """Gives students memory for only so many tokens; gradient checkpointing makes a token cost a tenth."""
    load = students.load

    def limit(tokens, late=False):
        def fail(*_):
            raise torch.OutOfMemoryError("CUDA out of memory.")

        def check(layer, args):
            rows, width, _ = args[0].shape
            if rows * width / (10 if layer.gradient_checkpointing else 1) > tokens:
                # Late, the upper layer's gradients have been added up already.
                args[0].register_hook(fail) if late else fail()

        def loading(*args):
            model = load(*args)
            model.model.layers[1].register_forward_pre_hook(check)
            return model

        monkeypatch.setattr(students, "load", loading)

    return limit


def savings(run):
    return [
        line.removeprefix("Short of memory: going on with ")
        for line in run.text.splitlines()
        if "Short" in line
    ]


@pytest.mark.parametrize(
    ("tokens", "late", "expected"),
    [
        (600, False, ["passes of 512 tokens."]),
        (600, True, ["passes of 512 tokens."]),
        (50, False, ["passes of 512 tokens.", "passes of 256 tokens.", "gradient checkpointing."]),
    ],
)
def test_training_retries_with_less_memory_and_the_same_mathematics(jobs, room, tokens, late, expected):
    roomy = jobs.train(ROWS, batch_size=12)
    room(tokens, late)
    tight = jobs.train(ROWS, batch_size=12)
    assert savings(tight) == expected
    assert tight.losses == pytest.approx(roomy.losses, rel=1e-5)
    torch.testing.assert_close(tight.weights, roomy.weights, atol=1e-4, rtol=0)


def test_a_checkpoint_carries_the_pass_size_and_gradient_checkpointing(jobs, room):
    room(50)
    first = jobs.train(ROWS, batch_size=12, watch=stop_at(2))
    second = jobs.train(ROWS, batch_size=12, resume=first)
    assert savings(second) == []
    assert second.output() == jobs.train(ROWS, batch_size=12).output()


def test_each_attempt_lost_to_memory_saves_once(jobs):
    first = jobs.train(memory_setbacks=1, watch=stop_at(1))
    assert savings(first) == ["passes of 512 tokens."]
    assert savings(jobs.train(memory_setbacks=1, resume=first)) == []
    assert savings(jobs.train(memory_setbacks=2, resume=first)) == ["passes of 256 tokens."]


def test_rows_that_fill_a_pass_go_straight_to_gradient_checkpointing(jobs, student):
    folder = student(max_position_embeddings=2048)
    run = jobs.train([{"text": "x" * 1100}], student=folder, max_steps=1, memory_setbacks=1)
    assert savings(run) == ["gradient checkpointing."]


def test_a_sitting_retries_with_less_memory_and_the_same_answers(jobs, room):
    roomy = jobs.sit(EXAM).answers
    room(60)
    tight = jobs.sit(EXAM)
    assert savings(tight)
    assert [a.text for a in tight.answers] == [a.text for a in roomy]
    assert [a.nats for a in tight.answers] == pytest.approx([a.nats for a in roomy], rel=1e-5)


def test_with_nothing_left_to_save_a_job_fails_for_memory(jobs, room):
    room(1)
    assert jobs.train(ROWS).ending == jobs.sit(EXAM).ending == ("failed", "memory")


def test_running_out_while_loading_is_worth_another_attempt(jobs, monkeypatch):
    monkeypatch.setattr(students, "load", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    assert jobs.train().ending == ("crashed", "memory")


def test_on_other_hardware_the_passes_are_sized_again(jobs, room, monkeypatch):
    room(50)
    first = jobs.train(ROWS, batch_size=12, watch=stop_at(1))
    room(10**6)
    monkeypatch.setattr(devices, "name", lambda _: "a larger card")
    progress = jobs.train(ROWS, batch_size=12, resume=first, watch=stop_at(2)).checkpoint[0].progress
    assert first.checkpoint[0].progress.recompute
    assert (progress.pass_tokens, progress.recompute) == (1024, False)


def test_a_cards_passes_grow_with_its_free_memory(monkeypatch):
    shape = Qwen2Config(hidden_size=896, intermediate_size=4864, num_hidden_layers=24)
    model = Mock(device=torch.device("cuda"), dtype=torch.bfloat16, config=shape, parameters=list)
    budgets = []
    for gib in (1, 4, 14, 78):
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _, gib=gib: (gib * 2**30, 0))
        budgets.append(memory.pass_tokens(model, longest=300))
    assert budgets == [300, 1792, 8448, 16_384]


def test_other_errors_are_not_retried():
    with pytest.raises(RuntimeError, match="size"):
        memory.retrying(lambda: torch.zeros(2) + torch.zeros(3), pytest.fail, "")
