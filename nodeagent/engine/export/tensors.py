"""Reads a folder's safetensors a few rows at a time. The library's own reader maps whole files, which counts
against a machine's memory, and cannot give bf16 to NumPy."""

import json
import math
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nodeagent.protocol.errors import Refusal

DTYPES: dict[str, np.dtype] = {"F32": np.dtype("<f4"), "F16": np.dtype("<f2"), "BF16": np.dtype("<u2")}
WRAPPERS = re.compile(r"^((base_model|model|language_model|transformer)\.)+")
HEADER_LIMIT = 100 * 2**20


@dataclass(frozen=True)
class Stored:
    path: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]

    def rows(self, start: int, stop: int) -> np.ndarray:
        dtype, width = DTYPES[self.dtype], math.prod(self.shape[1:])
        count = (min(stop, self.shape[0]) - start) * width
        values = np.fromfile(self.path, dtype, count, offset=self.offset + start * width * dtype.itemsize)
        if len(values) != count:
            raise Refusal(f"The weights in {self.path.name} are cut short. Fetch the student again.")
        if self.dtype == "BF16":  # the upper half of a float32
            values = (values.astype(np.uint32) << 16).view(np.float32)
        return values.astype(np.float32, copy=False).reshape(-1, *self.shape[1:])


def bare(name: str) -> str:
    """A tensor's name without the wrappers that PEFT, and each version of transformers, put around it."""
    return WRAPPERS.sub("", name)


def index(folder: Path) -> dict[str, Stored]:
    """The tensors that transformers would load from this folder, by their bare names."""
    single, listing = folder / "model.safetensors", folder / "model.safetensors.index.json"
    try:
        if listing.exists() and not single.exists():
            shards = {Path(name).name for name in json.loads(listing.read_bytes())["weight_map"].values()}
        else:
            shards = {single.name}
        return {name: each for shard in sorted(shards) for name, each in in_file(folder / shard).items()}
    except (FileNotFoundError, ValueError, KeyError) as error:
        raise Refusal(f"The student's safetensors weights cannot be read: {error}") from error


def in_file(path: Path) -> dict[str, Stored]:
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(min(length, HEADER_LIMIT)))
    header.pop("__metadata__", None)
    return {
        bare(name): Stored(path, 8 + length + each["data_offsets"][0], each["dtype"], tuple(each["shape"]))
        for name, each in header.items()
    }
