"""The format of a training checkpoint: one safetensors file, with the rest as JSON in its metadata.

Tensor names start with `adapter/` (the trained weights), `best/`, `optimiser/`, `rng/` or `objective/`. A
full model's also has its config and tokenizer, as bytes under `files/`. The hub reads checkpoints too,
without torch and without the student, for the adapter of a round that stopped.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from pydantic import BaseModel

from nodeagent.protocol import tensors as tensor_files
from nodeagent.protocol.errors import Refusal
from nodeagent.protocol.habits import Habits
from nodeagent.protocol.specs import Arithmetic, Recipe
from nodeagent.protocol.tensors import Lazy, Stored

FORMAT = 1
T = TypeVar("T")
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
    """The schedule and the position in the data both follow from `step`, `steps` and `decay_from`."""

    step: int = 0
    steps: int
    hardware: str = ""  # what the passes were sized for
    arithmetic: Arithmetic = "torch"
    pass_tokens: int
    recompute: bool = False  # gradient checkpointing
    memory_setbacks: int = 0
    best_step: int | None = None
    best_loss: float | None = None
    # Of a round that stops early: its last clear gain in validation, and the last step at the full rate.
    gain_step: int = 0
    gain_loss: float | None = None
    decay_from: int | None = None
    scaler: dict[str, Any] = {}
    overflowed: bool = False  # in fp16, which the round has given up for fp32
    # Groups of sampled answers; those whose rewards were all equal; and of these, those that were all right.
    groups: int = 0
    skipped: int = 0
    solved: int = 0


class Header(BaseModel):
    format: int = FORMAT
    identity: Identity
    progress: Progress
    adapter_config: dict[str, Any]  # empty for a full model
    habits: Habits | None = None  # none from the first release, whose rows reach the template as they are


def write(header: Header, tensors: Stored) -> Lazy:
    return tensor_files.write(tensors, {"roundhouse": header.model_dump_json()})


def dump(header: Header, tensors: Stored) -> bytes:
    return b"".join(write(header, tensors).pieces())


def load(path: Path) -> tuple[Header, dict[str, Lazy]]:
    metadata, tensors = tensor_files.read(path)
    header = Header.model_validate_json(metadata.get("roundhouse", ""))
    if header.format > FORMAT:
        raise Refusal(f"The checkpoint has format {header.format}, which needs a newer Roundhouse.")
    return header, tensors


def section(tensors: Mapping[str, T], name: str) -> dict[str, T]:
    return {key.partition("/")[2]: value for key, value in tensors.items() if key.startswith(f"{name}/")}
