"""Forward and backward passes for a model's commonest modules that keep far less than autograd would.

A result that is cheap to make again, such as a norm's, carries its `Remake`. A LoRA layer that is given it
keeps what it was made from, which is kept anyway, and not the result itself.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor
from torch.nn import Module, functional
from transformers.pytorch_utils import Conv1D

aten = torch.ops.aten
# For each activation's class: itself as one kernel, and its backward pass.
SILU = functional.silu, aten.silu_backward
GELU = partial(functional.gelu, approximate="tanh"), partial(aten.gelu_backward, approximate="tanh")
ACTIVATIONS = {"SiLU": SILU, "SiLUActivation": SILU, "GELUTanh": GELU, "NewGELUActivation": GELU}
# For each norm's class, what it adds to its weight.
NORMS = {f"{family}RMSNorm": 0 for family in ("Llama", "Mistral", "Qwen2", "Qwen3", "Phi3", "SmolLM3")} | {
    f"{family}RMSNorm": 1 for family in ("Gemma", "Gemma2", "Gemma3")
}
GATED = {name.replace("RMSNorm", "MLP") for name in NORMS} - {"Phi3MLP"}


class Remake(NamedTuple):
    make: Callable[..., Tensor]
    inputs: tuple[Tensor, ...]


def remade(result: Tensor, make: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    result.remake = Remake(make, inputs)  # type: ignore[attr-defined]
    return result


class Lora(torch.autograd.Function):
    """x W' + scale x A' B', with each sum formed inside a matmul."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, a: Tensor, b: Tensor, base: Any, scale: float, dtype: Any) -> Tensor:
        ctx.make, inputs = getattr(x, "remake", None) or Remake(torch.detach, (x,))
        ctx.base, ctx.scale, ctx.shape = base, scale, x.shape
        rows = x.reshape(-1, x.shape[-1]).to(dtype)
        low = (rows @ a.to(dtype).T).mul_(scale)
        y = functional.linear(rows, matrix(base, dtype), None if base.bias is None else base.bias.to(dtype))
        ctx.save_for_backward(low, a, b, *inputs)
        return y.addmm_(low, b.to(dtype).T).view(*x.shape[:-1], -1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        low, a, b, *inputs = ctx.saved_tensors
        dtype = low.dtype
        grad = grad.reshape(len(low), -1)
        to_low = (grad @ b.to(dtype)).mul_(ctx.scale)
        to_a = to_low.T @ ctx.make(*inputs).reshape(len(low), -1).to(dtype)
        to_x = None
        if ctx.needs_input_grad[0]:
            to_x = (grad @ matrix(ctx.base, dtype)).addmm_(to_low, a.to(dtype)).view(ctx.shape)
        return to_x, to_a, grad.T @ low, None, None, None


def matrix(base: Any, dtype: torch.dtype) -> Tensor:
    """A frozen layer's weights, as [outputs, inputs]."""
    if state := getattr(base.weight, "quant_state", None):
        from bitsandbytes.functional import dequantize_4bit

        return dequantize_4bit(base.weight.data, state).to(dtype)
    return base.weight.T if isinstance(base, Conv1D) else base.weight


class Norm(torch.autograd.Function):
    """x over its root mean square. It keeps its result, where autograd keeps the input too, in fp32."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, eps: float) -> Tensor:
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
        scale = length.square_().div_(x.shape[-1]).add_(eps).rsqrt_()
        unit = (x * scale).to(x.dtype)
        ctx.save_for_backward(unit, scale)
        return unit

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        unit, scale = ctx.saved_tensors
        along = (grad.float() * unit).mean(-1, keepdim=True)
        return torch.addcmul(grad, unit, along, value=-1).mul_(scale), None


class Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, activation: Any) -> Tensor:
        ctx.activation = activation
        ctx.save_for_backward(gate, up)
        return gated(activation[0], gate, up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        (gate, up), (forward, backward) = ctx.saved_tensors, ctx.activation
        return backward(grad * up, gate), gated(forward, gate, grad), None


def gated(activate: Callable[[Tensor], Tensor], gate: Tensor, up: Tensor) -> Tensor:
    return activate(gate).mul_(up)


def lora_layer(layer: Any, dtype: torch.dtype, x: Tensor) -> Tensor:
    a, b = layer.lora_A["default"].weight, layer.lora_B["default"].weight
    return Lora.apply(x, a, b, layer.base_layer, layer.scaling["default"], dtype)


def norm(module: Any, offset: int, x: Tensor) -> Tensor:
    unit = Norm.apply(x, module.eps if offset else module.variance_epsilon)
    weight = module.weight.float() + offset if offset else module.weight
    return remade(weighted(unit, weight), weighted, unit, weight)


def weighted(unit: Tensor, weight: Tensor) -> Tensor:
    return (unit * weight).to(unit.dtype)


def gated_mlp(module: Any, activation: Any, x: Tensor) -> Tensor:
    gate, up = module.gate_proj(x), module.up_proj(x)
    return module.down_proj(remade(Gate.apply(gate, up, activation), partial(gated, activation[0]), gate, up))


def activate(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    return remade(function(x), function, x)


def lean_forward(module: Module, dtype: torch.dtype) -> Callable[[Tensor], Tensor] | None:
    name = type(module).__name__
    if isinstance(module, LoraLayer):
        plain = type(module.base_layer).__name__ in ("Linear", "Conv1D", "Linear4bit")
        return partial(lora_layer, module, dtype) if plain else None
    if name in NORMS:
        return partial(norm, module, NORMS[name])
    if name in GATED and (activation := ACTIVATIONS.get(type(module.act_fn).__name__)):
        return partial(gated_mlp, module, activation)
    return partial(activate, ACTIVATIONS[name][0]) if name in ACTIVATIONS else None


@contextmanager
def installed(model: Module, dtype: torch.dtype) -> Iterator[None]:
    forwards = {module: lean for module in model.modules() if (lean := lean_forward(module, dtype))}
    with replaced(forwards):
        yield


@contextmanager
def replaced(forwards: dict[Module, Callable[..., Any]]) -> Iterator[None]:
    """Gives modules another `forward` for a while."""
    before = {module: vars(module).get("forward") for module in forwards}
    for module, forward in forwards.items():
        vars(module)["forward"] = forward
    try:
        yield
    finally:
        for module, own in before.items():
            del vars(module)["forward"]
            if own:
                vars(module)["forward"] = own
