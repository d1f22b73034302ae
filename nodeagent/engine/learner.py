"""A model with its optimiser: takes a step, measures a loss, and gives or takes all of its state."""

import math
from collections.abc import Callable
from typing import Any

import torch

from nodeagent.engine import devices, lora, memory, plan, prefix
from nodeagent.engine.examples import Sequence
from nodeagent.engine.job import Job
from nodeagent.engine.loss import token_losses
from nodeagent.protocol.checkpoint import Progress, Tensors, section

SMALLEST_PASS = 256
HALVINGS = 24  # of the loss scale, within one step
OUT_OF_MEMORY = (
    "Out of memory, even with the smallest passes and gradient checkpointing. "
    "Use a smaller student, a shorter maximum length or a machine with more memory."
)


class Learner:
    def __init__(self, job: Job, model: Any, progress: Progress, longest: int) -> None:
        self.job, self.model, self.progress = job, model, progress
        self.smallest_pass = max(SMALLEST_PASS, longest)  # a pass holds at least one whole sequence
        self.parameters = lora.parameters(model)
        self.optimiser = torch.optim.AdamW(self.parameters.values(), weight_decay=0.0)
        self.scaler = torch.amp.GradScaler(model.device.type, enabled=model.dtype == torch.float16)
        self.best: Tensors = {}
        model.train()
        remove_dropout(model)
        self._set_recompute()

    def step(self, sequences: list[Sequence], lr: float) -> tuple[float, float]:
        """Returns the loss and the gradient norm. If either is not finite, the weights stay as they were."""
        self.optimiser.param_groups[0]["lr"] = lr
        scale = self.scaler.get_scale()
        # fp16 finds its loss scale by overflowing. Skipping those steps would leave their examples out.
        for _ in range(HALVINGS if self.scaler.is_enabled() else 1):
            loss = memory.retrying(lambda: self._backward(sequences), self.economise, OUT_OF_MEMORY)
            self.scaler.unscale_(self.optimiser)
            norm = torch.nn.utils.clip_grad_norm_(self.parameters.values(), 1.0).item()
            if math.isfinite(loss + norm):
                self.scaler.step(self.optimiser)
                self.scaler.update()
                return loss, norm
            self.scaler.update()
            if not math.isfinite(loss):
                break
        self.scaler.update(scale)  # the scale was not to blame
        return loss, norm

    @torch.no_grad()
    def measure(self, sequences: list[Sequence]) -> float:
        return memory.retrying(
            lambda: self._mean_loss(sequences, lambda _: None), self.economise, OUT_OF_MEMORY
        )

    def _backward(self, sequences: list[Sequence]) -> float:
        self.optimiser.zero_grad()
        return self._mean_loss(sequences, lambda share: self.scaler.scale(share).backward())

    def _mean_loss(self, sequences: list[Sequence], use: Callable[[torch.Tensor], None]) -> float:
        # Dividing by the tokens of the whole step makes its passes add up to one large batch.
        tokens = sum(int(sequence.trained.sum()) for sequence in sequences)
        total = 0.0
        # Gradient checkpointing keeps no keys and values to share.
        shared = 0 if self.progress.recompute else prefix.length(self.model, sequences)
        for group in plan.passes(
            sequences, lambda each: prefix.cost(len(each), shared), self.progress.pass_tokens
        ):
            share = token_losses(self.model, group, shared).sum() / tokens
            use(share)
            total += share.item()
            self.job.pulse()
        return total

    def economise(self) -> bool:
        """Trades speed for memory, with the same mathematics. False when nothing is left to trade."""
        progress = self.progress
        if progress.pass_tokens > self.smallest_pass:
            progress.pass_tokens //= 2
            self.job.log(f"Short of memory: going on with passes of {progress.pass_tokens:,} tokens.")
        elif not progress.recompute and self.model.supports_gradient_checkpointing:
            progress.recompute = True
            self._set_recompute()
            self.job.log("Short of memory: going on with gradient checkpointing.")
        else:
            return False
        return True

    def _set_recompute(self) -> None:
        if self.progress.recompute:
            renamed = getattr(self.model, "activation_checkpointing_enable", None)  # not yet in 5.15
            (renamed or self.model.gradient_checkpointing_enable)({"use_reentrant": False})

    def tensors(self) -> Tensors:
        self.progress.scaler = self.scaler.state_dict()
        optimiser = {
            f"{name}:{slot}": value.cpu().numpy()
            for name, parameter in self.parameters.items()
            for slot, value in self.optimiser.state.get(parameter, {}).items()
        }
        sections = {
            "adapter": lora.weights(self.model),
            "best": self.best if self.progress.best_step != self.progress.step else {},
            "optimiser": optimiser,
            "rng": {name: state.numpy() for name, state in devices.rng_states(self.model.device).items()},
        }
        return {f"{part}/{name}": value for part, group in sections.items() for name, value in group.items()}

    def restore(self, tensors: Tensors) -> None:
        lora.assign(self.model, section(tensors, "adapter"))
        if self.progress.best_step is not None:
            self.best = section(tensors, "best") or section(tensors, "adapter")
        positions = {name: position for position, name in enumerate(self.parameters)}
        state: dict[int, dict[str, torch.Tensor]] = {}
        for key, value in section(tensors, "optimiser").items():
            name, _, slot = key.partition(":")
            state.setdefault(positions[name], {})[slot] = torch.tensor(value)
        self.optimiser.load_state_dict(self.optimiser.state_dict() | {"state": state})
        if self.progress.scaler:
            self.scaler.load_state_dict(self.progress.scaler)
        states = {name: torch.tensor(value) for name, value in section(tensors, "rng").items()}
        devices.restore_rng(self.model.device, states)


def remove_dropout(model: Any) -> None:
    """With dropout, how a step is split into passes would change it."""
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
        for name, value in list(vars(module).items()):
            if "drop" in name and isinstance(value, float):
                setattr(module, name, 0.0)
