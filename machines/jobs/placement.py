"""Which job goes to which devices, and why the others wait. Pure: it reads and writes nothing."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

from machines.needs import Needs, Terms
from nodeagent.protocol.specs import Precision
from nodeagent.protocol.units import mib


@dataclass(frozen=True)
class Waiting:
    """A queued job on one set of terms. One that several await is in the queue once for each."""

    job: int
    owner: int
    needs: Needs
    priority: int = 0
    troubled_on: frozenset[int] = frozenset()  # machines where it crashed or ran short
    terms: Terms = field(default_factory=Terms)

    @property
    def wants_gpu(self) -> bool:
        began = self.needs.began_on_gpu or self.terms.began_on_gpu
        return self.needs.gpus > 1 or ((self.needs.gpu_only or began) and not self.terms.allow_cpu)

    @cached_property
    def kind(self) -> object:
        """Equal for jobs that every machine treats alike, so that a long queue is explained once."""
        return (
            self.owner,
            replace(self.terms, payer=0, cap=self.terms.cap and 1),
            self.needs.model_dump_json(),
        )


@dataclass(frozen=True)
class Guest:
    """A job that runs beside whatever else is on its device."""

    job: int
    word: str
    mib: int
    yields: bool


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
    precision: Precision = "bf16"  # what it computes in, when it is left to choose
    busy_mib: int = 0  # what the job on it needs
    guests: tuple[Guest, ...] = ()

    @property
    def room_mib(self) -> int:
        """Those who are on it may not have taken their memory yet."""
        promised = self.busy_mib + sum(guest.mib for guest in self.guests)
        return min(self.free_mib, self.total_mib - promised) if promised else self.free_mib

    @property
    def yielding(self) -> tuple[Guest, ...]:
        return tuple(guest for guest in self.guests if guest.yields)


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
    trusted: bool = False
    shared_as: str = ""  # OWNER/NAME, if it takes everyone's jobs
    launched_for: int = 0  # the job that pays for it, and whose followers alone it takes
    users: tuple[int, ...] = ()  # the owners whose jobs it has run, the most recent last

    @property
    def has_room(self) -> bool:
        return not self.away and not all(slot.busy for slot in self.slots)

    def takes(self, job: Waiting) -> bool:
        if self.launched_for not in (0, job.terms.launched_for):
            return False
        if job.terms.proven and self.machine not in job.terms.proven:
            return False
        if self.owner == job.owner:
            return job.terms.machine in ("", self.name, self.shared_as)
        is_open = self.shared_as and not (job.needs.own_machine or job.needs.private)
        return bool(is_open) and job.terms.machine in ("", self.shared_as)

    def without(self, slot: Slot, guests: tuple[Guest, ...]) -> tuple["Host", Slot]:
        """As it will be once these have left that device."""
        freed, staying = sum(guest.mib for guest in guests), tuple(g for g in slot.guests if g not in guests)
        after = replace(slot, guests=staying, free_mib=min(slot.free_mib + freed, slot.total_mib))
        slots = tuple(after if each == slot else each for each in self.slots)
        return replace(self, slots=slots, ram_free_mib=self.ram_free_mib + freed * (not slot.gpu)), after

    def recency(self, owner: int) -> int:
        return self.users.index(owner) if owner in self.users else -1


@dataclass
class Plan:
    placed: dict[int, list[int]] = field(default_factory=dict)  # job to devices
    terms: dict[int, Terms] = field(default_factory=dict)  # on which each of those is placed
    # Job to a sentence, with "busy" when a machine will do once it is free, and else "no_machine".
    waiting: dict[int, tuple[str, str]] = field(default_factory=dict)
    displaced: set[int] = field(default_factory=set)  # jobs that must give way


def place(jobs: list[Waiting], hosts: list[Host], opening: str = "Waiting for a machine") -> Plan:
    """`opening` begins the sentence that lists what keeps a job waiting."""
    plan, by_id = Plan(), {host.machine: host for host in hosts}
    launched = {host.launched_for for host in hosts}
    # Of those who await one job, a payer without a cap goes first: it cannot be stopped halfway.
    queue = sorted(jobs, key=lambda job: (-job.priority, job.job, job.terms.cap is not None))
    queue = [narrowed(job, by_id, launched) for job in queue]
    sharing = any(job.needs.beside for job in jobs)
    free = {host.machine: host for host in hosts if host.has_room or sharing}
    before = None
    while before != len(queue):  # a job that was not next on a shared machine may be by now
        before = len(queue)
        for job in queue:
            if job.job not in plan.placed and (chosen := choose(job, takers(job, free.values()), queue)):
                host = by_id[chosen[0].machine] = free[chosen[0].machine] = occupy(job, *chosen)
                plan.placed[job.job], plan.terms[job.job] = [slot.device for slot in chosen[1]], job.terms
                queue = [other for other in queue if other.job != job.job]
                if not (host.has_room or sharing):
                    del free[host.machine]
    account_for(queue, list(by_id.values()), plan, opening)
    return plan


def narrowed(job: Waiting, hosts: dict[int, Host], launched: set[int]) -> Waiting:
    """Drops the terms that name no machine of use. If no proven one will do, another may have the files."""
    proven = takers(job, (hosts[machine] for machine in job.terms.proven & hosts.keys()))
    fit = frozenset(host.machine for host in proven if why_not(job, host).is_busy)
    launched_for = job.terms.launched_for if job.terms.launched_for in launched else 0
    return replace(job, terms=replace(job.terms, proven=fit, launched_for=launched_for))


def takers(job: Waiting, hosts: Iterable[Host]) -> list[Host]:
    return [host for host in hosts if host.takes(job)]


def account_for(queue: list[Waiting], hosts: list[Host], plan: Plan, opening: str) -> None:
    """Says why each job waits, and what must give way to it."""
    positions = queue_positions(queue, [host for host in hosts if host.shared_as])
    yielding = [host for host in hosts if any(slot.yielder or slot.yielding for slot in host.slots)]
    explained: dict[object, tuple[str, str]] = {}
    for number, alternatives in groupby(queue, lambda job: job.job):
        found, displaced = [], set[int]()
        for job in alternatives:
            if job.kind not in explained:
                explained[job.kind] = explain(job, hosts, opening)
            found.append(explained[job.kind])
            displaced = displaced or to_displace(job, takers(job, yielding), plan.displaced)
        cause = "busy" if any(each == "busy" for each, _ in found) else "no_machine"
        reason = " ".join(dict.fromkeys(sentence for each, sentence in found if each == cause))
        if number in positions:
            reason += " It is number {} of {} in the queue.".format(*positions[number])
        plan.waiting[number] = cause, reason
        plan.displaced |= displaced


def choose(job: Waiting, hosts: list[Host], queue: list[Waiting]) -> tuple[Host, list[Slot]] | None:
    fitting = [(host, slots) for host in hosts if (slots := room(job, host))]

    def merit(fit: tuple[Host, list[Slot]]) -> tuple[bool, bool, bool, bool, int]:
        host, slot = fit[0], fit[1][-1]
        suits, trusted = slot.gpu != job.needs.prefers_cpu, host.machine not in job.troubled_on
        return suits, trusted, host.owner == job.owner, not (slot.busy or slot.guests), slot.free_mib

    best_first = sorted(fitting, key=merit, reverse=True)
    return next((fit for fit in best_first if has_turn(job, fit[0], queue)), None)


def room(job: Waiting, host: Host) -> list[Slot]:
    """The devices that the job would get on this machine now, if it has enough."""
    free = [
        slot for slot in host.slots if (job.needs.beside or not slot.busy) and not obstacle(job, host, slot)
    ]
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
    def taken(slot: Slot) -> Slot:
        needs, mib = job.needs, job.needs.mib_on(slot.gpu, slot.precision)
        if needs.beside:
            return replace(slot, guests=(*slot.guests, Guest(job.job, needs.beside, mib, yields=False)))
        return replace(slot, busy=True, busy_mib=mib)

    return replace(
        host,
        ram_free_mib=host.ram_free_mib - ram_mib(job.needs, slots[0]),
        disk_free_mib=host.disk_free_mib - job.needs.disk_mib,
        slots=tuple(taken(each) if each in slots else each for each in host.slots),
        users=(*(owner for owner in host.users if owner != job.owner), job.owner),
    )


def ram_mib(needs: Needs, slot: Slot) -> int:
    return needs.ram_mib * needs.gpus if slot.gpu else needs.cpu_mib


def queue_positions(queue: list[Waiting], shared: list[Host]) -> dict[int, tuple[int, int]]:
    """Each job's best position at a busy shared machine, where owners take turns, and that line's length."""
    positions: dict[int, tuple[int, int]] = {}
    kinds = {job.kind: job for job in queue}
    for host in shared:
        served = {kind for kind, job in kinds.items() if host.takes(job) and why_not(job, host).is_busy}
        turns: Counter[int] = Counter()
        line = []
        for job in {job.job: job for job in queue if job.kind in served}.values():
            turns[job.owner] += 1
            line.append((turns[job.owner], host.recency(job.owner), -job.priority, job.job))
        for position, (*_, number) in enumerate(sorted(line), 1):
            positions[number] = min((position, len(line)), positions.get(number, (position, len(line))))
    return positions


def to_displace(job: Waiting, hosts: list[Host], already: set[int]) -> set[int]:
    for host in hosts:
        usable = (slot for slot in host.slots if not lasting_obstacle(job, host, slot))
        prices = [price for slot in usable if (price := in_the_way(job, host, slot)) is not None]
        cheapest = sorted((price for price in prices if not price & already), key=len)[: job.needs.gpus]
        if len(cheapest) == job.needs.gpus and any(cheapest):
            return set().union(*cheapest)
    return set()


def in_the_way(job: Waiting, host: Host, slot: Slot) -> set[int] | None:
    """The jobs that would have to give this device up. None if they will not."""
    if not obstacle(job, host, slot):
        return set()
    if job.needs.yields and not job.needs.beside:
        return None
    if slot.busy:
        return {slot.yielder} if slot.yielder else None
    return {guest.job for guest in slot.yielding}


class Lack(Enum):
    TURN = auto()  # the device will do once it is free
    GPU_MEMORY = auto()
    OTHER = auto()


class Obstacle(NamedTuple):
    words: str
    lack: Lack = Lack.OTHER

    @property
    def is_busy(self) -> bool:
        return self.lack is Lack.TURN


def obstacle(job: Waiting, host: Host, slot: Slot) -> Obstacle | None:
    """What keeps a job off this device."""
    needs, terms = job.needs, job.terms
    if host.away:
        return Obstacle(f"{host.name} is {host.away}")
    if needs.trusted and not host.trusted:
        return Obstacle(f"needs a machine that staff trust; {host.name} is not one")
    if job.wants_gpu and not slot.gpu:
        asked = f"needs {needs.gpus} GPUs" if needs.gpus > 1 else "needs a GPU" if needs.gpu_only else ""
        return Obstacle(f"{asked or 'began on a GPU'}; {host.name} offers a CPU")
    if terms.launch and not (slot.gpu or host.launched_for or terms.allow_cpu):
        return Obstacle(f"launches a GPU; {host.name} offers a CPU")
    if lacking := [program for program in needs.programs if program not in host.programs]:
        return Obstacle(f"needs {lacking[0]}; {host.name} does not have it")
    if terms.cap is not None and not (host.priced or terms.unpriced_is_free):
        return Obstacle(f"has a cost cap; {host.name} has no price")
    what, wanted, lack = (
        (needs.gpu_memory_words(slot.precision), needs.gpu_mib_on(slot.precision), Lack.GPU_MEMORY)
        if slot.gpu
        else ("RAM", needs.cpu_mib, Lack.OTHER)
    )
    if any(guest.word == needs.beside for guest in slot.guests):
        return Obstacle(f"{host.name} serves it already")
    if slot.busy and wanted > slot.total_mib:
        return Obstacle(f"needs {mib(wanted)} of {what}; {host.name} has {mib(slot.total_mib)} in all", lack)
    if slot.busy and not needs.beside:
        return busy(host)
    for name, amount, free, kind in (
        (what, wanted, slot.room_mib, lack),
        ("RAM", ram_mib(needs, slot), host.ram_free_mib, Lack.OTHER),
        ("disk space", needs.disk_mib, host.disk_free_mib, Lack.OTHER),
    ):
        if amount > free:
            may_displace = slot.yielding and not (needs.yields or needs.beside)
            if slot.busy or (may_displace and not obstacle(job, *host.without(slot, slot.yielding))):
                return busy(host)
            has = f"{mib(max(free, 0))} free{' beside what it serves' * bool(slot.guests)}"
            return Obstacle(f"needs {mib(amount)} of {name}; {host.name} has {has}", kind)
    return None


def busy(host: Host) -> Obstacle:
    return Obstacle(f"{host.name} is busy", Lack.TURN)


def lasting_obstacle(job: Waiting, host: Host, slot: Slot) -> Obstacle | None:
    found = obstacle(job, host, slot)
    return None if found and found.is_busy else found


def why_not(job: Waiting, host: Host) -> Obstacle:
    if not host.slots:
        return Obstacle(f"{host.name} {f'is {host.away}' if host.away else 'offers no device'}")
    if not host.away and 0 < (cards := sum(slot.gpu for slot in host.slots)) < job.needs.gpus:
        return Obstacle(f"needs {job.needs.gpus} GPUs; {host.name} offers {cards}")
    best_first = sorted(host.slots, key=lambda slot: (slot.gpu, slot.free_mib), reverse=True)
    lasting = [found for slot in best_first if (found := lasting_obstacle(job, host, slot))]
    return busy(host) if len(best_first) - len(lasting) >= job.needs.gpus else lasting[0]


def explain(job: Waiting, everywhere: list[Host], opening: str) -> tuple[str, str]:
    if not (hosts := sorted(takers(job, everywhere), key=lambda host: bool(host.away))):
        if job.needs.own_machine and takers(replace(job, needs=Needs()), everywhere):
            return (
                "no_machine",
                "A student that is a folder needs one of your own machines, not a shared one.",
            )
        if job.needs.private and takers(replace(job, needs=Needs()), everywhere):
            return "no_machine", "An app's traffic goes to another owner's machine only if serving names it."
        named = job.terms.machine
        return "no_machine", f"No machine is named {named}." if named else "No machine has joined yet."
    found = [why_not(job, host) for host in hosts]
    will_do = any(each.is_busy for each in found) or any(
        host.away in ("joining", "updating") for host in hosts
    )
    more = f", and {len(hosts) - 3} more cannot take it" if len(hosts) > 3 else ""
    short = [host for host, each in zip(hosts, found, strict=True) if each.lack is Lack.GPU_MEMORY]
    cards = [slot for host in short for slot in host.slots if slot.gpu]
    advice = max((job.needs.advice_for(slot.precision, slot.total_mib) for slot in cards), default="")
    listed = " · ".join(each.words for each in found[:3])
    return "busy" if will_do else "no_machine", f"{opening}: {listed}{more}. {advice}".strip()
