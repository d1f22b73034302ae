"""The format of a training checkpoint: one safetensors file, with the rest as JSON in its metadata.

Tensor names start with `adapter/`, `best/`, `optimiser/` or `rng/`. The hub reads checkpoints too, without
torch, for the adapter of a round that stopped.
"""

from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel
from safetensors import safe_open
from safetensors.numpy import save

from nodeagent.protocol.errors import Refusal
from nodeagent.protocol.specs import Recipe

FORMAT = 1
Tensors = dict[str, np.ndarray]


class Identity(BaseModel):
    """What must be the same for a checkpoint to be continued."""

    student: str
    revision: str
    data: str
    tokenizer: str
    template: str
    system_prompt: str
    recipe: Recipe

    def require(self, other: "Identity") -> None:
        mine, theirs = self._flat(), other._flat()
        for name, value in mine.items():
            if value != theirs[name]:
                raise Refusal(
                    f"The checkpoint was made with another {name.replace('_', ' ')} "
                    f"({theirs[name]!r:.80}, not {value!r:.80}), so it cannot be continued. "
                    "Start a new round."
                )

    def _flat(self) -> dict[str, Any]:
        return self.model_dump(exclude={"recipe"}) | self.recipe.model_dump()


class Progress(BaseModel):
    """The schedule and the position in the data both follow from `step` and `steps`."""

    step: int = 0
    steps: int
    pass_tokens: int
    recompute: bool = False  # gradient checkpointing
    memory_setbacks: int = 0
    best_step: int | None = None
    best_loss: float | None = None
    scaler: dict[str, Any] = {}


class Header(BaseModel):
    format: int = FORMAT
    identity: Identity
    progress: Progress
    adapter_config: dict[str, Any]


def dump(header: Header, tensors: Tensors) -> bytes:
    return save(tensors, metadata={"roundhouse": header.model_dump_json()})


def load(path: Path) -> tuple[Header, Tensors]:
    with safe_open(path, "np") as file:
        header = Header.model_validate_json(file.metadata()["roundhouse"])
        if header.format > FORMAT:
            raise Refusal(f"The checkpoint has format {header.format}, which needs a newer Roundhouse.")
        return header, {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118


def section(tensors: Tensors, name: str) -> Tensors:
    return {key.partition("/")[2]: value for key, value in tensors.items() if key.startswith(f"{name}/")}
