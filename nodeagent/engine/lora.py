"""Puts LoRA on a student, and moves its weights in and out by their PEFT names."""

from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers.pytorch_utils import Conv1D

from nodeagent.protocol import adapter
from nodeagent.protocol.checkpoint import Tensors
from nodeagent.protocol.errors import Refusal
from nodeagent.protocol.specs import Student


def targets(model: Any) -> list[str]:
    """Every linear layer of the text decoder: not the head, and not a vision tower."""
    decoder = set(model.get_decoder().modules()) - {model.get_output_embeddings()}
    modules = dict(model.named_modules())
    chosen = {n for n, m in modules.items() if m in decoder and isinstance(m, torch.nn.Linear | Conv1D)}
    short = {name.rpartition(".")[2] for name in chosen}
    exact = {name for name in modules if name.rpartition(".")[2] in short} == chosen
    return sorted(short if exact else chosen)


def attach(model: Any, rank: int) -> Any:
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=rank,
        lora_alpha=2 * rank,
        target_modules=targets(model),
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
    )
    return get_peft_model(model, config)


def attach_saved(model: Any, archive: Path) -> Any:
    config, tensors = adapter.unpack(archive)
    model = attach(model, config["r"])
    assign(model, tensors)
    return model


def parameters(model: Any) -> dict[str, torch.nn.Parameter]:
    return {name.replace(".default.", "."): p for name, p in model.named_parameters() if p.requires_grad}


def weights(model: Any) -> Tensors:
    return {name: p.detach().cpu().numpy().copy() for name, p in parameters(model).items()}


def assign(model: Any, tensors: Tensors) -> None:
    """PEFT's own loader skips names that do not match, which would leave the student bare."""
    own = parameters(model)
    for name in sorted(own.keys() | tensors.keys()):
        if name not in own or name not in tensors or own[name].shape != tensors[name].shape:
            raise Refusal(f"The adapter does not fit this student: they differ in {name}.")
        own[name].data.copy_(torch.tensor(tensors[name]))


def saved_config(model: Any, student: Student) -> dict[str, Any]:
    """Only what `attach` sets, so that older and newer PEFT versions read it alike."""
    config = model.peft_config["default"]
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": student.id,
        "revision": None if student.is_folder else student.revision,
        "r": config.r,
        "lora_alpha": config.lora_alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": sorted(config.target_modules),
        "fan_in_fan_out": config.fan_in_fan_out,
        "inference_mode": True,
    }
