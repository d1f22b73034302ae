"""Machines and jobs from the database, as placement sees them."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from django.db.models import Max, Prefetch, Q
from django.utils import timezone

from machines.fleet import bundle
from machines.jobs import limits
from machines.jobs.placement import Guest, Host, Slot, Waiting
from machines.models import Attempt, Device, Job, Machine
from machines.needs import Terms

AWAY = {"idle": "", "busy": "", "failed": "not set up", "expired": "past its time limit"}


def as_waiting(job: Job, terms: Terms) -> Waiting:
    troubled = [a for a in job.attempts.all() if a.outcome == "crashed" or a.cause in ("disk", "memory")]
    avoided = frozenset(attempt.machine_id for attempt in troubled)
    return Waiting(job.pk, job.owner_id, job.needs, job.priority, avoided, terms)


def usable_by(owners: Iterable[int]) -> list[Host]:
    machines = Machine.objects.active().listed().filter(Q(owner__in=owners) | Q(shared=True))
    devices = Prefetch("devices", Device.objects.select_related("attempt__job"))
    users = defaultdict(list)
    uses = Attempt.objects.filter(machine__in=machines.filter(shared=True)).values_list(
        "machine", "job__owner"
    )
    for machine, owner, _ in uses.annotate(last=Max("pk")).order_by("last"):
        users[machine].append(owner)
    guests = Attempt.objects.beside_on(machines)
    found = machines.select_related("owner").prefetch_related(devices)
    return [as_host(each, users[each.pk], guests[each.pk]) for each in found]


def as_host(machine: Machine, users: list[int], guests: Sequence[Attempt] = ()) -> Host:
    away = AWAY.get(machine.state, machine.state)
    if not away and machine.agent != bundle.current().sha256:
        away = "updating"
    if not away and limits.too_late_for(machine, timezone.now()):
        away = "near its time limit"
    return Host(
        machine=machine.pk,
        owner=machine.owner_id,
        name=machine.name,
        ram_free_mib=machine.stock.ram_free_mib,
        disk_free_mib=machine.stock.disk_free_mib,
        slots=tuple(as_slot(device, machine, guests) for device in machine.devices.all() if device.offered),
        away=away or ("leaving" if machine.leaving else ""),
        programs=tuple(machine.stock.programs),
        priced=machine.price is not None,
        trusted=machine.trusted,
        shared_as=f"{machine.owner}/{machine.name}" if machine.shared else "",
        launched_for=machine.launched_for or 0,
        users=tuple(users),
    )


def as_slot(device: Device, machine: Machine, guests: Sequence[Attempt]) -> Slot:
    job = device.attempt.job if device.attempt else None
    precision = machine.stock.precisions.get(device.key, "fp16")  # an older agent does not say
    beside = [each.job for each in guests if device.key in each.devices]
    return Slot(
        device=device.pk,
        gpu=device.is_gpu,
        free_mib=device.free_mib - device.keep_free_mib,
        total_mib=device.total_mib - device.keep_free_mib,
        busy=bool(job),
        yielder=job.pk if job and job.needs.yields else None,
        brief=bool(job and (job.needs.prefers_cpu or job.state != Job.State.RUNNING)),
        precision=precision,
        busy_mib=job.needs.mib_on(device.is_gpu, precision) if job else 0,
        guests=tuple(
            Guest(each.pk, each.needs.beside, each.needs.mib_on(device.is_gpu, precision), each.needs.yields)
            for each in beside
        ),
    )
