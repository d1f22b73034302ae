"""Runs each part of a check as a job of its own, in a process of its own. A fault on a GPU spoils every later
call in its process, and a resumed round starts in a new one too."""

import shutil
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from nodeagent.engine.job import Job
from nodeagent.protocol.events import Event, Step
from nodeagent.protocol.folder import JobFolder, Spec, Task
from nodeagent.protocol.messages import Result
from nodeagent.spool import last_lines, parse
from nodeagent.supervisor import Limits, Supervisor

MOST_SECONDS = 300
CUT_SHORT = {
    "deadline": f"It had not ended after {MOST_SECONDS // 60} minutes.",
    "memory": "The machine ran short of memory.",
    "disk": "The machine ran short of disk space.",
}
TRACEBACK_LINES = 14


@dataclass
class Part:
    folder: JobFolder
    result: Result

    @property
    def events(self) -> list[Event]:
        return [parse(line) for line in self.folder.events.read_bytes().splitlines() if line.strip()]

    @property
    def steps(self) -> list[Step]:
        return [event for event in self.events if event.kind == "step"]

    @property
    def trouble(self) -> str:
        """Why it is not done, or nothing."""
        result = self.result
        if result.outcome == "done":
            return ""
        if result.outcome == "snapshot":
            return CUT_SHORT.get(result.cause, "It was interrupted.")
        lines = last_lines(self.folder.events, TRACEBACK_LINES) if result.cause == "exception" else []
        return "\n".join([result.detail, *lines[:-1]])


@dataclass
class Parts:
    job: Job
    inputs: dict[str, bytes]
    total: int
    count: int = 0

    def run(
        self, phase: str, spec: Spec, checkpoints: Path | None = None, more_devices: Sequence[str] = ()
    ) -> Part:
        self.job.phase(phase, self.count, self.total, "parts")
        self.count += 1
        folder = JobFolder(self.job.folder.root / f"part-{self.count}")
        folder.create()
        task = Task(spec=spec, device=self.job.task.device, more_devices=list(more_devices))
        folder.task.write_text(task.model_dump_json(), "utf-8")
        for name, content in self.inputs.items():
            (folder.inputs / name).write_bytes(content)
        if checkpoints:
            shutil.copytree(checkpoints, folder.checkpoints, dirs_exist_ok=True)
        return Part(folder, self._supervise(folder))

    def _supervise(self, folder: JobFolder) -> Result:
        supervisor = Supervisor(folder, Limits.from_env(), {"deadline": time.time() + MOST_SECONDS})
        give_up = time.monotonic() + 1.1 * MOST_SECONDS  # one that hangs would not obey its deadline

        def tend() -> str:
            self.job.obey_stop()
            if time.monotonic() > give_up:
                raise TimeoutError
            return ""

        try:
            # With no machine's home, a part keeps its tokens in its own folder, and leaves the cache alone.
            return supervisor.run(tend, {"ROUNDHOUSE_NODE_HOME": ""})
        except TimeoutError:
            return Result(outcome="snapshot", cause="deadline")
