"""Runs the engine for one job and watches it: for stop requests, the deadline, disk, memory and hangs."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from nodeagent import resources
from nodeagent.protocol.folder import JobFolder
from nodeagent.protocol.messages import Result
from nodeagent.spool import last_lines

TICK = 0.2


@dataclass(frozen=True)
class Limits:
    disk_mib: int = 32  # the engine has set aside the room for a save besides this
    memory_mib: int = 128
    hang_seconds: float = 900

    @classmethod
    def from_env(cls) -> "Limits":
        return cls(
            disk_mib=int(os.environ.get("ROUNDHOUSE_MIN_FREE_DISK_MIB", cls.disk_mib)),
            memory_mib=int(os.environ.get("ROUNDHOUSE_MIN_FREE_MEMORY_MIB", cls.memory_mib)),
            hang_seconds=float(os.environ.get("ROUNDHOUSE_HANG_SECONDS", cls.hang_seconds)),
        )


class Supervisor:
    def __init__(self, folder: JobFolder, limits: Limits, due: dict[str, float]) -> None:
        """`due` has the causes of snapshots that are fixed in advance, each with its time."""
        self.folder, self.limits, self.due = folder, limits, due
        self._signs: object = None
        self._quiet_ticks = 0

    def run(self, asked: Callable[[], str], environment: dict[str, str], wire: int | None = None) -> Result:
        """`asked` gives the cause of a snapshot that is wanted, or raises to end the engine at once."""
        command = [
            sys.executable,
            "-m",
            "nodeagent.engine",
            str(self.folder.root),
            "--parent",
            str(os.getpid()),
        ]
        with self.folder.events.open("ab") as output:
            # A session of its own keeps a terminal's Ctrl-C, and a notebook's two, away from the save.
            engine = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=os.environ | environment,
                start_new_session=True,
                pass_fds=[] if wire is None else [wire],
            )
        try:
            verdict = self._watch(engine, asked)
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(engine.pid, signal.SIGKILL)
            engine.wait()
            self.folder.reserve.unlink(missing_ok=True)
        return self.folder.read_result() or verdict or self._crash(engine.returncode)

    def _watch(self, engine: subprocess.Popen[bytes], asked: Callable[[], str]) -> Result | None:
        while engine.poll() is None:
            if cause := asked() or self._own_cause():
                if not self.folder.pulse.exists():  # still loading, so there is nothing to save
                    return Result(outcome="snapshot", cause=cause)
                self.folder.request_stop(cause)
            if self._hangs():
                engine.send_signal(signal.SIGUSR1)  # it prints its stack into the log
                time.sleep(1)
                detail = f"The engine hung: it showed no sign of life for {self.limits.hang_seconds:g} s."
                return Result(outcome="crashed", cause="hung", detail=detail)
            time.sleep(TICK)
        return None

    def _own_cause(self) -> str:
        for cause, at in self.due.items():
            if time.time() >= at:
                return cause
        if resources.disk_free_mib(self.folder.root) < self.limits.disk_mib:
            return "disk"
        return "memory" if resources.memory_mib()[1] < self.limits.memory_mib else ""

    def _hangs(self) -> bool:
        # Counted in ticks, so that time for which the whole machine slept is not held against the engine.
        signs = [path.stat().st_mtime_ns for path in (self.folder.events, self.folder.pulse) if path.exists()]
        self._quiet_ticks = self._quiet_ticks + 1 if signs == self._signs else 0
        self._signs = signs
        return self._quiet_ticks * TICK > self.limits.hang_seconds

    def _crash(self, status: int) -> Result:
        if resources.disk_free_mib(self.folder.root) < self.limits.disk_mib:
            return Result(outcome="snapshot", cause="disk")
        if status == -signal.SIGKILL:
            cause, what = "memory", "was ended by SIGKILL, most likely for lack of memory"
        elif status < 0:
            cause, what = "signal", f"was ended by {signal.Signals(-status).name}"
        else:
            cause, what = "exit", f"exited with status {status} and left no result"
        detail = "\n".join([f"The engine {what}. Its last lines:", *last_lines(self.folder.events)])
        return Result(outcome="crashed", cause=cause, detail=detail)
