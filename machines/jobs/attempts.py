"""What happens between a job and a machine: an attempt starts, writes, reports, lapses or is lost."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, timedelta
from itertools import takewhile
from typing import Any, get_args

from django.conf import settings
from django.db import transaction

from machines import wake
from machines.jobs import costs, events, metering
from machines.jobs.transitions import (
    ENDED,
    LAPSED,
    LIVE,
    SNAPSHOTS,
    State,
    close,
    close_open_attempt,
    drop_files,
    end_now,
    enter,
    locked,
)
from machines.models import Attempt, Device, Job, JobFile, Machine, StoredFile
from machines.models.typed import leniently
from machines.needs import Terms
from nodeagent.protocol.errors import Refusal
from nodeagent.protocol.messages import ATTEMPT_OVER, FileRef, OwnerCause, Report, Summary

SETBACKS_ALLOWED = 3


@contextmanager
def holding(attempt: Attempt, now: datetime) -> Iterator[Attempt]:
    """Every write from a machine happens in here. It renews the lease, revives it, or is refused."""
    with locked(attempt.job_id) as job:
        attempt = job.attempts.get(pk=attempt.pk)
        if attempt.state == ENDED:
            raise Refusal(f"Attempt {attempt.number} is over. {attempt.reason}", ATTEMPT_OVER)
        if attempt.state == LAPSED:
            attempt.outcome = attempt.cause = attempt.reason = ""
            enter(job, State.RUNNING, "", f"{attempt.machine} is back, and carries on.")
        attempt.state, attempt.seen_at, attempt.expires_at = LIVE, now, lease_end(now)
        attempt.save()
        yield attempt


def lease_end(now: datetime) -> datetime:
    # One sweep short, so that the job is in the queue by the time that the lease's length has passed.
    return now + timedelta(seconds=settings.LEASE_SECONDS - settings.SWEEP_SECONDS)


def start(job_id: int, device_ids: list[int], terms: Terms, sharers: int, now: datetime) -> Attempt | None:
    """Returns nothing if the job, the machine or a device has changed since placement looked. `sharers`
    counts the payer's queued jobs, which may come to run side by side, and so divide what its cap leaves."""
    with transaction.atomic():
        willing = Machine.objects.select_for_update(no_key=True).filter(
            revoked_at=None, paused=False, leaving=False
        )
        machine = willing.filter(pk__in=Device.objects.filter(pk=device_ids[0]).values("machine")).first()
        job = (
            Job.objects.select_for_update(no_key=True)
            .filter(pk=job_id, state=State.QUEUED, ready=True)
            .first()
        )
        beside = bool(job and job.needs.beside)
        free = Device.objects.filter(pk__in=device_ids, **{} if beside else {"attempt": None})
        devices = list(free)
        if not (machine and job and len(devices) == len(device_ids)):
            return None
        if (machine.owner_id != job.owner_id and not machine.shared) or job.needs.trusted > machine.trusted:
            return None
        job.needs.began_on_gpu |= devices[0].is_gpu and not job.needs.prefers_cpu
        payer = terms.payer or job.pk
        part = None if terms.cap is None else costs.unpromised(payer, terms.share * terms.cap, now) / sharers
        attempt = _open(job, machine, devices, now, payer=payer, cost_allowed=part, shares_device=beside)
        if not beside:
            free.update(attempt=attempt)
        wake.machine(machine.pk)
        return attempt


def start_outside(job_id: int, machine: Machine, now: datetime) -> Attempt:
    """An owner's own script begins, or begins again, and takes the place of any earlier run of it."""
    with locked(job_id) as job:
        if job.kind != Job.OUTSIDE or job.state in (State.DONE, State.CANCELLED):
            raise Refusal(f"{job.title} is {job.state}, and no script can carry it on.", 409)
        job.ready = True
        drop_files(job.files.filter(role=JobFile.Role.OUTPUT))  # of an ending that the hub could not take in
        return _open(job, machine, [], now, payer=job.pk)


def _open(job: Job, machine: Machine, devices: list[Device], now: datetime, **fields: Any) -> Attempt:
    close_open_attempt(job, "lost", now)
    attempt = job.attempts.create(
        number=job.attempts.count() + 1,
        machine=machine,
        devices=[device.key for device in devices],
        price=machine.price,
        trusted=machine.trusted,
        started_at=now,
        seen_at=now,
        expires_at=lease_end(now),
        **fields,
    )
    job.latest.phase = None
    using = f" ({', '.join(device.name for device in devices)})" if devices else ""
    enter(job, State.RUNNING, "", f"Attempt {attempt.number} starts on {machine}{using}.")
    return attempt


def finish(attempt: Attempt, report: Report, now: datetime) -> None:
    result = report.result
    with holding(attempt, now) as attempt:
        job, cause, reason = attempt.job, result.cause, events.clean(result.detail)
        if report.events > attempt.events_count:
            raise Refusal("Some of the attempt's events have not arrived yet.", 503)
        if result.outcome == "done":
            if set(result.outputs) != {ref.name for ref in report.files}:
                raise Refusal("The engine's outputs and the uploaded files differ.", 409)
            for ref in report.files:
                JobFile.objects.create(
                    job=job, role=JobFile.Role.OUTPUT, name=ref.name, file=uploaded(attempt, ref)
                )
            job.summary, reason = leniently(Summary, result.summary), f"Done: {job.title}."
        elif result.outcome == "snapshot":
            reason = SNAPSHOTS.get(cause, "{machine} gave the job back.").format(machine=attempt.machine)
        metering.confirm(attempt, now)
        close(attempt, ENDED, result.outcome, cause, reason, now)
        if result.outcome in ("done", "failed"):
            enter(job, State(result.outcome), cause, reason)
        elif result.outcome == "snapshot" and cause in get_args(OwnerCause):
            enter(job, State.STOPPED, cause, reason, job.ended_for or attempt.payer)
        else:
            _give_back(job, attempt, now)


def uploaded(attempt: Attempt, ref: FileRef) -> StoredFile:
    if file := attempt.uploads.filter(pk=ref.id, state=StoredFile.State.STORED, sha256=ref.sha256).first():
        return file
    raise Refusal(f"The hub does not have {ref.name} with that SHA-256.", 409)


def lapse(attempt: Attempt, now: datetime) -> None:
    with locked(attempt.job_id) as job:
        if expired := job.attempts.filter(pk=attempt.pk, state=LIVE, expires_at__lte=now).first():
            close(expired, LAPSED, "lost", "silent", f"{expired.machine} went silent.", now)
            _give_back(job, expired, now)


def lose(attempt: Attempt, cause: str, reason: str, now: datetime) -> None:
    """For an attempt that is known not to come back."""
    with locked(attempt.job_id) as job:
        attempt = job.attempts.get(pk=attempt.pk)
        if attempt.state == LAPSED:
            close_open_attempt(job, "lost", now)
        elif attempt.state == LIVE:
            close(attempt, ENDED, "lost", cause, reason, now)
            _give_back(job, attempt, now)


def cut_off(attempt: Attempt, now: datetime) -> bool:
    """For an attempt that has spent its part of a cap while its snapshot was still under way."""
    return end_now(attempt.job_id, State.STOPPED, "cost", SNAPSHOTS["cost"], now, attempt.payer)


def _give_back(job: Job, attempt: Attempt, now: datetime) -> None:
    """Puts a job back in the queue, unless it was asked to stop, has no time left, or gets nowhere."""
    left = {"deadline": job.seconds_left(now), "cost": attempt.cost_left(now)}
    spent = next((cause for cause, amount in left.items() if amount is not None and amount <= 0), "")
    if cause := job.stop_cause or spent:
        events.note(job, "state", attempt.reason)
        close_open_attempt(job, "lost", now)
        enter(job, State.STOPPED, cause, SNAPSHOTS[cause], job.ended_for or attempt.payer)
    elif job.kind == Job.OUTSIDE:
        ending = State.FAILED if attempt.outcome == "crashed" else State.STOPPED
        enter(job, State.RUNNING if attempt.state == LAPSED else ending, attempt.cause, attempt.reason)
    elif _setbacks(job) >= SETBACKS_ALLOWED:
        close_open_attempt(job, "lost", now)
        reason = f"{SETBACKS_ALLOWED} attempts in a row ended without progress. The last: {attempt.reason}"
        enter(job, State.FAILED, attempt.cause, reason)
    else:
        enter(job, State.QUEUED, "", f"{attempt.reason}\nThe job is back in the queue.")


def _setbacks(job: Job) -> int:
    """Attempts that went wrong since a checkpoint was last stored. Being sent away is no fault."""
    newest_first = job.attempts.filter(number__gte=job.first_attempt).order_by("-number")
    return sum(
        attempt.outcome == "crashed" or attempt.cause in ("silent", "rejoined", "restart", "disk", "memory")
        for attempt in takewhile(lambda attempt: not attempt.progressed, newest_first)
    )
