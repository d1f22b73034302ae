"""A job's folder: all that passes between the agent and the engine."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import get_args

from pydantic import BaseModel, Field

from nodeagent.protocol.chat import ChatSpec
from nodeagent.protocol.checking import CheckSpec
from nodeagent.protocol.events import BaseEvent
from nodeagent.protocol.exporting import ExportSpec
from nodeagent.protocol.messages import Result
from nodeagent.protocol.specs import ExamSpec, TrainSpec

Spec = TrainSpec | ExamSpec | ExportSpec | ChatSpec | CheckSpec
JOB_KINDS: list[str] = [spec.model_fields["kind"].default for spec in get_args(Spec)]


class Task(BaseModel):
    spec: Spec = Field(discriminator="kind")
    device: str = "cpu"
    more_devices: list[str] = []  # one further rank trains on each
    deadline: float | None = None  # by the machine's clock
    memory_setbacks: int = 0
    wire: int | None = None  # the descriptor of a chat's connection to its agent


class JobFolder:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.task = root / "spec.json"
        self.inputs = root / "inputs"
        self.outputs = root / "outputs"
        self.checkpoints = root / "checkpoints"
        self.events = root / "events.jsonl"  # the engine's standard output and error go here too
        self.stop = root / "stop"  # a symbolic link to the cause, which a full disk still has room for
        self.pulse = root / "pulse"  # touched to show life during a long step
        self.reserve = root / "reserve"  # holds the room for one more save, and is deleted to free it
        self.result = root / "result.json"

    def create(self) -> None:
        for folder in (self.inputs, self.outputs, self.checkpoints):
            folder.mkdir(parents=True, exist_ok=True)

    def append(self, event: BaseEvent) -> None:
        # The first newline ends whatever a progress bar, or a write to a full disk, left unfinished.
        with self.events.open("ab") as file:
            file.write(b"\n" + event.model_dump_json().encode() + b"\n")

    def request_stop(self, cause: str) -> None:
        if not self.stop_cause():
            self.stop.symlink_to(cause)

    def stop_cause(self) -> str:
        return str(self.stop.readlink()) if self.stop.is_symlink() else ""

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"step-{step:09}"

    def saved_steps(self) -> list[int]:
        return sorted(int(path.name.removeprefix("step-")) for path in self.checkpoints.glob("step-*"))

    def read_result(self) -> Result | None:
        return Result.model_validate_json(self.result.read_bytes()) if self.result.exists() else None


def write_atomically(path: Path, data: bytes | Iterable[bytes]) -> None:
    """After a kill or a power cut, `path` is either whole or as it was before."""
    unfinished = path.with_name(f".{path.name}.part")
    try:
        with unfinished.open("wb") as file:
            file.writelines([data] if isinstance(data, bytes) else data)
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)
    sync(path.parent)


def take_room(path: Path, size: int) -> None:
    """Makes a file that holds this much of the disk, until it is cut or deleted."""
    with path.open("wb") as file:
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(file.fileno(), 0, size)
        else:
            file.writelines(bytes(2**20) for _ in range(size // 2**20))


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
