"""Which job goes to which device, and why the others wait. Pure: it reads and writes nothing."""

from dataclasses import dataclass, field, replace

from pydantic import BaseModel

from nodeagent.protocol.units import mib


class Needs(BaseModel):
    gpu_mib: int = 0  # on a GPU
    cpu_mib: int = 0  # of RAM, when it runs on a CPU
    ram_mib: int = 0  # of RAM, beside a GPU
    disk_mib: int = 0
    machine: str = ""
    gpu_only: bool = False
    began_on_gpu: bool = False
    allow_cpu: bool = False  # the owner's word, which outweighs the two above

    @property
    def wants_gpu(self) -> bool:
        return (self.gpu_only or self.began_on_gpu) and not self.allow_cpu


@dataclass(frozen=True)
class Waiting:
    job: int
    owner: int
    needs: Needs
    priority: int = 0
    troubled_on: frozenset[int] = frozenset()  # machines where it crashed or ran short


@dataclass(frozen=True)
class Slot:
    """A device that its owner offers. Memory is what is left above the amount that must stay free."""

    device: int
    gpu: bool
    free_mib: int
    total_mib: int
    busy: bool = False


@dataclass(frozen=True)
class Host:
    machine: int
    owner: int
    name: str
    ram_free_mib: int
    disk_free_mib: int
    slots: tuple[Slot, ...]
    away: str = ""  # "offline", "paused" and the like


@dataclass
class Plan:
    placed: dict[int, int] = field(default_factory=dict)  # job to device
    # Job to a sentence, with "busy" when a machine will do once it is free, and else "no_machine".
    waiting: dict[int, tuple[str, str]] = field(default_factory=dict)


def place(jobs: list[Waiting], hosts: list[Host]) -> Plan:
    plan, by_id = Plan(), {host.machine: host for host in hosts}
    for job in sorted(jobs, key=lambda job: (-job.priority, job.job)):
        own = [
            host
            for host in by_id.values()
            if host.owner == job.owner and job.needs.machine in ("", host.name)
        ]
        fitting = [(host, slot) for host in own for slot in host.slots if not obstacle(job.needs, host, slot)]
        if not fitting:
            plan.waiting[job.job] = explain(job.needs, own)
            continue
        # A GPU before a CPU, then a machine that has not let this job down, then the most room.
        host, slot = max(
            fitting, key=lambda f: (f[1].gpu, f[0].machine not in job.troubled_on, f[1].free_mib)
        )
        plan.placed[job.job] = slot.device
        by_id[host.machine] = replace(
            host,
            ram_free_mib=host.ram_free_mib - (job.needs.ram_mib if slot.gpu else job.needs.cpu_mib),
            disk_free_mib=host.disk_free_mib - job.needs.disk_mib,
            slots=tuple(replace(each, busy=True) if each is slot else each for each in host.slots),
        )
    return plan


BUSY = "{host} is busy"


def obstacle(needs: Needs, host: Host, slot: Slot) -> str:
    """What keeps a job off this device, or nothing."""
    if host.away:
        return f"{host.name} is {host.away}"
    if needs.wants_gpu and not slot.gpu:
        return f"{'needs' if needs.gpu_only else 'began on'} a GPU; {host.name} offers a CPU"
    what, wanted = ("GPU memory", needs.gpu_mib) if slot.gpu else ("RAM", needs.cpu_mib)
    if slot.busy:
        if wanted > slot.total_mib:
            return f"needs {mib(wanted)} of {what}; {host.name} has {mib(slot.total_mib)} in all"
        return BUSY.format(host=host.name)
    for name, amount, free in (
        (what, wanted, slot.free_mib),
        ("RAM", needs.ram_mib if slot.gpu else needs.cpu_mib, host.ram_free_mib),
        ("disk space", needs.disk_mib, host.disk_free_mib),
    ):
        if amount > free:
            return f"needs {mib(amount)} of {name}; {host.name} has {mib(max(free, 0))} free"
    return ""


def explain(needs: Needs, hosts: list[Host]) -> tuple[str, str]:
    if not hosts:
        missing = f"No machine is named {needs.machine}" if needs.machine else "No machine has joined yet"
        return "no_machine", f"{missing}."
    reasons, busy = [], any(host.away in ("joining", "updating") for host in hosts)
    for host in sorted(hosts, key=lambda host: bool(host.away)):
        best_first = sorted(host.slots, key=lambda slot: (slot.gpu, slot.free_mib), reverse=True)
        own = [obstacle(needs, host, slot) for slot in best_first]
        if BUSY.format(host=host.name) in own:
            busy, own = True, [BUSY.format(host=host.name)]
        reasons.append(
            own[0] if own else f"{host.name} {f'is {host.away}' if host.away else 'offers no device'}"
        )
    more = f", and {len(reasons) - 3} more cannot take it" if len(reasons) > 3 else ""
    return "busy" if busy else "no_machine", f"Waiting for a machine: {' · '.join(reasons[:3])}{more}."
