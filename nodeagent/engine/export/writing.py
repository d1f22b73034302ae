"""Writes a GGUF file whose tensors are computed a block of rows at a time, as they go to the disk."""

import math
import shutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from nodeagent.engine.job import Job
from nodeagent.protocol import units
from nodeagent.protocol.errors import Refusal

# For the vocabulary, which is 16 MB at most, and for what the agent keeps free.
SPARE_BYTES = 48 * 2**20


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]
    blocks: Callable[[], Iterable[np.ndarray]]  # consecutive rows, in float32
    type: Type = Type.F32

    @classmethod
    def of(cls, name: str, values: np.ndarray) -> "Tensor":
        return cls(name, values.shape, lambda: [values])

    @property
    def size(self) -> int:
        return math.prod(gguf.quant_shape_to_byte_shape(self.shape, self.type))

    def encoded(self, block: np.ndarray) -> np.ndarray:
        most = np.finfo(np.float32 if self.type == Type.F32 else np.float16).max
        if not np.abs(block).max() <= most:  # also true of NaN
            raise Refusal(
                f"{self.name} has numbers that are not finite, or too large for {self.type.name}. "
                "If the round diverged, train again with a lower learning rate."
            )
        return gguf.quantize(block, self.type)


@dataclass
class Streamed:
    """Stands in for an array: the library's writer asks one for no more than this."""

    nbytes: int
    tofile: Callable[[IO[bytes]], None]


def require_room(folder: Path, size: int) -> None:
    if (free := shutil.disk_usage(folder).free) < size + SPARE_BYTES:
        raise Refusal(
            f"This export needs {units.size(size + SPARE_BYTES)} of disk, and the machine has "
            f"{units.size(free)} free. Make room there, or choose a smaller quantisation or another machine."
        )


def write(job: Job, phase: str, writer: gguf.GGUFWriter, tensors: list[Tensor], path: Path) -> None:
    done, total = 0, sum(tensor.size for tensor in tensors)

    def streamed(tensor: Tensor) -> Any:
        def tofile(file: IO[bytes]) -> None:
            nonlocal done
            for block in tensor.blocks():
                job.obey_stop()
                done += file.write(tensor.encoded(block).tobytes())
                job.phase(phase, done, total, "bytes")

        return Streamed(tensor.size, tofile)

    for tensor in tensors:
        writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), tensor.size, tensor.type)
    try:
        writer.write_header_to_file(path)
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for tensor in tensors:
            writer.write_tensor_data(streamed(tensor))
    finally:
        writer.close()
