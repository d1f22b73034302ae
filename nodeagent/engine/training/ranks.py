"""Trains on several devices of one machine, with a process for each.

The first rank is the engine itself. It alone has the data, the optimiser and the job's folder, and hands each
other rank a share of the step. Their gradients are summed into its own, and its new weights go back out. So
the ranks cannot drift apart or stop on different steps, and a checkpoint knows nothing of their number.
"""

import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import distributed

from nodeagent.engine import devices, memory, precision
from nodeagent.engine.job import Ending, Job, ran_out
from nodeagent.engine.losses import prefix_tree
from nodeagent.engine.models import methods
from nodeagent.engine.training import passes
from nodeagent.protocol.errors import Refusal
from nodeagent.protocol.events import BaseEvent
from nodeagent.protocol.folder import JobFolder
from nodeagent.protocol.messages import Result
from nodeagent.protocol.specs import Precision, TrainSpec

BUCKET = 2**24  # numbers in one transfer
SUM, SPREAD = "sum the gradients", "spread the weights"


class Follower(NamedTuple):
    device: str
    process: subprocess.Popen[bytes]
    channel: Connection


class Ranks:
    """A collective operation starts only once every rank has answered, since one that waits for a dead rank
    may wait for ever."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.followers: list[Follower] = []

    def __enter__(self) -> Self:
        for rank, device in enumerate(self.job.task.more_devices, 1):
            ours, theirs = Pipe()
            command = [sys.executable, "-m", "nodeagent.engine", str(self.job.folder.root)]
            command += ["--parent", str(os.getpid()), "--follow", str(rank), str(theirs.fileno())]
            with theirs:
                process = subprocess.Popen(command, pass_fds=[theirs.fileno()])
            self.followers.append(Follower(device, process, ours))
        return self

    def __exit__(self, *_: object) -> None:
        for follower in self.followers:
            follower.process.kill()
            follower.process.wait()
            follower.channel.close()
        if self.followers and distributed.is_initialized() and self.job.task.device == "cpu":
            distributed.destroy_process_group()  # NCCL's may wait for the others, and the engine ends anyway

    def load(self, folder: Path, revision: str, wanted: Precision, so_far: methods.SoFar | None) -> None:
        """Has the others load the student, and does not wait for them."""
        keys = [self.job.task.device, *self.job.task.more_devices]
        if len({precision.choose(torch.device(key), wanted) for key in keys}) > 1:
            raise Refusal("Only some of these GPUs have bf16. Start a round with the precision fp16 or fp32.")
        rendezvous(self.job).unlink(missing_ok=True)
        self._tell((folder, revision, so_far))

    def join(self, model: Any) -> None:
        self.model = model
        if self.followers:
            self._answers()
            join_group(self.job, 0)
            self.job.log(f"Training on {self.job.task.device}, {', '.join(self.job.task.more_devices)}.")
            self.spread()

    def run(self, work: passes.Work, on_pass: passes.OnPass) -> np.ndarray:
        """Like `passes.run`, but shared out."""
        own, *others = prefix_tree.shares(work.sequences, 1 + len(self.followers), work.loss.together)
        for follower, share in zip(self.followers, others, strict=True):
            send(follower, replace(work, sequences=share))
        try:
            total = passes.run(self.job, self.model, replace(work, sequences=own), on_pass)
        finally:
            totals = self._answers()
        if work.scale is not None:
            self._together(SUM)
        return total + sum(totals)

    def spread(self) -> None:
        self._together(SPREAD)

    def _together(self, what: str) -> None:
        if self.followers:
            self._tell(what)
            exchange(self.model, what, 0)

    def _tell(self, message: object) -> None:
        for follower in self.followers:
            send(follower, message)

    def _answers(self) -> list[Any]:
        answers = [receive(follower) for follower in self.followers]
        if any(answer is MemoryError for answer in answers):
            raise MemoryError
        return answers


def send(follower: Follower, message: object) -> None:
    try:
        follower.channel.send(message)
    except OSError as error:
        raise lost(follower) from error


def receive(follower: Follower) -> Any:
    try:
        return follower.channel.recv()
    except (EOFError, OSError) as error:
        raise lost(follower) from error


def lost(follower: Follower) -> Ending:
    if follower.process.wait() == -signal.SIGKILL:
        cause, how = "memory", "was ended by SIGKILL, most likely for lack of memory"
    else:
        cause, how = "rank", f"ended with status {follower.process.returncode}; see the log"
    return Ending(Result(outcome="crashed", cause=cause, detail=f"The rank on {follower.device} {how}."))


def rendezvous(job: Job) -> Path:
    return job.folder.root / "ranks"


def join_group(job: Job, rank: int) -> None:
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(name, "lo0" if sys.platform == "darwin" else "lo")
    count = 1 + len(job.task.more_devices)
    distributed.init_process_group(
        "nccl" if job.task.device.startswith("cuda") else "gloo",
        store=distributed.FileStore(str(rendezvous(job)), count),
        rank=rank,
        world_size=count,
    )


@torch.no_grad()
def exchange(model: Any, what: str, rank: int) -> None:
    tensors = [p for p in model.parameters() if p.requires_grad]
    if what == SUM:
        for idle in (p for p in tensors if p.grad is None):
            idle.grad = torch.zeros_like(idle)
        tensors = [p.grad for p in tensors]
    for bucket in buckets(tensors):
        flat = torch.cat([each.flatten() for each in bucket])
        (distributed.reduce if what == SUM else distributed.broadcast)(flat, 0)
        if (rank == 0) == (what == SUM):
            for each, part in zip(bucket, flat.split([each.numel() for each in bucket]), strict=True):
                each.copy_(part.view_as(each))


def buckets(tensors: list[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    start = size = 0
    for index, each in enumerate(tensors):
        if size and size + each.numel() > BUCKET:
            yield tensors[start:index]
            start, size = index, 0
        size += each.numel()
    yield tensors[start:]


class Quiet(Job):
    def emit(self, event: BaseEvent) -> None:
        """The first rank speaks for all."""


def follow(root: Path, rank: int, channel: Connection) -> None:
    """What each further rank does, until the first ends it. An error ends its process, and so the job."""
    job = Quiet(JobFolder(root))
    assert isinstance(job.task.spec, TrainSpec)
    recipe, device = job.task.spec.recipe, devices.claim(job.task.more_devices[rank - 1])
    with suppress(EOFError):
        folder, revision, so_far = channel.recv()
        model = attempt(methods.trainable, job, folder, revision, device, recipe, so_far)
        channel.send(MemoryError if model is MemoryError else None)
        join_group(job, rank)
        while True:
            if isinstance(message := channel.recv(), passes.Work):
                channel.send(attempt(passes.run, job, model, message))
            else:
                exchange(model, message, rank)


def attempt(compute: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return compute(*arguments)
    except (RuntimeError, MemoryError) as error:
        if not ran_out(error):
            raise
    memory.release()
    return MemoryError
