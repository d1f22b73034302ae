"""Machines as one viewer may see them. Sharing shows a machine's devices to everyone, and nobody's jobs."""

from collections.abc import Iterable
from dataclasses import dataclass

from machines.jobs import costs
from machines.models import Attempt, Device, Job, Machine
from webapp.accounts.models import User


@dataclass(frozen=True)
class Work:
    title: str
    url: str = ""


@dataclass(frozen=True)
class Listed:
    machine: Machine
    viewer: User
    cost: float | None
    guests: list[Attempt]

    @property
    def managed(self) -> bool:
        """The viewer may see its log, its cost and its insides, and change it."""
        return self.viewer.is_staff or self.machine.owner_id == self.viewer.pk

    @property
    def devices(self) -> list[tuple[Device, Work | None]]:
        return [
            (device, self.work_on(device))
            for device in self.machine.devices.all()
            if self.managed or device.offered
        ]

    def work_on(self, device: Device) -> Work | None:
        """A machine that has gone silent never lets go of its attempt, whose job may be elsewhere by now."""
        if (attempt := device.attempt) and (self.machine.online or attempt.state == Attempt.State.LIVE):
            return work(attempt.job, self.viewer)
        guest = next((each for each in self.guests if device.key in each.devices), None)
        return work(guest.job, self.viewer) if guest else None


def work(job: Job, viewer: User) -> Work:
    if viewer.is_staff or job.owner_id == viewer.pk:
        return Work(job.title, job.url)
    return Work("another owner's job")


def seen_by(viewer: User, machines: Iterable[Machine]) -> list[Listed]:
    found = list(machines)
    spent = costs.of_machines([each for each in found if viewer.is_staff or each.owner_id == viewer.pk])
    guests = Attempt.objects.beside_on(found)
    return [Listed(machine, viewer, spent.get(machine.pk), guests[machine.pk]) for machine in found]
