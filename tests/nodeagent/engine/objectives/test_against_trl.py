"""Each objective's loss and gradient, beside TRL's on the same batch."""

from itertools import chain

import numpy as np
import pytest
import torch
import trl
from datasets import Dataset
from peft import PeftModel
from transformers import AutoTokenizer

from nodeagent.engine.models import lora
from nodeagent.engine.objectives.formulas import Grpo, Loss
from nodeagent.engine.tokens.examples import TokenSequence
from nodeagent.engine.training.setup import Setup
from tests.nodeagent.engine.jobs import load
from tests.nodeagent.engine.objectives.rows import PAIRS, RATED

SIZES = [
    (1, True),
    (90, True),
    (4096, True),
    (1, False),
    (4096, False),
]  # of a pass, and whether it is a tree


class Sides:
    """The engine and a PEFT model, with the same weights, which have moved from the reference."""

    def __init__(self, jobs, objective, rows, **options):
        job = jobs.training(rows, objective=objective, batch_size=len(rows), beta=0.3, **options)
        self.setup = Setup(job, job.task.spec)
        self.learner, self.folder = self.setup.learner, job.folder.root
        torch.manual_seed(1)
        for parameter in self.learner.parameters.values():
            parameter.data += 0.02 * torch.randn_like(parameter)
        self.learner.model.save_pretrained(self.folder / "moved")
        self.peer = PeftModel.from_pretrained(load(jobs.student), self.folder / "moved", is_trainable=True)
        self.tools = {"processing_class": AutoTokenizer.from_pretrained(jobs.student)}
        self.tools["processing_class"].pad_token = self.tools["processing_class"].eos_token
        self.settings = {"output_dir": self.folder, "use_cpu": True, "bf16": False, "report_to": "none"}
        self.settings |= {"activation_checkpointing": False, "train_sampling_strategy": "sequential"}

    def require_same(self, make_loss, expected):
        expected.backward()
        wanted = torch.cat([each.grad.flatten() for each in lora.parameters(self.peer).values()])
        assert wanted.norm() > 1e-4
        for self.learner.progress.pass_tokens, self.learner.fast in SIZES:
            measures, norm = self.learner.step(make_loss(), 0.0)
            found = torch.cat([each.grad.flatten() for each in self.learner.parameters.values()])
            assert measures["loss"] == pytest.approx(expected.item(), abs=2e-5)
            assert (found * norm / found.norm() - wanted).norm() < 1e-3 * wanted.norm()


def padded(sequences):
    width = max(map(len, sequences))

    def stacked(part):
        return torch.tensor(
            np.array([np.pad(part(each), (0, width - len(each))) for each in sequences])
        ).long()

    return stacked(lambda s: s.ids), stacked(lambda s: np.ones(len(s))), stacked(lambda s: s.trained)


def trainer_of(sides, trainer, config, rows, jobs, **settings):
    made = trainer(
        sides.peer,
        ref_model=load(jobs.student),
        args=config(**sides.settings, beta=0.3, per_device_train_batch_size=len(rows), **settings),
        train_dataset=Dataset.from_list(rows),
        **sides.tools,
    )
    made.model.train()
    return made


def test_dpo(jobs):
    sides = Sides(jobs, "dpo", PAIRS)
    texts = [{"prompt": "a", "chosen": "b", "rejected": "c"}] * len(PAIRS)
    trainer = trainer_of(sides, trl.DPOTrainer, trl.DPOConfig, texts, jobs)
    sequences = sides.setup.objective.sequences(1)
    batch = dict(
        zip(
            ("input_ids", "attention_mask", "completion_mask"),
            padded(sequences[::2] + sequences[1::2]),
            strict=True,
        )
    )
    sides.require_same(lambda: sides.setup.objective.loss(1), trainer.compute_loss(sides.peer, batch))


@pytest.mark.parametrize("lean", [0, 0.1])
def test_kto(jobs, lean):
    """With a lean towards all answers, the drift is above zero, and counts."""
    sides = Sides(jobs, "kto", RATED)
    if lean:
        for _ in range(3):
            sides.learner.step(Loss(sides.setup.train.sequences()), lean / 10)
        lora.copy_into(lora.parameters(sides.peer), lora.weights(sides.learner.model))
    good = [RATED[index]["good"] for index in sides.setup.objective.indices(1)]
    weights = {
        "desirable_weight": len(good) / 2 / sum(good),
        "undesirable_weight": len(good) / 2 / good.count(False),
    }
    texts = [{"prompt": "a", "completion": "b", "label": each} for each in good]
    trainer = trainer_of(sides, trl.KTOTrainer, trl.KTOConfig, texts, jobs, **weights)
    own = sides.setup.objective.sequences(1)
    rotated = [TokenSequence.of(each.prompt, own[n - 1].answer) for n, each in enumerate(own)]
    names = ["input_ids", "attention_mask", "completion_mask"]
    batch = dict(zip(names + [f"KL_{each}" for each in names], padded(own) + padded(rotated), strict=True))
    expected = trainer.compute_loss(sides.peer, batch | {"label": torch.tensor(good)})
    assert not lean or trainer._metrics["train"]["kl"][-1] > 1
    sides.require_same(lambda: sides.setup.objective.loss(1), expected)


def test_reward(jobs, monkeypatch):
    """TRL is given the answers, and works out their advantages. One group is level, and one repeats."""
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    sides = Sides(jobs, "reward", RATED[:3], scorer="exact", answer_limit=9)
    prompts = [sides.setup.train.examples[n][0].prompt for n in range(3)]
    answers = [
        [[50, 51, 1], [50, 52, 53, 1], [54, 1], [50, 51, 1]],
        [[60, 1], [61, 1], [62, 63, 1], [1]],
        [[70, 71, 72, 1], [70, 1], [73, 1], [74, 75]],
    ]
    rewards = np.array([[1, 0, 0.5, 1], [0.5] * 4, [0, 0, 1, 0.25]])

    def rollout(*_):
        return {
            "prompt_ids": [p for p in prompts for _ in range(4)],
            "completion_ids": list(chain(*answers)),
            "logprobs": None,
        }

    config = trl.GRPOConfig(**sides.settings, per_device_train_batch_size=12, num_generations=4)
    rows = [{"prompt": f"p{n}"} for n in range(3) for _ in range(4)]
    trainer = trl.GRPOTrainer(
        sides.peer,
        lambda **_: rewards.ravel().tolist(),
        config,
        Dataset.from_list(rows),
        rollout_func=rollout,
        **sides.tools,
    )
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    expected = trainer.compute_loss(sides.peer, trainer._generate_and_score_completions(rows))
    groups = [
        [TokenSequence.of(prompt, each) for each in own] for prompt, own in zip(prompts, answers, strict=True)
    ]
    assert len(Grpo(groups, rewards).sequences) == 7
    sides.require_same(lambda: Grpo(groups, rewards), expected)
