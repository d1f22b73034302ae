"""Commits many machines' routine messages together, with a few statements in all.

Routine is a batch of events for a live attempt, or a heartbeat that changes only free memory and leases.
Anything else gets no reply here, and goes to `presence` alone. So does a message whose rows are locked:
nothing here waits for a lock, so one busy job holds up no other, and no order of locks can be wrong.
"""

import time
from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from django.conf import settings
from django.db import transaction
from django.db.models import F

from machines import bulk, wake
from machines.fleet import presence
from machines.fleet.presence import Connection
from machines.jobs import events, transitions
from machines.jobs.attempts import lease_end
from machines.models import Attempt, Device, Machine
from nodeagent.protocol.messages import Ack, Events, Heartbeat, Orders

Heard = tuple[Connection, Heartbeat | Events]
UNLESS_BUSY: dict[str, Any] = {"skip_locked": True, "no_key": True}
last_woken: dict[str, float] = {}


@transaction.atomic
def commit(heard: Sequence[Heard], now: datetime) -> list[Ack | Orders | None]:
    batches = [(sender, message) for sender, message in heard if isinstance(message, Events)]
    beats = [(sender, message) for sender, message in heard if isinstance(message, Heartbeat)]
    acks = iter(take_events(batches, now) if batches else [])
    orders = iter(take_heartbeats(beats, now) if beats else [])
    return [next(acks) if isinstance(message, Events) else next(orders) for _, message in heard]


def take_events(batches: list[tuple[Connection, Events]], now: datetime) -> list[Ack | None]:
    named = Attempt.objects.filter(
        pk__in=[batch.attempt for _, batch in batches],
        machine__revoked_at=None,
        machine__owner__is_active=True,
    )
    named = named.select_related("job").only("state", *events.FIELDS_NEEDED).order_by()
    held = named.annotate(digest=F("machine__digest"), instance=F("machine__instance"))
    attempts: dict[int, Any] = {
        each.pk: each for each in held.select_for_update(of=("self", "job"), **UNLESS_BUSY)
    }
    entries, renewed = events.Entries(), []
    acks: list[Ack | None] = []
    for sender, batch in batches:
        attempt = attempts.get(batch.attempt)
        if attempt and attempt.state == transitions.LIVE and sender.is_of(attempt.digest, attempt.instance):
            entries.add(attempt, batch.first, batch.events)
            renewed.append(attempt.pk)
            sender.job = attempt.job_id
            acks.append(Ack(attempt=attempt.pk, stored=attempt.events_count))
        else:
            acks.append(None)
    entries.save()
    renew(renewed, now)
    return acks


def take_heartbeats(beats: list[tuple[Connection, Heartbeat]], now: datetime) -> list[Orders | None]:
    named = Machine.objects.active().filter(digest__in=[sender.digest for sender, _ in beats]).order_by()
    machines = {each.digest: each for each in named.select_for_update(of=("self",), **UNLESS_BUSY)}
    devices, attempts = defaultdict(list), defaultdict(list)
    for device in Device.objects.filter(machine__in=machines.values()):
        devices[device.machine_id].append(device)
    for attempt in (
        Attempt.objects.filter(machine__in=machines.values())
        .exclude(state=transitions.ENDED)
        .select_related("job")
    ):
        attempts[attempt.machine_id].append(attempt)

    seen, renewed = [], []
    orders: list[Orders | None] = []
    for sender, beat in beats:
        machine = machines.pop(sender.digest, None)
        if machine and is_routine(sender, beat, machine, devices[machine.pk], attempts[machine.pk]):
            presence.note_heartbeat(machine, beat, now)
            for device, found in zip(devices[machine.pk], beat.inventory.devices, strict=True):
                device.free_mib = found.free_mib
            seen.append(machine)
            renewed += [attempt.pk for attempt in attempts[machine.pk] if attempt.pk in beat.held]
            orders.append(sender.orders_for(machine, attempts[machine.pk]))
        else:
            orders.append(None)
    bulk.update(Machine, ["seen_at", "beat", "inventory"], seen)
    bulk.update(Device, ["free_mib"], [device for machine in seen for device in devices[machine.pk]])
    renew(renewed, now)
    wake_now_and_then(seen)
    return orders


def is_routine(
    sender: Connection, beat: Heartbeat, machine: Machine, devices: list[Device], unended: list[Attempt]
) -> bool:
    live = {attempt.pk for attempt in unended if attempt.state == transitions.LIVE}
    return (
        (machine.connection, machine.instance, machine.agent, machine.leaving)
        == (sender.uid, beat.instance, beat.agent, beat.leaving)
        and sender.instance == beat.instance
        and beat.beat > machine.beat
        and not beat.log
        and [(d.key, d.name, d.total_mib) for d in devices]
        == [(d.key, d.name, d.total_mib) for d in beat.inventory.devices]
        and len(live) == len(unended)
        and all(device.attempt_id in {None, *live, *beat.held} for device in devices)
    )


def renew(attempts: list[int], now: datetime) -> None:
    free = Attempt.objects.filter(pk__in=attempts, state=transitions.LIVE).select_for_update(**UNLESS_BUSY)
    Attempt.objects.filter(pk__in=free.values("pk")).update(seen_at=now, expires_at=lease_end(now))


def wake_now_and_then(machines: list[Machine]) -> None:
    """Pages show memory and progress, but must not be drawn again for each of a hundred machines."""
    now, groups = time.monotonic(), {wake.group("owner", machine.owner_id) for machine in machines}
    groups |= {wake.SHARED for machine in machines if machine.shared}
    since = now - 0.9 * settings.HEARTBEAT_SECONDS
    due = [name for name in [*groups, wake.STAFF] if groups and last_woken.get(name, since) <= since]
    last_woken.update(dict.fromkeys(due, now))
    wake.send(due)
