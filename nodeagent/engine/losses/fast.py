"""The fast path: one pass over a prefix tree, through the model's own code."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nodeagent.engine import precision
from nodeagent.engine.losses import attention, lean, weights
from nodeagent.engine.losses.prefix_tree import Tree
from nodeagent.engine.losses.weights import Weight
from nodeagent.engine.tokens.examples import TokenSequence

CPU_CHUNK, GPU_CHUNK = 2**23, 2**26  # logits at a time


def losses(model: Any, sequences: list[TokenSequence], weight: Weight | None = None) -> Tensor:
    """Returns one fp32 loss for each trained token, in the order of `sequences`. With a weight, it also adds
    the gradient of their weighted sum to the model's."""
    return Pass(model, sequences).losses(weight)


class Pass:
    def __init__(self, model: Any, sequences: list[TokenSequence]) -> None:
        self.model, self.dtype, tree = model, precision.of(model), Tree.of(sequences)
        self.sequences = sequences
        self.layout = attention.Layout(tree, model.device, self.dtype, precision.is_mixed(model))
        self.ids, self.positions, self.predictors, self.targets = (
            torch.from_numpy(each).to(model.device)
            for each in (tree.ids[None], tree.positions[None], tree.predictors, tree.targets)
        )

    def losses(self, weight: Weight | None) -> Tensor:
        model, learns = self.model, weight is not None
        leanly = lean.installed(model, self.dtype, self.predictors)
        with torch.set_grad_enabled(learns), attention.installed(model), leanly:
            head = Head(model, input_ids=self.ids, position_ids=self.positions, tree_layout=self.layout)
            hidden = head.hidden[self.predictors]
            chunks = [chunk.detach().requires_grad_(learns) for chunk in hidden.split(head.chunk)]
            if weight is None:
                return head.losses(chunks, self.targets, None)
            own = weights.of_tokens(weight, self.sequences, lambda: head.losses(chunks, self.targets, None))
            found = head.losses(chunks, self.targets, own)
            hidden.backward(torch.cat([chunk.grad for chunk in chunks]))
        return found


class Head:
    """Runs the decoder once, and then what follows it on any of its results. Going through the whole model,
    with the decoder standing still, keeps the model's own treatment of logits, such as a soft cap."""

    def __init__(self, model: Any, **inputs: Any) -> None:
        self.model, self.decoder, self.inputs = model, model.get_decoder(), inputs
        most = CPU_CHUNK if model.device.type == "cpu" else GPU_CHUNK
        self.chunk = max(1, most // model.get_input_embeddings().num_embeddings)
        with self.decoder.register_forward_hook(self._intercept):
            self._logits()

    def _intercept(self, _module: Any, _inputs: Any, output: Any) -> None:
        self.output, self.hidden = output, output.last_hidden_state[0]
        output.last_hidden_state = self.hidden[None, :0]

    def _logits(self) -> Tensor:
        with precision.autocast(self.model):
            return self.model(**self.inputs, use_cache=False).logits.squeeze(0)

    def losses(self, chunks: list[Tensor], targets: Tensor, weight: float | Tensor | None) -> Tensor:
        own: Sequence[Any] = [weight] * len(chunks)
        if isinstance(weight, Tensor):
            own = weight.to(targets.device)[:, None].split(self.chunk)
        return torch.cat(list(map(self._losses, chunks, targets.split(self.chunk), own)))

    def _losses(self, hidden: Tensor, targets: Tensor, weight: float | Tensor | None) -> Tensor:
        """A chunk's gradient is taken at once, so that its logits need not be kept."""
        still = lean.replaced({self.decoder: lambda *_, **__: self.output})
        with torch.set_grad_enabled(weight is not None), still:
            self.output.last_hidden_state = hidden[None]
            logits = self._logits()
        rows = torch.arange(len(targets), device=targets.device)
        logs = logits.detach().log_softmax(-1, dtype=torch.float32)
        found = -logs[rows, targets]
        if weight is not None:
            grad = logs.exp_()
            grad[rows, targets] -= 1
            logits.backward(grad.mul_(weight))
        return found
