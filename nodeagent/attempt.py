"""One attempt on this machine: fetch its inputs, run the engine, and deliver what came of it."""

import logging
import shutil
import threading
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import replace

from nodeagent import extras, transfers
from nodeagent.client import Client, Unreachable
from nodeagent.protocol.errors import DISK_FULL, Refusal
from nodeagent.protocol.events import Activity, BaseEvent, Log, Phase
from nodeagent.protocol.folder import JobFolder, Task
from nodeagent.protocol.messages import (
    ATTEMPT_HEADER,
    ATTEMPT_OVER,
    Assignment,
    Briefing,
    FileRef,
    Report,
    Result,
)
from nodeagent.relay import Relay
from nodeagent.spool import Spool
from nodeagent.supervisor import Limits, Supervisor
from nodeagent.uploader import Uploader

logger = logging.getLogger(__name__)
HUB_FULL = 507


class Interrupted(Exception):
    """A snapshot was asked for before the engine had started."""


class Attempt:
    def __init__(
        self,
        number: int,
        folder: JobFolder,
        client: Client,
        devices: list[str],
        to_hub: Callable[[str], None],
    ) -> None:
        """With no devices, this is a folder that an earlier agent left, and it is only delivered."""
        self.number, self.folder, self.devices = number, folder, devices
        self.spool = Spool(folder.events)
        self.relay = Relay(to_hub)
        self.beside = False
        self.cause = ""
        self.computing = bool(devices)  # it occupies its devices
        self.engine_running = False
        self.dropped = threading.Event()
        self.troubled_since: float | None = None  # since when the hub has not taken what it was sent
        headers = client.headers | {ATTEMPT_HEADER: str(number)}
        self.client = replace(client, headers=headers, keep_trying=self._keep_trying, sleep=self.dropped.wait)
        self._trouble = ""
        self._briefings = {"wanted": 0, "had": 0}
        self.thread = threading.Thread(target=self._run, daemon=True)

    def snapshot(self, cause: str) -> None:
        self.cause = self.cause or cause

    def follow(self, assignment: Assignment) -> None:
        self.snapshot(assignment.snapshot or "")
        self._briefings["wanted"] = assignment.briefing
        self.beside = assignment.beside

    def _run(self) -> None:
        """The one exit path. The report goes last, once the hub has all that it speaks of."""
        try:
            briefing = Briefing(**self.client.call("GET", "node/attempt"))
            self.troubled_since = None
            stored_step = briefing.checkpoints[0].step if briefing.checkpoints else 0
            self.uploader = Uploader(
                self.folder, replace(self.client, keep_trying=lambda *_: False), stored_step
            )
            result = self._compute(briefing)
            self.computing = self.engine_running = False
            try:
                self._deliver(result)
            except Refusal as refusal:
                if refusal.status in (ATTEMPT_OVER, 401):
                    raise
                self._report(Result(outcome="failed", cause="refused", detail=str(refusal)), [])
        except Refusal as refusal:
            logger.info("Attempt %d is dropped. %s", self.number, refusal)
        finally:
            self.computing = self.engine_running = False
        shutil.rmtree(self.folder.root, ignore_errors=True)

    def _compute(self, briefing: Briefing) -> Result:
        if not self.devices or briefing.stored_events:
            return self.folder.read_result() or Result(outcome="snapshot", cause="restart")
        logger.info("Taking %s on %s.", briefing.title, ", ".join(self.devices))
        deadline = None if briefing.seconds_left is None else time.time() + briefing.seconds_left
        due: dict[str, float] = {} if deadline is None else {"deadline": deadline}
        if briefing.snapshot_in:
            due[briefing.snapshot_in[1]] = time.time() + briefing.snapshot_in[0]
        try:
            self.folder.create()
            self._fetch(briefing)
            with self.relay.open() if briefing.spec.get("direct") else nullcontext() as wire:
                devices = {"device": self.devices[0], "more_devices": self.devices[1:]}
                given = briefing.model_dump(include={"spec", "memory_setbacks"})
                task = Task.model_validate({**given, **devices, "deadline": deadline, "wire": wire})
                self.folder.task.write_text(task.model_dump_json(), "utf-8")
                self.engine_running = True
                extras.ensure(briefing.spec, self._installing)
                with self.uploader:
                    supervisor = Supervisor(self.folder, Limits.from_env(), due)
                    return supervisor.run(self._tend, briefing.environment, wire)
        except Interrupted:
            return Result(outcome="snapshot", cause=self.cause)
        except Refusal as refusal:
            if refusal.status in (ATTEMPT_OVER, 401):
                raise
            return Result(outcome="failed", cause="refused", detail=str(refusal))
        except OSError as error:
            if error.errno in DISK_FULL:
                return Result(outcome="snapshot", cause="disk")
            return Result(outcome="crashed", cause="exception", detail=f"The agent failed: {error}")

    def _installing(self, line: str) -> None:
        if self._asked():
            raise Interrupted
        if line:
            self._note(Log(text=line))

    def _tend(self) -> str:
        """Runs beside the engine, and brings it the inputs that the job gains meanwhile."""
        if (wanted := self._briefings["wanted"]) != self._briefings["had"]:
            self._briefings["had"] = wanted
            self._fetch_inputs(Briefing(**self.client.call("GET", "node/attempt")))
            self.troubled_since = None
        return self._asked()

    def _fetch_inputs(self, briefing: Briefing) -> None:
        for wanted in briefing.inputs:
            if not (target := self.folder.inputs / wanted.name).exists():
                path, progress = f"node/attempt/files/{wanted.id}", self._progress(Activity.FETCHING_INPUTS)
                transfers.download(self.client, path, wanted, target, progress)

    def _fetch(self, briefing: Briefing) -> None:
        self._fetch_inputs(briefing)
        self.uploader.stored_step = 0
        for saved in briefing.checkpoints:
            path, progress = f"node/attempt/files/{saved.id}", self._progress("Fetching the checkpoint")
            try:
                transfers.download(self.client, path, saved, self.folder.checkpoint(saved.step), progress)
            except Refusal as refusal:
                if not isinstance(refusal, transfers.Damaged) and refusal.status != 404:
                    raise
                self.client.call("DELETE", f"node/attempt/checkpoints/{saved.step}")
            else:
                self.uploader.stored_step = saved.step
                break
        self.troubled_since = None

    def _deliver(self, result: Result) -> None:
        files = []
        if result.outcome == "done":
            for name in result.outputs:
                with (self.folder.outputs / name).open("rb") as file:
                    file_id, size, digest = transfers.upload(
                        self.client, file, name, self._progress(Activity.UPLOADING)
                    )
                files.append(FileRef(id=file_id, name=name, size=size, sha256=digest))
        else:
            progress = self._progress(Activity.UPLOADING_CHECKPOINT)
            Uploader(self.folder, self.client, self.uploader.stored_step).send_newest(progress)
        if result.damaged_step is not None:
            self.client.call("DELETE", f"node/attempt/checkpoints/{result.damaged_step}")
        self._report(result, files)

    def _report(self, result: Result, files: list[FileRef]) -> None:
        with suppress(OSError), self.folder.events.open("ab") as events:
            events.write(b"\n")  # a crash may have left its last line unfinished
        began = time.monotonic()
        while self.spool.batch()[1]:
            self.troubled_since = self.troubled_since or began
            self._asked()
            time.sleep(0.05)
        report = Report(result=result, files=files, events=self.spool.stored)
        self.client.call("POST", "node/attempt/report", json=report.model_dump())
        logger.info(
            "Attempt %d ended: %s.", self.number, " ".join(filter(None, [result.outcome, result.cause]))
        )

    def _asked(self) -> str:
        if self.dropped.is_set():
            raise Refusal("The hub has ended it.", ATTEMPT_OVER)
        return self.cause

    def _progress(self, name: str) -> Callable[[int, int], None]:
        reported, furthest = 0.0, -1

        def on_progress(done: int, total: int) -> None:
            nonlocal reported, furthest
            if done > furthest:
                furthest, self.troubled_since = done, None
            if self._asked() and self.computing:
                raise Interrupted
            if time.monotonic() - reported > 0.5:
                reported = time.monotonic()
                self._note(Phase(name=name, done=done, total=total, unit="bytes"))

        return on_progress

    def _keep_trying(self, _seconds: float, error: Unreachable) -> bool:
        self._asked()
        self.troubled_since = self.troubled_since or time.monotonic()
        if error.status == HUB_FULL and self._trouble != str(error):
            self._trouble = str(error)
            self._note(Log(text=f"{error} The machine keeps its files, and will try again."))
        return True

    def _note(self, event: BaseEvent) -> None:
        with suppress(OSError):  # a full disk must not keep an attempt from delivering
            self.folder.append(event)
