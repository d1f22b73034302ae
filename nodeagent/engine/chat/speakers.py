"""The models that a chat job holds: the student, any number of adapters on it, and whole models."""

import functools
import gc
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from peft.tuners.lora import LoraLayer

from nodeagent import resources
from nodeagent.engine import arithmetic, devices
from nodeagent.engine.decoding import attention, probe
from nodeagent.engine.decoding.fast import FastDecoder
from nodeagent.engine.decoding.plain import PlainDecoder
from nodeagent.engine.job import MIB, Job
from nodeagent.engine.models import lora, students
from nodeagent.protocol import adapter
from nodeagent.protocol.chat import ChatSpec, Question

Layers = dict[tuple[torch.nn.Module, str], torch.nn.Module]  # by their parent, and their name in it
KEPT_SPEAKERS = 4
KEPT_BYTES = 2**30  # of earlier keys and values for each of those, or an eighth of the free memory
CPU_PASS = 256  # tokens; a long prompt holds the other answers up for no longer than this takes
PROBE_TOKENS = 48


@dataclass(eq=False)
class Speaker:
    """A loaded model, with the layers that an adapter puts in place of its `own`."""

    model: Any
    decoder: FastDecoder | PlainDecoder
    layers: Layers = field(default_factory=dict)
    own: Layers = field(default_factory=dict)

    def __enter__(self) -> None:
        install(self.layers)

    def __exit__(self, *_: object) -> None:
        install(self.own)


class Speakers:
    def __init__(self, job: Job, spec: ChatSpec, folder: Path, revision: str) -> None:
        self.job, self.spec, self.folder, self.revision = job, spec, folder, revision
        self.device = devices.claim(job.task.device)
        # Both have the most recently used last. A key is an input's name, or "", and a precision.
        self.models: dict[tuple[str, str], Speaker] = {}  # each as it was loaded
        self.speakers: dict[tuple[str, str], Speaker] = {}

    def must_load(self, question: Question) -> bool:
        """Whether it needs another model, which may have to take the place of one that is loaded."""
        return (self._whole(question), question.precision) not in self.models

    def get(self, question: Question) -> Speaker:
        key, loaded = (question.adapter, question.precision), self._loaded(question)
        if not question.adapter or self._whole(question):
            return loaded
        speaker = self.speakers.pop(key, None) or adapted(loaded, self.job.folder.inputs / question.adapter)
        self.speakers = dict([*self.speakers.items(), (key, speaker)][-KEPT_SPEAKERS:])
        return speaker

    def forget(self, failed: Speaker) -> None:
        """Frees what is only kept to save time."""
        for each in {failed, *self.models.values(), *self.speakers.values()}:
            each.decoder.forget()

    def _whole(self, question: Question) -> str:
        alone = question.adapter and stands_alone(self.job.folder.inputs / question.adapter)
        return question.adapter if alone else ""

    def _loaded(self, question: Question) -> Speaker:
        key = whole, precision = self._whole(question), question.precision
        if not (loaded := self.models.pop(key, None)):
            self._make_room()
            archive = self.job.folder.inputs / whole if whole else None
            model = students.ready(
                self.job, self.folder, self.revision, self.device, archive, question.method, precision
            )
            arithmetic.install_for_few_tokens(model)
            loaded = Speaker(model, self._decoder(model))
        self.models[key] = loaded
        return loaded

    def _decoder(self, model: Any) -> FastDecoder | PlainDecoder:
        tokens = devices.pass_tokens(self.device)
        keep = min(KEPT_BYTES, free_bytes(self.device) // 8)
        fast = FastDecoder(model, tokens, lambda: None, max(keep, 1))
        fast.most_fed = CPU_PASS if self.device.type == "cpu" else tokens
        size, count = (
            model.get_input_embeddings().num_embeddings,
            min(PROBE_TOKENS, students.context_length(model)),
        )
        if not probe.suits(self.job, fast, [7 * n % size for n in range(count)], count // 2, math.inf):
            return PlainDecoder(model, tokens, lambda: None)
        attention.install(model)
        return fast

    def _make_room(self) -> None:
        """Two models stay side by side where both fit with ease, so that comparing them reloads neither."""
        for key in list(self.models):
            model = self.models[key].model
            if len(self.models) > 1 or free_bytes(self.device) < 2 * model.get_memory_footprint():
                self.speakers = {k: s for k, s in self.speakers.items() if s.model is not model}
                del self.models[key], model
                gc.collect()
                torch.cuda.empty_cache()


@functools.cache
def stands_alone(archive: Path) -> bool:
    """A whole model, or an adapter from an owner's script that may change the student's own weights."""
    if adapter.is_model(archive):
        return True
    config, tensors = adapter.unpack(archive)
    return (
        config.get("init_lora_weights", True) not in (True, False, "gaussian")
        or any(config.get(name) for name in ("layer_replication", "target_parameters"))
        or not all(name.endswith((".lora_A.weight", ".lora_B.weight")) for name in tensors)
    )


def adapted(loaded: Speaker, archive: Path) -> Speaker:
    """Has PEFT wrap the model's layers as it does for a sitting, and takes the wrappers out again."""
    model = loaded.model
    before = {(parent, name): each for parent in model.modules() for name, each in parent.named_children()}
    try:
        lora.attach_saved(model, archive).eval()
        layers = {place: getattr(*place) for place, own in before.items() if getattr(*place) is not own}
    finally:
        install(before)
        vars(model).pop("peft_config", None)
    light = {place: Light(layer) if Light.suits(layer) else layer for place, layer in layers.items()}
    return Speaker(model, loaded.decoder.another(), light, {place: before[place] for place in layers})


class Light(torch.nn.Module):
    """What PEFT's layer computes. Its checks and casts take longer than a few tokens' products do."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        base, self.weight, self.bias = layer.base_layer, layer.base_layer.weight, layer.base_layer.bias
        self.base = base.forward
        self.down = layer.lora_A["default"].weight.detach().T
        self.up = (layer.lora_B["default"].weight.detach() * layer.scaling["default"]).T.contiguous()

    @staticmethod
    def suits(layer: Any) -> bool:
        plain = isinstance(layer, LoraLayer) and not layer.lora_variant
        return plain and type(layer.base_layer) is torch.nn.Linear

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        out = self.base(x)
        return out.add_((x if x.dtype == self.down.dtype else x.to(self.down.dtype)) @ self.down @ self.up)


def install(layers: Layers) -> None:
    for (parent, name), layer in layers.items():
        parent._modules[name] = layer  # `setattr` takes a millisecond for a model's worth


def free_bytes(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else resources.memory_mib()[1] * MIB
