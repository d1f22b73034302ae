"""The node agent: makes the hub's orders true, and decides when this machine leaves."""

import math
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable
from enum import Enum
from pathlib import Path

from nodeagent import resources
from nodeagent.attempt import Attempt
from nodeagent.client import Client
from nodeagent.protocol.events import Piece
from nodeagent.protocol.folder import JobFolder
from nodeagent.protocol.messages import Ack, Ask, Heartbeat, Inventory, Orders, Said

KEEP_OUTPUTS_SECONDS = 3600  # how long a rented machine waits for a hub that lacks its outputs
PARTING_SECONDS = 20  # how long a machine that is leaving waits for a hub that does not answer
LAST_SECONDS = 120  # before its time limit, for a snapshot that the hub has not asked for by then


class Exit(Enum):
    SIGNAL = "Stopped."
    IDLE = "Nothing to do, so this machine leaves."
    TIME_LIMIT = "This machine has reached its time limit, so it leaves."
    UPDATE = "The hub has changed, so the agent updates itself."
    DISMISSED = "The hub has dismissed this machine."


class Agent:
    def __init__(
        self,
        client: Client,
        home: Path,
        tested: Inventory,
        code: str,
        idle_seconds: float | None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.client, self.home, self.tested, self.code = client, home, tested, code
        self.idle_seconds, self.clock = idle_seconds, clock
        self.heartbeat_seconds = 5.0
        self.changed = threading.Event()  # the hub should hear from us before the next beat is due
        self.log: deque[str] = deque(maxlen=40)
        self.signalled = False
        self.dismissal = ""
        self.send: Callable[[str], None] = lambda text: None  # to the hub, from any thread
        self._lock = threading.RLock()
        self._instance = secrets.token_hex(8)
        self._inventory, self._measured_at = resources.measure(tested, home), clock()
        self._attempts: dict[int, Attempt] = {}
        self._ended: set[int] = set()
        self._orders: Orders | None = None
        self._beat = 0
        self._leaving: tuple[int, float] | None = None  # the first heartbeat that says so, and since when
        self._heard_at = self._worked_at = clock()
        self._winds_down_at = self._leaves_at = math.inf

    def limit_time(self, seconds: float) -> None:
        self._leaves_at = self.clock() + seconds
        self._winds_down_at = self._leaves_at - min(LAST_SECONDS, seconds / 4)

    def recover(self) -> None:
        """Offers the hub whatever an earlier agent on this disk had not delivered."""
        for root in (self.home / "jobs").glob("[0-9]*"):
            self._start(int(root.name), [])

    def held(self) -> list[Attempt]:
        with self._lock:
            return list(self._attempts.values())

    def heartbeat(self) -> Heartbeat:
        with self._lock:
            self.changed.clear()
            self._beat += 1
            return Heartbeat(
                beat=self._beat,
                instance=self._instance,
                agent=self.code,
                inventory=self._inventory,
                held=list(self._attempts),
                leaving=self._leaving is not None,
                log=[self.log.popleft() for _ in range(len(self.log))],
            )

    def obey(self, orders: Orders) -> None:
        with self._lock:
            self._orders, self._heard_at = orders, self.clock()
            self.heartbeat_seconds = orders.heartbeat_seconds
            wanted = {assignment.attempt for assignment in orders.assignments}
            for attempt in self.held():
                if attempt.number not in wanted:
                    attempt.dropped.set()
            self._start_assigned()

    def acknowledge(self, ack: Ack) -> None:
        if attempt := self._attempts.get(ack.attempt):
            attempt.spool.acknowledge(ack.stored)

    def pass_on(self, ask: Ask) -> None:
        if (attempt := self._attempts.get(ask.attempt)) and attempt.computing:
            attempt.relay.put(ask)
        elif ask.last:
            piece = Piece(question=ask.key, finish="elsewhere", error="The chat has ended.")
            self.send(Said(piece=piece).model_dump_json())

    def forget_askers(self) -> None:
        """Without the socket, the hub takes every open question to be lost."""
        for attempt in self.held():
            if attempt.relay.is_open:
                attempt.relay.put(Ask(attempt=attempt.number, key="", gone=True))

    def tick(self) -> Exit | None:
        """One round of housekeeping. Returns the reason to exit, once there is one."""
        finished = [attempt for attempt in self.held() if not attempt.thread.is_alive()]
        if finished or self.clock() - self._measured_at >= self.heartbeat_seconds:
            # Before a device is reported free, so that the next job is not judged by the last one's memory.
            self._inventory, self._measured_at = resources.measure(self.tested, self.home), self.clock()
        with self._lock:
            for attempt in finished:
                self._ended.add(self._attempts.pop(attempt.number).number)
                self.changed.set()
            self._start_assigned()
            if finished or any(attempt.engine_running for attempt in self.held()):
                self._worked_at = self.clock()
            if (reason := self._reason_to_leave()) in (Exit.SIGNAL, Exit.TIME_LIMIT):
                for attempt in self.held():
                    attempt.snapshot("signal" if reason is Exit.SIGNAL else "time_limit")
            if self.clock() >= self._leaves_at:
                return Exit.TIME_LIMIT
            return Exit.DISMISSED if self.dismissal else self._leave(reason)

    def _start_assigned(self) -> None:
        for assignment in self._orders.assignments if self._orders else []:
            number = assignment.attempt
            alone = (attempt for attempt in self.held() if attempt.computing and not attempt.beside)
            busy = {device for attempt in alone for device in attempt.devices}
            if (
                number not in self._attempts
                and number not in self._ended
                and (assignment.beside or busy.isdisjoint(assignment.devices))
            ):
                self._start(number, assignment.devices)
            if number in self._attempts:
                self._attempts[number].follow(assignment)

    def _start(self, number: int, devices: list[str]) -> None:
        folder = JobFolder(self.home / "jobs" / str(number))
        attempt = Attempt(number, folder, self.client, devices, lambda text: self.send(text))
        self._attempts[number] = attempt
        attempt.thread.start()

    def _reason_to_leave(self) -> Exit | None:
        if self.signalled:
            return Exit.SIGNAL
        if self.clock() >= self._winds_down_at:
            return Exit.TIME_LIMIT
        if self._orders and self._orders.agent != self.code and not self._attempts:
            return Exit.UPDATE
        if self.idle_seconds is None or self.clock() - self._worked_at < self.idle_seconds:
            return None
        return Exit.IDLE if self._given_up(KEEP_OUTPUTS_SECONDS) else None

    def _given_up(self, patience: float) -> bool:
        """True when nothing is held but what the hub has failed to take for `patience` seconds."""
        return all(
            attempt.troubled_since is not None
            and self.clock() - attempt.troubled_since >= patience
            and not attempt.engine_running
            for attempt in self.held()
        )

    def _leave(self, reason: Exit | None) -> Exit | None:
        """Leaving and being given a job cannot both win: the hub places nothing on a machine that has said
        it is leaving, and its answer to that heartbeat names any job that it placed just before."""
        if (reason is None) != (self._leaving is None):
            self._leaving = (self._beat + 1, self.clock()) if reason else None
            self.changed.set()
        if self._leaving is None or not self._given_up(PARTING_SECONDS):
            return None
        beat, since = self._leaving
        confirmed = self._orders is not None and self._orders.beat >= beat
        hub_is_gone = self.clock() - min(since, self._heard_at) >= PARTING_SECONDS
        return reason if confirmed or hub_is_gone else None
