"""QLoRA, full fine-tuning, and training from scratch."""

import json
import shutil

import numpy as np
import pytest
import torch
from peft import PeftModel

from nodeagent.engine.models import methods, students
from nodeagent.protocol import adapter
from nodeagent.protocol.specs import Recipe
from tests.nodeagent.engine.jobs import DEVICE, SUMS, chat, load, padded_batch, question, stop_at
from tests.nodeagent.engine.losses.test_fast import ROWS, errors

YES = [chat(f"q{n}", "yes") for n in range(4)]
COUNTING = [{"input_ids": list(range(n, n + 20))} for n in range(8)]
WIDE = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 32}  # NF4 works in blocks of 64


@pytest.fixture
def shape(tmp_path, tiny_student):
    """A student that is only a config."""
    (tmp_path / "shape").mkdir()
    shutil.copy(tiny_student / "config.json", tmp_path / "shape")
    return tmp_path / "shape"


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_full_fine_tuning_equals_a_plain_loop_and_gives_a_model_folder(jobs, student, family):
    folder = student(family)
    run = jobs.train(student=folder, method="full", batch_size=len(SUMS), lr=1e-3)
    model, batch = load(folder).eval(), padded_batch(jobs.sequences(SUMS, folder))
    groups = [
        {"params": [p for p in model.parameters() if p.ndim == rank], "weight_decay": decay}
        for rank, decay in ((2, 0.01), (1, 0))
    ]
    optimiser = torch.optim.AdamW(groups)
    for event in run.events("step"):
        optimiser.zero_grad()
        (loss := model(**batch).loss).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for group in groups:
            group["lr"] = event.lr
        optimiser.step()
        assert (event.loss, event.grad_norm) == pytest.approx((loss.item(), norm.item()), rel=1e-4)
    trained, loading = load(run.peft_folder(), output_loading_info=True)
    assert not loading["missing_keys"] and not loading["unexpected_keys"]
    assert trained(**batch).loss.item() == pytest.approx(model(**batch).loss.item(), rel=1e-4)
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        assert (run.peft_folder() / name).read_bytes() == (folder / name).read_bytes()


def test_only_matrices_decay(tiny_student):
    model = load(tiny_student)
    before = [p.detach().clone() for p in model.parameters()]
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    methods.optimiser(list(model.parameters()), Recipe(method="scratch")).step()
    assert all(
        torch.equal(p, old) == (p.ndim == 1) for p, old in zip(model.parameters(), before, strict=True)
    )


@pytest.mark.parametrize("method", ["qlora", "full", "scratch"])
def test_each_method_resumes_byte_identical_and_learns_to_answer(jobs, student, method):
    options = {"student": student(**WIDE), "method": method}
    recipe = {"rows": YES, "validation": YES[:1], "max_steps": 24, "rank": 8} | options
    unbroken, first = jobs.train(**recipe), jobs.train(**recipe, watch=stop_at(13))
    assert "padded batches" not in unbroken.text
    assert jobs.train(**recipe, resume=first).output() == unbroken.output()
    [answer] = jobs.sit([question("q1", "yes")], adapter=unbroken.output(), **options).answers
    assert (answer.text, answer.stopped) == ("yes", True)


def test_a_checkpoint_alone_gives_the_model_folder_of_its_best_step(jobs, tmp_path):
    run = jobs.train(YES, YES[:1], method="full", max_steps=40, watch=stop_at(5))
    (tmp_path / "partial").write_bytes(adapter.pack(*run.checkpoint))
    adapter.extract(tmp_path / "partial", tmp_path / "model")
    loss = load(tmp_path / "model")(**padded_batch(jobs.sequences(YES[:1]))).loss
    assert loss.item() == pytest.approx(run.events("validation")[-1].best_loss, rel=1e-4)
    assert "after step 4 of 40. They are partial" in (tmp_path / "model" / "README.md").read_text()


def test_a_config_alone_trains_from_scratch_on_token_ids_and_sits_an_exam(jobs, shape):
    run = jobs.train(COUNTING, student=shape, method="scratch", max_steps=20)
    assert sorted(path.name for path in run.peft_folder().iterdir()) == [
        *("README.md", "config.json", "model.safetensors")
    ]
    [before], [after] = (
        jobs.sit(COUNTING[:1], student=shape, method="scratch", adapter=made).answers
        for made in (None, run.output())
    )
    assert after.nats < before.nats / 4


def test_from_scratch_the_seed_decides_the_weights_and_the_students_own_do_not(jobs, student, shape):
    first, second, other = (
        jobs.train(COUNTING, student=folder, method="scratch", max_steps=1, seed=seed).weights
        for folder, seed in ((shape, 1), (student(seed=5), 1), (shape, 2))
    )
    np.testing.assert_equal(first, second)
    assert not np.allclose(first["lm_head.weight"], other["lm_head.weight"], atol=0.05)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"model_type": "none"}, "cannot be loaded"),
        ({"hidden_size": "wide"}, "cannot be loaded"),
        ({"hidden_size": -4}, "cannot be loaded"),
        ({"hidden_act": "none"}, "cannot be loaded"),
        ({"vocab_size": 10}, "only 10 tokens"),
    ],
)
def test_a_config_that_makes_no_model_for_the_data_is_refused(jobs, shape, change, words):
    path = shape / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    run = jobs.train(COUNTING, student=shape, method="scratch")
    assert run.ending == ("failed", "refused") and words in run.result.detail


def test_a_tokenizer_with_more_tokens_than_the_model_is_refused(jobs, student):
    run = jobs.train(student=student(vocab_size=100), method="scratch")
    assert run.ending == ("failed", "refused") and "100" in run.result.detail


@pytest.mark.parametrize("earlier", ["lora", "full"])
def test_full_fine_tuning_continues_from_an_adapter_or_a_model(jobs, earlier):
    first = jobs.train(YES, YES, method=earlier)
    second = jobs.train(YES, adapter=first.output(), method="full")
    assert second.losses[0] == pytest.approx(first.events("validation")[-1].best_loss, rel=1e-4)


def test_lora_does_not_continue_from_a_whole_model(jobs):
    run = jobs.train(adapter=jobs.train(method="full", max_steps=1).output())
    assert run.ending == ("failed", "refused") and "method full" in run.result.detail


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_qlora_keeps_the_student_in_four_bits_with_the_padded_batchs_gradients(jobs, student, family):
    folder, recipe = student(family, **WIDE), Recipe(method="qlora", precision="fp32")
    model = methods.trainable(jobs.training(), folder, "", torch.device(DEVICE), recipe)
    layers = [module.base_layer for module in model.modules() if hasattr(module, "base_layer")]
    assert all(2 * each.weight.nbytes == each.in_features * each.out_features for each in layers)
    for parameter in (p for p in model.parameters() if p.requires_grad):
        torch.nn.init.normal_(parameter, std=0.1)
    assert max(errors(model, [ROWS])) < 1e-5


def test_a_qlora_adapter_fits_the_unquantised_student(jobs, student):
    folder = student(**WIDE)
    run, batch = jobs.train(student=folder, method="qlora"), padded_batch(jobs.sequences(SUMS, folder))
    adapted = PeftModel.from_pretrained(load(folder), run.peft_folder())
    assert adapted(**batch).loss < 0.95 * load(folder)(**batch).loss


def test_qlora_without_bitsandbytes_is_refused(jobs, monkeypatch):
    monkeypatch.setattr(students, "find_spec", lambda _: None)
    assert "needs bitsandbytes" in jobs.train(method="qlora").result.detail
