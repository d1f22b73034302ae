"""Runs placement on the present queue, and carries out what it says."""

from celery import shared_task
from django.utils import timezone

from machines import wake
from machines.fleet import bundle
from machines.jobs import moves
from machines.jobs.placement import Host, Needs, Slot, Waiting, place
from machines.models import Job, Machine


@shared_task
def place_jobs() -> None:
    queued = {
        job.pk: job for job in Job.objects.filter(state="queued", ready=True).prefetch_related("attempts")
    }
    if not queued:
        return
    owners = {job.owner_id for job in queued.values()}
    machines = list(Machine.objects.active().filter(owner__in=owners).prefetch_related("devices"))
    plan = place([as_waiting(job) for job in queued.values()], [as_host(machine) for machine in machines])

    devices = {device.pk: device for machine in machines for device in machine.devices.all()}
    for pk, device in plan.placed.items():
        moves.start(pk, devices[device], timezone.now())
    for pk, (cause, reason) in plan.waiting.items():
        job = queued[pk]
        if job.reason != reason and Job.objects.filter(pk=pk, state="queued").update(
            cause=cause, reason=reason
        ):
            wake.job(pk)
            wake.owner(job.owner_id)


def as_waiting(job: Job) -> Waiting:
    troubled = [a for a in job.attempts.all() if a.outcome == "crashed" or a.cause in ("disk", "memory")]
    return Waiting(
        job.pk, job.owner_id, Needs(**job.needs), job.priority, frozenset(a.machine_id for a in troubled)
    )


def as_host(machine: Machine) -> Host:
    away = "" if machine.state in ("idle", "busy") else machine.state
    if not away and machine.agent != bundle.current().sha256:
        away = "updating"
    slots = tuple(
        Slot(d.pk, d.is_gpu, d.free_mib - d.keep_free_mib, d.total_mib - d.keep_free_mib, bool(d.attempt_id))
        for d in machine.devices.all()
        if d.offered
    )
    return Host(
        machine=machine.pk,
        owner=machine.owner_id,
        name=machine.name,
        ram_free_mib=machine.stock.ram_free_mib,
        disk_free_mib=machine.stock.disk_free_mib,
        slots=slots,
        away=away or ("leaving" if machine.leaving else ""),
    )
