"""The engine's side of a job folder: events out, stop requests in, and one exit path for the result."""

import math
import time
import traceback
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from pkgutil import resolve_name

from nodeagent.protocol.errors import DISK_FULL, Refusal
from nodeagent.protocol.events import Activity, BaseEvent, Log, Phase
from nodeagent.protocol.folder import JobFolder, Task, take_room, write_atomically
from nodeagent.protocol.messages import Result

MIB = 2**20
Content = bytes | Callable[[], Iterable[bytes]]  # what is too large to hold comes in pieces, again if need be
WORK = {
    ("transformers", "train"): "nodeagent.engine.training.train:train",
    ("transformers", "exam"): "nodeagent.engine.exams.exam:sit",
    ("transformers", "chat"): "nodeagent.engine.chat:serve",
    ("transformers", "export"): "nodeagent.engine.export.exporting:export",
    ("transformers", "check"): "nodeagent.engine.checkup.checkup:check",
    ("transformers", "gradients"): "nodeagent.engine.checkup.fast_paths:gradients",
    ("transformers", "decoder"): "nodeagent.engine.checkup.fast_paths:decoder",
    ("llama.cpp", "exam"): "nodeagent.engine.export.proof:sit",
}
LEARNING = ("train", "gradients")
# Only CUDA's own allocator has an exception type for it.
OUT_OF_MEMORY = ("out of memory", "allocate memory", "CUBLAS_STATUS_ALLOC_FAILED", "Invalid buffer size")


def ran_out(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or any(words in str(error) for words in OUT_OF_MEMORY)


class Ending(Exception):
    """Ends the job from any depth, with this result."""

    def __init__(self, result: Result) -> None:
        self.result = result


class Job:
    def __init__(self, folder: JobFolder) -> None:
        folder.create()
        self.folder = folder
        self.task = Task.model_validate_json(folder.task.read_bytes())
        self.started = time.monotonic()
        self._cause = ""
        self._saved_at = self.started
        self._phase = ("", 0.0)

    @property
    def work(self) -> str:
        return getattr(self.task.spec, "part", "") or self.task.spec.kind

    def run(self, after_imports: Callable[[], None] = lambda: None) -> Result:
        try:
            self.reserve(0)
            result = self._work(after_imports)
        except Ending as ending:
            result = ending.result
        except Refusal as refusal:
            result = Result(outcome="failed", cause="refused", detail=str(refusal))
        except Exception as error:
            self.folder.reserve.unlink(missing_ok=True)
            if isinstance(error, OSError) and error.errno in DISK_FULL:
                result = Result(outcome="snapshot", cause="disk")
            else:
                self.log(traceback.format_exc())
                result = Result(
                    outcome="crashed", cause="exception", detail=f"{type(error).__name__}: {error}"
                )
        self.folder.reserve.unlink(missing_ok=True)
        write_atomically(self.folder.result, result.model_dump_json().encode())
        return result

    def _work(self, after_imports: Callable[[], None]) -> Result:
        self.phase(Activity.STARTING)
        spec = self.task.spec
        try:
            # These take seconds to import, during which the job should already have a phase and obey signals.
            work = resolve_name(WORK[getattr(spec, "runtime", "transformers"), self.work])
            after_imports()
            if self.work in LEARNING:
                from nodeagent.engine.devices import repeatably

                return repeatably(self.task.device, partial(work, self, spec), self.log)
            return work(self, spec)
        except (RuntimeError, MemoryError, OSError) as error:
            if not ran_out(error):
                raise
            detail = f"Out of memory in the phase “{self.phase_name}”."
            return Result(outcome="crashed", cause="memory", detail=detail)

    def emit(self, event: BaseEvent) -> None:
        self._with_room(partial(self.folder.append, event))

    def log(self, text: str) -> None:
        for line in text.splitlines():
            self.emit(Log(text=line))

    def phase(self, name: str, done: int | None = None, total: int | None = None, unit: str = "") -> None:
        """Names the phase, and reports progress within it at most twice a second."""
        now = time.monotonic()
        if name != self._phase[0] or now - self._phase[1] > 0.5 or (total and done == total):
            self._phase = (name, now)
            self.emit(Phase(name=name, done=done, total=total, unit=unit))

    @property
    def phase_name(self) -> str:
        return self._phase[0]

    def pulse(self) -> None:
        self._with_room(self.folder.pulse.touch)

    def interrupt(self, cause: str) -> None:
        self._cause = self._cause or cause

    def stop_cause(self) -> str:
        return self.folder.stop_cause() or self._cause

    def obey_stop(self) -> None:
        """Where there is nothing to save, so that the next attempt starts afresh."""
        self.pulse()
        if cause := self.stop_cause():
            raise Ending(Result(outcome="snapshot", cause=cause))

    def checkpoint_due(self) -> bool:
        return time.monotonic() - self._saved_at >= getattr(self.task.spec, "checkpoint_every", math.inf)

    def save_checkpoint(self, step: int, data: Content) -> None:
        self.write(self.folder.checkpoint(step), data)
        for older in self.folder.saved_steps()[:-1]:
            self.folder.checkpoint(older).unlink()  # an upload in progress has its own descriptor
        self._saved_at = time.monotonic()

    def damaged_checkpoint(self, step: int) -> Ending:
        """The next attempt falls back to the one before."""
        self.folder.checkpoint(step).unlink()
        detail = f"The checkpoint at step {step:,} cannot be read."
        return Ending(Result(outcome="crashed", cause="checkpoint", detail=detail, damaged_step=step))

    def write(self, path: Path, data: Content) -> None:
        self._with_room(lambda: write_atomically(path, data() if callable(data) else data))

    def reserve(self, size: int) -> None:
        """Takes the disk space for one save of `size` bytes now, so that a snapshot fits whatever happens."""
        take_room(self.folder.reserve, size + 2 * MIB)

    def _with_room(self, write: Callable[[], None]) -> None:
        try:
            write()
        except OSError as error:
            if error.errno not in DISK_FULL:
                raise
            self.folder.reserve.unlink(missing_ok=True)
            self.interrupt("disk")
            write()
