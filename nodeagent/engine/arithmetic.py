"""How a model multiplies matrices: as torch does by default, or through oneDNN on a CPU with AVX-512 bf16.

The choice goes by the CPU's instructions and never by a stopwatch, so that machines of one kind round alike.
"""

import math
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from nodeagent.protocol import families
from nodeagent.protocol.specs import Arithmetic

NARROWEST = 256  # in a narrower student, converting between types costs more than its matmuls
# Experts, like recurrent layers, multiply in their own way. With an embedding for each layer, as in Gemma 3n
# and 4, bf16 moves a tiny student's gradient by a quarter.
UNSUITED = ("num_experts", "hidden_size_per_layer_input")


@cache
def has_onednn() -> bool:
    """Both names are private to torch. Without these instructions, bf16 is far slower than fp32."""
    try:
        return (
            torch.cpu._is_avx512_bf16_supported() and onednn(torch.eye(2), torch.eye(2)).trace().item() == 2
        )
    except (AttributeError, RuntimeError, TypeError):
        return False


def choose(device: torch.device, config: Any, earlier: Arithmetic | None = None) -> Arithmetic:
    """A round keeps its `earlier` choice wherever it can."""
    family, text = families.of(config.model_type), config.get_text_config()
    plain = family and family.fast and not any(getattr(text, name, None) for name in UNSUITED)
    suits = device.type == "cpu" and plain and text.hidden_size >= NARROWEST and has_onednn()
    return (earlier or "onednn") if suits else "torch"


def of(model: Any) -> Arithmetic:
    return getattr(model, "arithmetic", "torch")


def install(model: Any, kind: Arithmetic) -> None:
    model.arithmetic = kind
    if kind == "onednn" and model.dtype == torch.bfloat16:  # torch itself gives oneDNN this type's matmuls
        # Each layer adds to the embeddings, so the sum stays in fp32, where small changes are not lost.
        model.get_input_embeddings().register_forward_hook(lambda _module, _ids, found: found.float())
        for layer in model.modules():
            if isinstance(layer, torch.nn.LayerNorm):  # a CPU's kernel wants weights as wide as that sum
                layer.float()
    elif kind == "onednn" and model.dtype == torch.float32:
        for layer in model.modules():
            if type(layer) is torch.nn.Linear:
                vars(layer).update(forward=partial(linear, layer), product=onednn)


def install_for_few_tokens(model: Any) -> None:
    """torch gives a product with few rows to one thread, which cannot read weights as fast as several. As a
    batch of slices of the weight, each thread gets one."""
    if of(model) == "torch" and model.dtype == torch.float32 and model.device.type == "cpu":
        for layer in model.modules():
            slices = math.gcd(getattr(layer, "out_features", 1), torch.get_num_threads())
            if type(layer) is torch.nn.Linear and slices > 1:
                weight = layer.weight.detach().view(slices, -1, layer.in_features).mT
                vars(layer).update(forward=partial(sliced, weight, layer.bias))


def sliced(weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    rows = x.reshape(1, -1, x.shape[-1]).expand(len(weight), -1, -1)
    out = torch.bmm(rows, weight).transpose(0, 1).reshape(*x.shape[:-1], weight.shape[0] * weight.shape[2])
    return out if bias is None else out.add_(bias)


def onednn(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def product(layer: Any) -> Any:
    """What stands for `functional.linear` with this layer's frozen weights. It takes no gradient."""
    return getattr(layer, "product", functional.linear)


def linear(layer: torch.nn.Linear, x: Tensor) -> Tensor:
    if layer.weight.requires_grad or not x.numel() or torch.is_autocast_enabled("cpu"):
        return functional.linear(x, layer.weight, layer.bias)
    return Frozen.apply(x, layer.weight, layer.bias)


class Frozen(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.weight = weight
        return onednn(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return onednn(grad, ctx.weight.T), None, None
