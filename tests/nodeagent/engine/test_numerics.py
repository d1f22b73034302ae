"""Losses that are not finite, and half precision, which a CPU can run slowly."""

import copy
import math

import numpy as np
import pytest
import torch
from peft import PeftModel

from nodeagent.engine import devices, learner, plan
from nodeagent.engine.examples import Sequence
from nodeagent.engine.loss import token_losses
from nodeagent.engine.rendering import Renderer
from nodeagent.engine.train import Training
from nodeagent.protocol.checkpoint import section
from tests.nodeagent.engine.jobs import SUMS, load, question, stop_at


@pytest.fixture
def precision(monkeypatch):
    return lambda dtype: monkeypatch.setattr(devices, "weights_dtype", lambda _: dtype)


def ruin_at(monkeypatch, ruinous):
    monkeypatch.setattr(plan, "learning_rate", lambda lr, step, _: 1e30 if step == ruinous else lr)


def test_a_loss_that_stays_non_finite_fails_and_keeps_the_last_good_checkpoint(jobs, monkeypatch):
    ruin_at(monkeypatch, 3)
    run = jobs.train(max_steps=20, checkpoint_every=0)
    assert run.ending == ("failed", "non_finite")
    assert run.losses[3:] == [None] * 5
    header, tensors = run.checkpoint
    assert header.progress.step == 2
    assert all(np.abs(value).max() < 1 for value in section(tensors, "adapter").values())


def test_weights_ruined_by_the_last_step_are_never_done(jobs, monkeypatch):
    ruin_at(monkeypatch, 4)
    assert jobs.train(max_steps=4).ending == ("failed", "non_finite")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_bad_step_leaves_weights_optimiser_and_scale_alone(jobs, monkeypatch, precision, dtype):
    precision(dtype)
    job = jobs.training()
    training = Training(job, job.task.spec)
    training.learner.step(training.examples[0], 0.01)
    before = copy.deepcopy((training.learner.tensors(), training.progress.scaler))
    monkeypatch.setattr(learner, "token_losses", lambda *args: token_losses(*args) * math.nan)
    assert math.isnan(training.learner.step(training.examples[1], 0.01)[0])
    np.testing.assert_equal(training.learner.tensors(), before[0])
    assert training.progress.scaler.get("scale") == before[1].get("scale")


def test_a_short_round_that_skipped_every_step_is_never_done(jobs, monkeypatch):
    monkeypatch.setattr(learner.Learner, "step", lambda *_: (1.0, math.inf))
    assert jobs.train(validation=SUMS[:1], max_steps=2).ending == ("failed", "non_finite")


def test_a_round_goes_on_after_one_bad_step(jobs, monkeypatch):
    def watch(_, event):
        factor = math.nan if event.kind == "step" and event.step == 2 else 1
        monkeypatch.setattr(learner, "token_losses", lambda *args: token_losses(*args) * factor)

    run = jobs.train(watch=watch)
    assert "Step 3 is skipped" in run.text
    assert [loss is None for loss in run.losses] == [False, False, True, False]
    assert run.result.outcome == "done"


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_follows_full_precision_with_fp32_adapters(jobs, precision, dtype):
    full = jobs.train(lr=1e-3)
    precision(dtype)
    half = jobs.train(lr=1e-3)
    assert half.losses == pytest.approx(full.losses, rel=0.01)
    norms = [[event.grad_norm for event in run.events("step")] for run in (half, full)]
    assert norms[0] == pytest.approx(norms[1], rel=0.1)
    assert {value.dtype for value in half.weights.values()} == {np.dtype("float32")}


def test_fp16_repeats_a_step_that_overflows_and_resumes_with_its_scale(jobs, precision, monkeypatch):
    precision(torch.float16)
    scaler = torch.amp.GradScaler
    monkeypatch.setattr(torch.amp, "GradScaler", lambda *a, **k: scaler(*a, init_scale=2.0**24, **k))
    first = jobs.train(watch=stop_at(1))
    assert "skipped" not in first.text
    assert first.checkpoint[0].progress.scaler["scale"] < 2**24
    assert jobs.train(resume=first).output() == jobs.train().output()


def test_a_round_that_began_in_fp16_continues_in_fp32(jobs, precision):
    precision(torch.float16)
    first = jobs.train(watch=stop_at(2))
    precision(torch.float32)
    assert jobs.train(resume=first).losses == pytest.approx(jobs.train().losses[2:], rel=0.01)


def test_a_student_that_overflows_fp16_fails_with_advice(jobs, student, precision):
    precision(torch.float16)
    folder = student()
    model = load(folder)
    model.model.layers[0].mlp.down_proj.weight.data *= 5e4
    model.save_pretrained(folder)
    for run in (jobs.train(student=folder), jobs.sit([question("a", "b")], student=folder)):
        assert run.ending == ("failed", "non_finite")
        assert "bf16" in run.result.detail


def test_a_sitting_in_bf16_does_not_round_its_adapter_into_the_student(jobs, precision):
    run, row = jobs.train(), question("1 + 1", "2")
    precision(torch.bfloat16)
    [answer] = jobs.sit([row], adapter=run.output()).answers
    stock = PeftModel.from_pretrained(load(jobs.student, dtype=torch.bfloat16), run.peft_folder())
    sequence = Sequence.of(*Renderer(jobs.student).turn(row["messages"], row["references"][0], None))
    assert answer.nats == pytest.approx(token_losses(stock, [sequence]).sum().item(), rel=1e-6)


@pytest.mark.parametrize(("capability", "dtype"), [((7, 5), torch.float16), ((8, 0), torch.bfloat16)])
def test_bf16_is_only_for_cards_that_have_it(monkeypatch, capability, dtype):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert devices.weights_dtype(torch.device("cuda:0")) == dtype
