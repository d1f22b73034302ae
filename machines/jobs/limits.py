"""When an attempt must take its snapshot, so that it has ended by a cost cap or its machine's time limit."""

import math
from datetime import datetime

from django.conf import settings

from machines.jobs import costs
from machines.models import Attempt, Job, Machine
from nodeagent.protocol.messages import Assignment, Cause

SLOW_LINE = 2 * 2**20  # bytes a second, at which a checkpoint is taken to reach the hub


def snapshot_seconds(job: Job) -> float:
    """The step under way, one to spare, the save and the upload."""
    step = job.latest.step
    step_seconds = (
        (step.seconds_left or 0) / (step.steps - step.step) if step and step.steps > step.step else 0
    )
    newest = job.checkpoints().first() if job.checkpoint_step is not None else None
    return settings.SNAPSHOT_SECONDS + 2 * step_seconds + (newest.file.size / SLOW_LINE if newest else 0)


def seconds_affordable(attempt: Attempt, now: datetime) -> float:
    if (left := attempt.cost_left(now)) is None or not attempt.price:
        return math.inf
    if attempt.payer and not attempt.machine.launched_for:  # a launch may have gone on billing beside it
        left -= costs.of_launches(attempt.payer, now) - costs.of_launches(attempt.payer, attempt.started_at)
    return left / attempt.price * 3600


def snapshot_in(attempt: Attempt, now: datetime) -> tuple[float, Cause] | None:
    """The seconds until the nearer limit calls for a snapshot, and which one that is."""
    leaves_at = attempt.machine.leaves_at
    ends: list[tuple[float, Cause]] = [
        (seconds_affordable(attempt, now), "cost"),
        ((leaves_at - now).total_seconds() if leaves_at else math.inf, "time_limit"),
    ]
    seconds, cause = min(ends)
    return None if seconds == math.inf else (seconds - snapshot_seconds(attempt.job), cause)


def too_late_for(machine: Machine, now: datetime) -> bool:
    """Whether a job would be asked for its snapshot before it had done anything."""
    if not machine.leaves_at:
        return False
    last = machine.attempts.order_by("-pk").first()
    if last and last.cause == "time_limit" and last.ended_at and last.ended_at <= machine.leaves_at:
        return (machine.leaves_at - last.ended_at).total_seconds() <= 2 * snapshot_seconds(last.job)
    return (machine.leaves_at - now).total_seconds() <= 2 * settings.SNAPSHOT_SECONDS


def assignment(attempt: Attempt, now: datetime) -> Assignment:
    """What the attempt's machine should be doing about it."""
    cause = attempt.job.stop_cause or ("pause" if attempt.machine.paused else None)
    cause = cause or ("cost" if attempt.delivers_by else None)
    if not cause and (due := snapshot_in(attempt, now)) and due[0] <= 0:
        cause = due[1]
    fields = {"attempt": attempt.pk, "devices": attempt.devices, "briefing": attempt.job.briefing}
    return Assignment.model_validate(fields | {"snapshot": cause, "beside": attempt.shares_device})
