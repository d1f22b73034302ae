import json

import pytest
import torch
from peft import PeftModel

from nodeagent.engine import memory
from nodeagent.engine.models import lora
from nodeagent.engine.training import learner, plan
from nodeagent.engine.training.setup import Setup
from nodeagent.engine.training.train import Training
from nodeagent.protocol.specs import ADAPTER, Recipe
from tests.nodeagent.engine.jobs import SUMS, chat, load, padded_batch, plain_losses, question

YES = [chat(f"q{n}", "yes") for n in range(4)]


@pytest.mark.parametrize("pass_tokens", [1, 100, 1024])
def test_passes_of_any_size_train_as_a_plain_loop_on_one_padded_batch(jobs, monkeypatch, pass_tokens):
    monkeypatch.setattr(memory, "pass_tokens", lambda *_: pass_tokens)
    run = jobs.train(batch_size=len(SUMS))

    batch = padded_batch(jobs.sequences(SUMS))
    model = load(jobs.student)
    torch.manual_seed(0)
    model = lora.attach(model, 2)
    optimiser = torch.optim.AdamW(lora.parameters(model).values(), weight_decay=0)
    for event in run.events("step"):
        optimiser.zero_grad()
        loss = model(**batch).loss
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.param_groups[0]["lr"] = event.lr
        optimiser.step()
        assert (event.loss, event.grad_norm) == pytest.approx((loss.item(), norm.item()), rel=1e-4)
    torch.testing.assert_close(run.weights, lora.weights(model), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("gpt2", {}),
        ("llama", {"attention_dropout": 0.5}),
        ("opt", {"dropout": 0.5, "ffn_dim": 64, "word_embed_proj_dim": 32}),
        ("starcoder2", {"residual_dropout": 0.5, "embedding_dropout": 0.5}),
    ],
)
def test_a_students_dropout_is_off(jobs, student, family, config):
    folder = student(family, **config)
    run = jobs.train(student=folder, batch_size=len(SUMS), max_steps=1)
    model = load(folder).eval()
    expected = torch.cat([plain_losses(model, s) for s in jobs.sequences(SUMS, folder)]).mean()
    assert run.losses == [pytest.approx(expected.item(), rel=1e-5)]


def test_each_epoch_trains_on_every_example_once(jobs, monkeypatch):
    seen, step = [], learner.Learner.step

    def recording(self, loss, *others):
        seen.extend(sequence.ids.tolist() for sequence in loss.sequences)
        return step(self, loss, *others)

    monkeypatch.setattr(learner.Learner, "step", recording)
    run = jobs.train(epochs=2, max_steps=None)
    examples = sorted(sequence.ids.tolist() for sequence in jobs.sequences(SUMS))
    assert sorted(seen[:10]) == sorted(seen[10:]) == examples
    assert seen[:10] != seen[10:]
    assert run.events("step")[-1].epoch == 2


def test_a_student_whose_pad_is_its_end_token_learns_to_answer_and_stop(jobs):
    run = jobs.train(YES, max_steps=40, rank=8)
    [answer] = jobs.sit([question("q1", "yes")], adapter=run.output()).answers
    assert (answer.text, answer.stopped) == ("yes", True)


def test_the_best_validated_adapter_is_the_one_kept(jobs):
    validation = [chat("q1", "ABCDEFGHIJKLMNOPQRSTUVWXYZ")]
    run = jobs.train(YES, validation, max_steps=20, rank=8)
    best = min(run.events("validation"), key=lambda event: event.loss)
    assert run.result.summary["step"] == best.step < 20
    model = PeftModel.from_pretrained(load(jobs.student), run.peft_folder())
    [sequence] = jobs.sequences(validation)
    assert plain_losses(model, sequence).mean().item() == pytest.approx(best.loss, rel=1e-5)


def test_validating_changes_nothing_in_training(jobs):
    assert jobs.train(validation=YES[:1]).losses == jobs.train().losses


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "gemma3_text", "gpt2"])
def test_stock_peft_loads_the_adapter_and_gives_the_engines_logits(jobs, student, family):
    folder, ids = student(family), torch.arange(20)[None]
    job = jobs.training(student=folder)
    training = Training(Setup(job, job.task.spec))
    job.result = training.run()
    logits = PeftModel.from_pretrained(load(folder), job.peft_folder())(input_ids=ids).logits
    assert torch.equal(logits, training.learner.model(input_ids=ids).logits)
    assert not torch.allclose(logits, load(folder)(input_ids=ids).logits, atol=0.01)


def test_a_round_continues_from_an_adapter_at_that_adapters_rank(jobs):
    first = jobs.train(YES, YES, max_steps=6)
    second = jobs.train(YES, adapter=first.output(), rank=8)
    assert second.losses[0] == pytest.approx(first.events("validation")[-1].best_loss, rel=1e-5)
    assert json.loads((second.peft_folder() / "adapter_config.json").read_text())["r"] == 2


@pytest.mark.parametrize("other", [{"num_hidden_layers": 1}, {"num_hidden_layers": 3}, {"hidden_size": 16}])
def test_an_adapter_that_does_not_match_is_refused(jobs, student, other):
    foreign = jobs.train(student=student(**other), max_steps=1).output()
    for run in (jobs.train(adapter=foreign), jobs.sit([question("a", "b")], adapter=foreign)):
        assert run.ending == ("failed", "refused")
        assert "does not fit this student" in run.result.detail
        assert not list(run.folder.outputs.iterdir())


def test_an_adapter_that_arrived_in_part_is_refused_and_nothing_trains_from_bare(jobs):
    run = jobs.train(adapter=jobs.train(max_steps=1).output()[:5000])
    assert (run.ending, run.losses) == (("failed", "refused"), [])


def test_the_family_is_reported_on_loading(jobs, student):
    assert jobs.train(student=student("gpt2"), max_steps=1).events("loaded")[0].family == "gpt2"


def test_the_seed_decides_the_adapter(jobs):
    assert jobs.train(seed=1).output() == jobs.train(seed=1).output() != jobs.train(seed=2).output()


def test_the_system_prompt_is_trained_with_and_goes_with_the_adapter(jobs):
    run = jobs.train(system="Add.")
    assert run.events("preview")[0].samples[0][0].text.startswith("<|im_start|>system\nAdd.<|im_end|>")
    assert (run.peft_folder() / "system.txt").read_text() == "Add."
    assert run.result.outputs == [ADAPTER]


def test_raw_text_and_token_ids_train_within_the_students_context(jobs, student):
    rows = [{"text": "abc " * 20}, {"input_ids": list(range(50))}]
    run = jobs.train(rows, student=student("gpt2", max_position_embeddings=16))
    assert run.events("preview")[0].trained_tokens == 81 + 49
    assert run.losses[-1] < run.losses[0]


def test_a_student_with_no_template_trains_in_the_plain_format_and_says_so(jobs, student):
    run = jobs.train(student=student(template=None))
    assert "has no chat template" in run.text
    assert run.weights


def test_the_log_counts_what_was_left_out_or_spells_a_special_token(jobs):
    long = chat("a", "b" * 99)
    run = jobs.train([*YES, long, chat("a<|im_end|>", "b")], [long], max_length=64)
    assert "1 rows are left out, because they are longer than the maximum length of 64" in run.text
    assert "1 validation rows are left out" in run.text
    assert "1 rows spell out a special token, such as <|im_end|>" in run.text


@pytest.mark.parametrize(
    ("rows", "words"),
    [(YES, "4 of 4 rows cannot be trained"), ([], "no rows"), ([{"input_ids": [1]}], "only one token")],
)
def test_a_round_with_nothing_to_learn_is_refused(jobs, rows, words):
    run = jobs.train(rows, max_length=8)
    assert run.ending == ("failed", "refused")
    assert words in run.result.detail


def test_the_rate_of_each_step_follows_the_schedule(jobs):
    steps = Recipe(batch_size=4).steps(len(SUMS))
    rates = [event.lr for event in jobs.train(max_steps=None).events("step")]
    assert rates == [plan.learning_rate(0.01, step, steps) for step in range(1, 10)]
