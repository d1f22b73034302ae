"""A round's state and progress, derived from its jobs."""

from dataclasses import dataclass, replace
from typing import Any

from django.conf import settings

from machines.models import Attempt, Job

State = Job.State
STAGES = ("Data", "Machine", "Set-up", "Training", "Exam")


@dataclass(frozen=True)
class Status:
    state: str
    stage: str  # one of STAGES, or empty once all are behind it
    phase: str
    reason: str = ""
    cause: str = ""
    done: int | None = None  # progress within the phase
    total: int | None = None
    unit: str = ""
    seconds_left: float | None = None

    @property
    def unfinished(self) -> bool:
        return self.state in Job.UNFINISHED

    @property
    def is_worrying(self) -> bool:
        return self.cause in ("no_machine", "disconnected", "silent")

    @property
    def stages(self) -> list[tuple[str, str]]:
        here = STAGES.index(self.stage) if self.stage else len(STAGES)
        return [
            (name, "past" if n < here else "now" if n == here else "ahead") for n, name in enumerate(STAGES)
        ]


def status_of(train: Job, sittings: list[Job]) -> Status:
    if train.state != State.DONE:
        return noting_absence(training_status(train), train)
    for state in (State.CANCELLED, State.RUNNING, State.QUEUED, State.FAILED, State.STOPPED):
        if job := next((job for job in sittings if job.state == state), None):
            return noting_absence(sitting_status(job), job)
    if not all(job.handled for job in (train, *sittings)):
        return Status(State.RUNNING, "Exam", "Scoring" if sittings else "Storing the adapter")
    return Status(State.DONE, "", "Done")


def noting_absence(status: Status, job: Job) -> Status:
    """Until its lease lapses, a job whose machine has gone is still running, and would only seem slow."""
    if job.state != State.RUNNING or job.kind == Job.OUTSIDE:
        return status
    live = next((each for each in job.attempts.all() if each.state == Attempt.State.LIVE), None)
    if not live or live.machine.connection:
        return status
    reason = (
        f"{live.machine} has lost its connection. If it stays away for "
        f"{settings.LEASE_SECONDS:g} seconds, another machine can take over."
    )
    return replace(status, reason=reason, cause="disconnected", seconds_left=None)


def training_status(job: Job) -> Status:
    step, phase = job.latest.get("step", {}), job.latest.get("phase", {})
    steps: dict[str, Any] = {"done": step.get("step"), "total": step.get("steps"), "unit": "steps"}
    if job.state == State.QUEUED:
        if not job.ready:
            return Status(job.state, "Data", "Preparing the data", "The hub is splitting the data.")
        too_large = "of GPU memory" in job.reason and job.spec.get("recipe", {}).get("method") == "lora"
        reason = job.reason + " A round with the method qlora would need less." * too_large
        return Status(job.state, "Machine", "Waiting for a machine", reason, job.cause, **steps)
    if job.is_silent:
        reason = "Nothing has come from its script for a while. The script may be cut off, or have ended."
        return Status(job.state, "Training", "Silent", reason, job.cause, **steps)
    if job.state == State.STOPPED and not job.handled:
        return Status(State.RUNNING, "Training", "Storing the adapter", **steps)
    if job.state != State.RUNNING:
        stage = "Training" if step else "Set-up" if phase else "Machine" if job.ready else "Data"
        return Status(job.state, stage, job.state.capitalize(), job.reason, job.cause, **steps)
    name = phase.get("name", "Starting")
    if name == "Training":
        name = "Stopping after this step" if job.stop_cause else name
        return Status(job.state, "Training", name, seconds_left=step.get("seconds_left"), **steps)
    stage = "Training" if name.startswith(("Saving", "Uploading")) else "Set-up"
    return Status(job.state, stage, name, **progress(phase))


def sitting_status(job: Job) -> Status:
    who = job.title.rpartition(" for ")[2]
    if job.state == State.QUEUED:
        return Status(State.RUNNING, "Exam", f"Waiting to examine {who}", job.reason, job.cause)
    if job.state == State.RUNNING:
        phase = job.latest.get("phase", {})
        return Status(
            job.state, "Exam", f"Examining {who}", **progress(phase if phase.get("unit") == "rows" else {})
        )
    return Status(
        job.state,
        "Exam",
        job.state.capitalize(),
        f"The sitting of {who} did not finish. {job.reason}",
        job.cause,
    )


def progress(phase: dict[str, Any]) -> dict[str, Any]:
    return {"done": phase.get("done"), "total": phase.get("total"), "unit": phase.get("unit", "")}
