"""A model with its optimiser: takes a step, measures a loss, and gives or takes all of its state."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

from nodeagent.engine import devices, memory, precision
from nodeagent.engine.job import Job
from nodeagent.engine.losses import check
from nodeagent.engine.models import lora, methods
from nodeagent.engine.objectives.formulas import Loss, Measures
from nodeagent.engine.tokens.examples import TokenSequence
from nodeagent.engine.training.passes import OnPass, Work
from nodeagent.engine.training.ranks import Ranks
from nodeagent.protocol import tensors as tensor_files
from nodeagent.protocol.checkpoint import Progress, section
from nodeagent.protocol.specs import WHOLE_MODEL, Recipe
from nodeagent.protocol.tensors import Lazy, Stored

SMALLEST_PASS = 256
REPORTED_TRIES = 3  # a second one is how the loss scale finds its level
OUT_OF_MEMORY = (
    "Out of memory, even with the smallest passes and gradient checkpointing. "
    "Use a smaller student, a shorter maximum length, QLoRA or a machine with more memory."
)


class Learner:
    def __init__(self, job: Job, model: Any, recipe: Recipe, progress: Progress, ranks: Ranks) -> None:
        self.job, self.model, self.recipe, self.progress, self.ranks = job, model, recipe, progress, ranks
        self.parameters = lora.parameters(model)
        self.weights = methods.weights(model, recipe)
        self.optimiser = methods.optimiser(list(self.parameters.values()), recipe)
        self.best: Stored = {}
        anchored = recipe.objective != "sft" and recipe.method not in WHOLE_MODEL
        self.first = {name: each.detach().clone() for name, each in self.parameters.items() if anchored}
        self.smallest_pass = SMALLEST_PASS
        model.overflowed = progress.overflowed = progress.overflowed or getattr(model, "overflowed", False)
        if progress.overflowed and self.in_fp16:
            precision.widen(model)
        self._choose_path()

    def _choose_path(self) -> None:
        objection = memory.retrying(partial(check.objection, self.model), lambda: False, OUT_OF_MEMORY)
        self.fast = not objection
        if objection:
            self.job.log(f"Training in padded batches, which is slower, because {objection}.")

    def widens(self, found: float) -> bool:
        """Whether this number has the round give up fp16."""
        if math.isfinite(found) or not precision.may_widen(self.model, self.recipe.precision):
            return False
        precision.give_up_fp16(self.job, self.model)
        self.progress.overflowed = True
        if self.fast:  # a probe that overflowed has shown nothing
            self._choose_path()
        return True

    @property
    def in_fp16(self) -> bool:
        return precision.of(self.model) == torch.float16

    def step(self, loss: Loss, lr: float, on_pass: OnPass = lambda _: None) -> tuple[Measures, float]:
        """Also returns the gradient's norm. If that or the loss is not finite, no weight moves."""
        if not loss.sequences:
            return loss.measures(np.zeros(0)), 0.0
        found, norm, scale = self._gradient(loss, on_pass)
        if self.widens(found["loss"] + norm):
            found, norm, scale = self._gradient(loss, on_pass)
        if math.isfinite(found["loss"] + norm):
            if (factor := min(1.0, 1 / (norm + 1e-6)) / scale) != 1:  # clips the norm at one
                torch._foreach_mul_(self._gradients(), factor)
            for group in self.optimiser.param_groups:
                group["lr"] = lr
            self.optimiser.step()
            self.ranks.spread()
        return found, norm

    def _gradient(self, objective: Loss, on_pass: OnPass) -> tuple[Measures, float, float]:
        """fp16 finds its loss scale by overflowing. Skipping those steps would leave their examples out."""
        scales = precision.scales(self.progress.scaler) if self.in_fp16 else [1.0]
        for scale in scales:
            loss = (found := objective.measures(self._run(objective, scale, on_pass)))["loss"]
            norm = torch.nn.utils.get_total_norm(self._gradients()).item() / scale
            if math.isfinite(loss + norm) and self.in_fp16:
                self.progress.scaler = precision.after_success(self.progress.scaler, scale)
                if (tries := scales.index(scale) + 1) >= REPORTED_TRIES:
                    self.job.log(
                        f"Step {self.progress.step + 1:,} took {tries} tries: in fp16, its gradient is "
                        f"finite only with the loss scale lowered from {scales[0]:g} to {scale:g}."
                    )
            if math.isfinite(norm) or not math.isfinite(loss):
                break
        return found, norm, scale

    def _gradients(self) -> list[torch.Tensor]:
        return [p.grad for p in self.parameters.values() if p.grad is not None]

    def nats(self, sequences: list[TokenSequence]) -> np.ndarray:
        found = self._run(Loss(sequences), None, lambda _: None)
        return self.nats(sequences) if self.widens(found.sum()) else found

    def measure(self, loss: Loss) -> float:
        return float(loss.measures(self.nats(loss.sequences))["loss"])

    def _run(self, loss: Loss, scale: float | None, on_pass: OnPass) -> np.ndarray:
        def compute() -> np.ndarray:
            how = self.progress.pass_tokens, self.progress.recompute, self.fast, precision.of(self.model)
            return self.ranks.run(Work(loss, loss.sequences, scale, *how), on_pass)

        return memory.retrying(compute, self.economise, OUT_OF_MEMORY)

    @contextmanager
    def as_it_began(self) -> Iterator[None]:
        """With the adapter's first weights, which make the model the round's reference."""
        self._swap()
        yield
        self._swap()

    def _swap(self) -> None:
        for name, first in self.first.items():
            self.first[name], self.parameters[name].data = self.parameters[name].data, first
        self.ranks.spread()

    def economise(self) -> bool:
        """Trades speed for memory, with the same mathematics. False when nothing is left to trade."""
        progress = self.progress
        if progress.pass_tokens > self.smallest_pass:
            progress.pass_tokens //= 2
            self.job.log(f"Short of memory: going on with passes of {progress.pass_tokens:,} tokens.")
        elif not progress.recompute and self.model.supports_gradient_checkpointing:
            progress.recompute = True
            self.job.log("Short of memory: going on with gradient checkpointing.")
        else:
            return False
        return True

    def keep_as_best(self, weights: Stored | None = None) -> None:
        """On disk, since a full model has no room for a second copy."""
        path = self.job.folder.root / "best"
        self.job.write(path, tensor_files.write(weights or lazily(self.weights), {}).pieces)
        self.best = tensor_files.read(path)[1]

    def tensors(self) -> dict[str, np.ndarray | Lazy]:
        """Views of the state, which are good until the next step."""
        optimiser = {
            f"{name}:{slot}": value
            for name, parameter in self.parameters.items()
            for slot, value in self.optimiser.state.get(parameter, {}).items()
        }
        sections = {
            "adapter": lazily(self.weights),
            "best": self.best if self.progress.best_step != self.progress.step else {},
            "optimiser": lazily(optimiser),
            "rng": lazily(devices.rng_states(self.model.device)),
        }
        return {f"{part}/{name}": value for part, group in sections.items() for name, value in group.items()}

    def restore(self, tensors: Stored) -> None:
        lora.copy_into(self.weights, section(tensors, "adapter"))
        if self.progress.best_step is not None:
            self.keep_as_best(section(tensors, "best"))
        for key, value in section(tensors, "optimiser").items():
            name, _, slot = key.partition(":")
            self.optimiser.state[self.parameters[name]][slot] = lora.tensor(value).to(self.model.device)
        states = {name: lora.tensor(value) for name, value in section(tensors, "rng").items()}
        devices.restore_rng(self.model.device, states)


def lazily(tensors: dict[str, torch.Tensor]) -> Stored:
    def pieces(tensor: torch.Tensor) -> Iterator[bytes]:
        for piece in tensor.detach().flatten().split(tensor_files.PIECE // tensor.itemsize):
            yield piece.cpu().numpy().tobytes()

    return {
        name: Lazy(tuple(each.shape), np.dtype(str(each.dtype).removeprefix("torch.")), partial(pieces, each))
        for name, each in tensors.items()
    }
