"""Losses that are not finite, and half precision, which a CPU can run slowly."""

import math
import re

import numpy as np
import pytest
import torch
from peft import PeftModel

from nodeagent.engine import devices, precision
from nodeagent.engine.losses import fast
from nodeagent.engine.losses.plain import token_losses
from nodeagent.engine.models import students
from nodeagent.engine.objectives.formulas import Loss
from nodeagent.engine.tokens.examples import TokenSequence
from nodeagent.engine.tokens.rendering import Renderer
from nodeagent.engine.training import learner, plan
from nodeagent.engine.training.setup import Setup
from nodeagent.protocol import checkpoint
from nodeagent.protocol.checkpoint import section
from tests.nodeagent.engine.jobs import DEVICE, SUMS, chat, load, question, stop_at
from tests.support.families import SHAPES


@pytest.fixture
def old_card(monkeypatch):
    monkeypatch.setattr(devices, "weights_dtype", lambda _: torch.float16)


@pytest.fixture
def overflowing(student):
    model = load(folder := student())
    model.model.layers[0].mlp.down_proj.weight.data *= 5e4
    model.save_pretrained(folder)
    return folder


def became(run):
    return run.result.summary["precision"], run.result.summary["overflowed"]


def spoil(monkeypatch, factor, losses=fast.losses):
    monkeypatch.setattr(fast, "losses", lambda *args: losses(*args) * factor)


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


@pytest.mark.parametrize("kind", ["fp32", "fp16"])
def test_a_bad_step_leaves_weights_optimiser_and_scale_alone(jobs, monkeypatch, kind):
    job = jobs.training(precision=kind)
    training = Setup(job, job.task.spec)
    training.learner.step(Loss(training.train.examples[0]), 0.01)
    before = checkpoint.dump(training.header, training.learner.tensors())
    spoil(monkeypatch, math.nan)
    assert math.isnan(training.learner.step(Loss(training.train.examples[1]), 0.01)[0]["loss"])
    assert checkpoint.dump(training.header, training.learner.tensors()) == before


def test_a_short_round_that_skipped_every_step_is_never_done(jobs, monkeypatch):
    monkeypatch.setattr(learner.Learner, "step", lambda *_: ({"loss": 1.0}, math.inf))
    assert jobs.train(validation=SUMS[:1], max_steps=2).ending == ("failed", "non_finite")


def test_a_round_goes_on_after_one_bad_step(jobs, monkeypatch):
    def watch(_, event):
        spoil(monkeypatch, math.nan if event.kind == "step" and event.step == 2 else 1)

    run = jobs.train(watch=watch)
    assert "Step 3 is skipped" in run.text
    assert [loss is None for loss in run.losses] == [False, False, True, False]
    assert run.result.outcome == "done"


@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.parametrize("kind", ["fp16", "bf16"])
def test_half_precision_follows_full_precision_and_trains_fp32_weights(jobs, kind, method):
    full, half = (
        jobs.train(lr=1e-3, method=method, precision=each, device=DEVICE) for each in ("fp32", kind)
    )
    assert half.losses == pytest.approx(full.losses, rel=0.01) and half.losses != full.losses
    norms = [[event.grad_norm for event in run.events("step")] for run in (half, full)]
    assert norms[0] == pytest.approx(norms[1], rel=0.1)
    assert {value.dtype for value in half.weights.values()} == {np.dtype("float32")}
    assert "padded batches" not in half.text


def test_fp16_repeats_a_step_that_overflows_and_resumes_with_its_scale(jobs, old_card, monkeypatch):
    monkeypatch.setattr(precision, "FIRST_SCALE", 2.0**24)
    first = jobs.train(watch=stop_at(1))
    assert "skipped" not in first.text and "overflows" not in first.text
    assert first.checkpoint[0].progress.scaler["scale"] < 2**24
    assert jobs.train(resume=first).output() == jobs.train().output()


def test_the_loss_scale_doubles_after_long_enough_without_overflow():
    state = {}
    for _ in range(precision.DOUBLING_STEPS):
        state = precision.after_success(state, precision.scales(state)[0])
    assert precision.scales(state)[0] == 2 * precision.FIRST_SCALE


def test_one_bad_batch_is_reported_and_leaves_the_loss_scale_as_it_was(jobs, monkeypatch):
    def watch(_, event):
        if event.kind == "step":
            bad[0] = 2**16 * (event.step == 1)

    bad, losses = [0], fast.losses
    monkeypatch.setattr(precision, "FIRST_SCALE", 2.0**8)
    monkeypatch.setattr(fast, "losses", lambda model, rows, w: losses(model, rows, w and w * (bad[0] or 1)))
    run = jobs.train(precision="fp16", checkpoint_every=0, watch=watch)
    assert re.findall(r"Step (\d) took \d+ tries.* from 256 to", run.text) == ["2"]
    assert run.checkpoint[0].progress.scaler["scale"] == 2**8


def test_the_loss_scale_follows_steps_that_keep_needing_less_and_never_runs_away():
    state, seen = {"scale": 2.0**16, "steps": 9}, []
    for _ in range(4):
        seen.append((state := precision.after_success(state, 2.0**7))["scale"])
    assert seen == [2**16, 2**12, 2**8, 2**7]
    for _ in range(40 * precision.DOUBLING_STEPS):
        state = precision.after_success(state, state["scale"])
    assert state["scale"] == precision.MOST_SCALE


def test_a_round_that_began_in_fp16_continues_in_fp32(jobs, old_card, monkeypatch):
    first = jobs.train(watch=stop_at(2))
    monkeypatch.undo()
    assert jobs.train(resume=first).losses == pytest.approx(jobs.train().losses[2:], rel=0.01)


@pytest.mark.parametrize("method", ["lora", "full"])
def test_a_student_that_overflows_fp16_goes_on_in_fp32_and_says_so(jobs, old_card, overflowing, method):
    options = {"student": overflowing, "method": method, "lr": 1e-3}
    run, first = jobs.train(**options), jobs.train(**options, watch=stop_at(2))
    assert run.text.count("overflows in fp16") == 1
    assert became(run) == became(jobs.train(**options, resume=first)) == ("fp32", True)
    assert run.losses == pytest.approx(jobs.train(**options, precision="fp32").losses, rel=0.01)
    assert jobs.train(**options, resume=first).output() == run.output()


def test_a_sitting_that_overflows_fp16_goes_on_in_fp32(jobs, old_card, overflowing):
    auto, full = (jobs.sit([question("a", "b")], student=overflowing, precision=p) for p in ("auto", "fp32"))
    assert auto.answers[0].nats == pytest.approx(full.answers[0].nats, rel=0.01)
    assert (became(auto), became(full)) == (("fp32", True), ("fp32", False))


def test_results_say_what_auto_became(jobs, old_card):
    assert became(jobs.train(max_steps=1)) == became(jobs.sit([question("a", "b")])) == ("fp16", False)


@pytest.fixture
def overflow_on(monkeypatch):
    """Has a model in fp16 overflow where it reads a token that `happens(ids)` picks, and nowhere else."""

    def install(happens, real=students.load):
        def spoiled(_, given, out):
            return out.masked_fill(happens(given[0])[..., None] & (out.dtype == torch.float16), math.inf)

        def loading(*args):
            (model := real(*args)).get_input_embeddings().register_forward_hook(spoiled)
            return model

        monkeypatch.setattr(students, "load", loading)

    return install


@pytest.mark.parametrize("family", ["llama", "lfm2"])
@pytest.mark.parametrize("where", ["prompt", "answer"])
def test_a_sitting_that_overflows_on_one_row_goes_on_in_fp32(
    jobs, student, old_card, overflow_on, family, where
):
    folder, rows = student(family, **SHAPES[family]), [question("a", "b"), question("a%", "b")]
    full = jobs.sit(rows, student=folder, precision="fp32").answers
    [token] = Renderer(folder).encode("%")
    # Only the steps of an answer feed one token for each row.
    overflow_on(lambda ids: ids == token if where == "prompt" else (ids >= 0) & (ids.numel() == len(rows)))
    run = jobs.sit(rows, student=folder)
    assert became(run) == ("fp32", True) and run.text.count("overflows in fp16") == 1
    assert [answer.text for answer in run.answers] == [answer.text for answer in full]
    assert [answer.nats for answer in run.answers] == pytest.approx(
        [answer.nats for answer in full], rel=1e-3
    )
    assert jobs.sit(rows, student=folder, precision="fp16").ending == ("failed", "non_finite")


def test_a_round_that_overflows_only_in_validation_goes_on_in_fp32(jobs, old_card, overflow_on):
    [token] = Renderer(jobs.student).encode("%")
    overflow_on(lambda ids: ids == token)
    run = jobs.train(validation=[chat("%", "b")], max_steps=2)
    assert became(run) == ("fp32", True) and run.events("validation")[0].best_step


def test_where_the_owner_asks_for_fp16_an_overflow_fails_with_advice(jobs, overflowing):
    options = {"student": overflowing, "precision": "fp16"}
    for run in (jobs.train(**options), jobs.sit([question("a", "b")], **options)):
        assert run.ending == ("failed", "non_finite")
        assert "bf16" in run.result.detail


def test_a_sitting_in_bf16_does_not_round_its_adapter_into_the_student(jobs):
    run, row = jobs.train(), question("1 + 1", "2")
    [answer] = jobs.sit([row], adapter=run.output(), precision="bf16").answers
    stock = PeftModel.from_pretrained(load(jobs.student, dtype=torch.bfloat16), run.peft_folder())
    sequence = TokenSequence.of(*Renderer(jobs.student).turn(row["messages"], row["references"][0], None))
    assert answer.nats == pytest.approx(token_losses(stock, [sequence]).sum().item(), rel=1e-6)


@pytest.mark.parametrize(("capability", "dtype"), [((7, 5), torch.float16), ((8, 0), torch.bfloat16)])
def test_bf16_is_only_for_cards_that_have_it(monkeypatch, capability, dtype):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert devices.weights_dtype(torch.device("cuda:0")) == dtype
