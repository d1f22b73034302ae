"""Which job goes to which devices, and why the others wait. Pure: it reads and writes nothing."""

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property

from pydantic import BaseModel

from nodeagent.protocol.units import mib


class Needs(BaseModel):
    gpu_mib: int = 0  # on each GPU
    cpu_mib: int = 0  # of RAM, when it runs on a CPU
    ram_mib: int = 0  # of RAM, beside each GPU
    disk_mib: int = 0
    gpus: int = 1  # more than one are all in one machine
    programs: list[str] = []
    machine: str = ""  # NAME, or OWNER/NAME for one that is shared
    own_machine: bool = False  # it reads a folder on the machine, which is for the machine's owner alone
    launch: str = ""  # PLATFORM:GPU, where the hub starts a machine while this job waits for one
    launch_for: int = 0  # the job whose launched machine, and cost cap, this one shares
    gpu_only: bool = False
    began_on_gpu: bool = False
    allow_cpu: bool = False  # the owner's word, which outweighs the two above
    prefers_cpu: bool = False  # a GPU would only stand idle
    yields: bool = False  # it is stopped when other work waits for its device

    @property
    def wants_gpu(self) -> bool:
        return self.gpus > 1 or ((self.gpu_only or self.began_on_gpu) and not self.allow_cpu)


@dataclass(frozen=True)
class Waiting:
    job: int
    owner: int
    needs: Needs
    priority: int = 0
    troubled_on: frozenset[int] = frozenset()  # machines where it crashed or ran short
    capped: bool = False  # its cost is, so it needs a machine with a price

    @cached_property
    def kind(self) -> object:
        """Equal for jobs that every machine treats alike, so that a long queue is explained once."""
        return self.owner, self.capped, self.needs.model_dump_json(), self.needs.launch and self.job


@dataclass(frozen=True)
class Slot:
    """A device that its owner offers. Memory is what is left above the amount that must stay free."""

    device: int
    gpu: bool
    free_mib: int
    total_mib: int
    busy: bool = False
    yielder: int | None = None  # the job on it, if that gives way
    brief: bool = False  # what is on it has ended, or is an export or its proof


@dataclass(frozen=True)
class Host:
    machine: int
    owner: int
    name: str
    ram_free_mib: int
    disk_free_mib: int
    slots: tuple[Slot, ...]
    away: str = ""  # "offline", "paused" and the like
    programs: tuple[str, ...] = ()
    priced: bool = False
    shared_as: str = ""  # OWNER/NAME, if it takes everyone's jobs
    launched_for: int = 0  # the job that pays for it, and whose followers alone it takes
    users: tuple[int, ...] = ()  # the owners whose jobs it has run, the most recent last

    @property
    def has_room(self) -> bool:
        return not self.away and not all(slot.busy for slot in self.slots)

    def takes(self, job: Waiting) -> bool:
        if self.launched_for not in (0, job.needs.launch_for or job.job):
            return False
        if self.owner == job.owner:
            return job.needs.machine in ("", self.name, self.shared_as)
        return (
            bool(self.shared_as) and not job.needs.own_machine and job.needs.machine in ("", self.shared_as)
        )

    def recency(self, owner: int) -> int:
        return self.users.index(owner) if owner in self.users else -1


@dataclass
class Plan:
    placed: dict[int, list[int]] = field(default_factory=dict)  # job to devices
    # Job to a sentence, with "busy" when a machine will do once it is free, and else "no_machine".
    waiting: dict[int, tuple[str, str]] = field(default_factory=dict)
    displaced: set[int] = field(default_factory=set)  # jobs that must give way


def place(jobs: list[Waiting], hosts: list[Host]) -> Plan:
    plan, by_id = Plan(), {host.machine: host for host in hosts}
    queue = sorted(jobs, key=lambda job: (-job.priority, job.job))
    free = {host.machine: host for host in hosts if host.has_room}
    before = None
    while before != len(queue):  # a job that was not next on a shared machine may be by now
        before = len(queue)
        for job in list(queue):
            if chosen := choose(job, [host for host in free.values() if host.takes(job)], queue):
                host = by_id[chosen[0].machine] = free[chosen[0].machine] = occupy(job, *chosen)
                plan.placed[job.job] = [slot.device for slot in chosen[1]]
                queue.remove(job)
                if not host.has_room:
                    del free[host.machine]
    account_for(queue, list(by_id.values()), plan)
    return plan


def account_for(queue: list[Waiting], hosts: list[Host], plan: Plan) -> None:
    """Says why each job waits, and what must give way to it."""
    positions = queue_positions(queue, [host for host in hosts if host.shared_as])
    yielding = [host for host in hosts if any(slot.yielder for slot in host.slots)]
    explained: dict[object, tuple[str, str]] = {}
    for job in queue:
        if job.kind not in explained:
            explained[job.kind] = explain(job, [host for host in hosts if host.takes(job)])
        cause, reason = explained[job.kind]
        if job.job in positions:
            reason += " It is number {} of {} in the queue.".format(*positions[job.job])
        plan.waiting[job.job] = cause, reason
        plan.displaced |= to_displace(job, [host for host in yielding if host.takes(job)], plan.displaced)


def choose(job: Waiting, hosts: list[Host], queue: list[Waiting]) -> tuple[Host, list[Slot]] | None:
    fitting = [(host, slots) for host in hosts if (slots := room(job, host))]

    def merit(fit: tuple[Host, list[Slot]]) -> tuple[bool, bool, bool, int]:
        host, slot = fit[0], fit[1][-1]
        suits, trusted = slot.gpu != job.needs.prefers_cpu, host.machine not in job.troubled_on
        return suits, trusted, host.owner == job.owner, slot.free_mib

    best_first = sorted(fitting, key=merit, reverse=True)
    return next((fit for fit in best_first if has_turn(job, fit[0], queue)), None)


def room(job: Waiting, host: Host) -> list[Slot]:
    """The devices that the job would get on this machine now, if it has enough."""
    free = [slot for slot in host.slots if not slot.busy and not obstacle(job, host, slot)]
    free.sort(key=lambda slot: (slot.gpu != job.needs.prefers_cpu, slot.free_mib), reverse=True)
    return free[: job.needs.gpus] if len(free) >= job.needs.gpus else []


def has_turn(job: Waiting, host: Host, queue: list[Waiting]) -> bool:
    """A shared machine serves whoever used it least recently."""
    return not host.shared_as or not any(
        host.recency(other.owner) < host.recency(job.owner)
        and other.needs.yields <= job.needs.yields
        and host.takes(other)
        and room(other, host)
        for other in queue
    )


def occupy(job: Waiting, host: Host, slots: list[Slot]) -> Host:
    return replace(
        host,
        ram_free_mib=host.ram_free_mib - ram_mib(job.needs, slots[0]),
        disk_free_mib=host.disk_free_mib - job.needs.disk_mib,
        slots=tuple(replace(each, busy=True) if each in slots else each for each in host.slots),
        users=(*(owner for owner in host.users if owner != job.owner), job.owner),
    )


def ram_mib(needs: Needs, slot: Slot) -> int:
    return needs.ram_mib * needs.gpus if slot.gpu else needs.cpu_mib


def queue_positions(queue: list[Waiting], shared: list[Host]) -> dict[int, tuple[int, int]]:
    """Each job's best position at a busy shared machine, where owners take turns, and that line's length."""
    positions: dict[int, tuple[int, int]] = {}
    kinds = {job.kind: job for job in queue}
    for host in shared:
        busy = BUSY.format(host=host.name)
        served = {kind for kind, job in kinds.items() if host.takes(job) and why_not(job, host) == busy}
        turns: Counter[int] = Counter()
        line = []
        for job in queue:
            if job.kind in served:
                turns[job.owner] += 1
                line.append((turns[job.owner], host.recency(job.owner), -job.priority, job.job))
        for position, (*_, number) in enumerate(sorted(line), 1):
            positions[number] = min((position, len(line)), positions.get(number, (position, len(line))))
    return positions


def to_displace(job: Waiting, hosts: list[Host], already: set[int]) -> set[int]:
    for host in [] if job.needs.yields else hosts:
        usable = [
            slot for slot in host.slots if obstacle(job, host, slot) in ("", BUSY.format(host=host.name))
        ]
        yielders = [slot.yielder for slot in usable if slot.yielder and slot.yielder not in already]
        lacking = job.needs.gpus - sum(not slot.busy for slot in usable)
        if 0 < lacking <= len(yielders):
            return set(yielders[:lacking])
    return set()


BUSY = "{host} is busy"


def obstacle(job: Waiting, host: Host, slot: Slot) -> str:
    """What keeps a job off this device, or nothing."""
    needs = job.needs
    if host.away:
        return f"{host.name} is {host.away}"
    if needs.wants_gpu and not slot.gpu:
        return (
            f"{'needs' if needs.gpu_only or needs.gpus > 1 else 'began on'} a GPU; {host.name} offers a CPU"
        )
    if needs.launch and not (slot.gpu or host.launched_for or needs.allow_cpu):
        return f"launches a GPU; {host.name} offers a CPU"
    if lacking := [program for program in needs.programs if program not in host.programs]:
        return f"needs {lacking[0]}; {host.name} does not have it"
    if job.capped and not host.priced:
        return f"has a cost cap; {host.name} has no price"
    what, wanted = ("GPU memory", needs.gpu_mib) if slot.gpu else ("RAM", needs.cpu_mib)
    if slot.busy:
        if wanted > slot.total_mib:
            return f"needs {mib(wanted)} of {what}; {host.name} has {mib(slot.total_mib)} in all"
        return BUSY.format(host=host.name)
    for name, amount, free in (
        (what, wanted, slot.free_mib),
        ("RAM", ram_mib(needs, slot), host.ram_free_mib),
        ("disk space", needs.disk_mib, host.disk_free_mib),
    ):
        if amount > free:
            return f"needs {mib(amount)} of {name}; {host.name} has {mib(max(free, 0))} free"
    return ""


def why_not(job: Waiting, host: Host) -> str:
    if not host.slots:
        return f"{host.name} {f'is {host.away}' if host.away else 'offers no device'}"
    busy, cards = BUSY.format(host=host.name), sum(slot.gpu for slot in host.slots)
    if not host.away and 0 < cards < job.needs.gpus:
        return f"needs {job.needs.gpus} GPUs; {host.name} offers {cards}"
    best_first = sorted(host.slots, key=lambda slot: (slot.gpu, slot.free_mib), reverse=True)
    obstacles = [obstacle(job, host, slot) for slot in best_first]
    lasting = [each for each in obstacles if each not in ("", busy)]
    return busy if len(obstacles) - len(lasting) >= job.needs.gpus else lasting[0]


def explain(job: Waiting, hosts: list[Host]) -> tuple[str, str]:
    if not hosts:
        named = job.needs.machine
        return "no_machine", f"No machine is named {named}." if named else "No machine has joined yet."
    reasons = {host.machine: why_not(job, host) for host in sorted(hosts, key=lambda host: bool(host.away))}
    busy = any(
        host.away in ("joining", "updating") or reasons[host.machine] == BUSY.format(host=host.name)
        for host in hosts
    )
    more = f", and {len(hosts) - 3} more cannot take it" if len(hosts) > 3 else ""
    listed = " · ".join(list(reasons.values())[:3])
    return "busy" if busy else "no_machine", f"Waiting for a machine: {listed}{more}."
