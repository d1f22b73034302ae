"""The machine's own terminal: the agent's log lines, and below them how far its jobs are.

A thread of its own does all the writing, so a terminal that is closed, paused or never read holds nothing up.
It redraws one line with carriage returns and spaces, since a notebook's cell knows no cursor movements.
"""

import logging
import math
import os
import stat
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import TextIO

from nodeagent.attempt import Attempt
from nodeagent.protocol import units
from nodeagent.protocol.events import Phase, Step
from nodeagent.spool import Spool

REDRAW_SECONDS = 0.5
PLAIN_SECONDS = 30
ESTIMATE_AFTER_SECONDS = 2
BAR_WIDTHS = range(8, 31)
NOTEBOOK_SIGNS = ("JPY_PARENT_PID", "COLAB_RELEASE_TAG")


class Progress:
    """Follows a job's events, whether or not the hub has taken them."""

    def __init__(self, events: Path) -> None:
        self._spool = Spool(events)
        self.newest: Phase | Step | None = None
        self._start: Phase | None = None  # the first event of this phase that counts anything

    def catch_up(self) -> None:
        while events := self._spool.batch()[1]:
            self._spool.acknowledge(self._spool.stored + len(events))
            for event in events:
                if isinstance(event, Phase) and not self._goes_on(event):
                    self._start = event
                if isinstance(event, Phase | Step):
                    self.newest = event

    def _goes_on(self, phase: Phase) -> bool:
        return self._start is not None and (self._start.name, self._start.total) == (phase.name, phase.total)

    def line(self, width: int, bar: bool = True) -> str:
        """Where there is too little room, the bar goes first, and then the words from the end."""
        name, share, words = self._parts()
        while words and len(" ".join([name, ", ".join(words)])) > width:
            words.pop()
        text = ", ".join(words)
        room = min(width - len(name) - len(text) - 4, BAR_WIDTHS[-1])
        if bar and share is not None and room in BAR_WIDTHS:
            name += f" [{'#' * int(min(max(share, 0), 1) * room):-<{room}}]"
        return "".join(filter(str.isprintable, f"{name} {text}")).rstrip()[:width]

    def _parts(self) -> tuple[str, float | None, list[str]]:
        event = self.newest
        if isinstance(event, Step):
            words = [f"step {event.step:,}/{event.steps:,}", *time_left(event.seconds_left)]
            return (
                "Training",
                event.step / max(event.steps, 1),
                [*words, f"loss {units.number(event.loss, '.4f')}"],
            )
        if not event or event.done is None or not event.total:
            return event.name if event else "", None, []
        amount = f"{event.done:,}/{event.total:,} {event.unit}".rstrip()
        if event.unit == "bytes":
            amount = f"{units.size(event.done)} of {units.size(event.total)}"
        return event.name, event.done / event.total, [amount, *time_left(self._estimate(event))]

    def _estimate(self, phase: Phase) -> float | None:
        start, done = self._start or phase, phase.done or 0
        seconds, made = phase.at - start.at, done - (start.done or 0)
        if seconds < ESTIMATE_AFTER_SECONDS or made <= 0:
            return None
        return max((phase.total or 0) - done, 0) * seconds / made


def time_left(seconds: float | None) -> list[str]:
    return [f"{units.duration(seconds)} left"] if seconds and 0 < seconds < math.inf else []


class Terminal(logging.Handler):
    def __init__(
        self,
        stream: TextIO | None,
        held: Callable[[], Iterable[Attempt]],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        super().__init__()
        self._stream, self._held, self._clock = stream, held, clock
        self._lines: deque[str] = deque(maxlen=1000)
        self._progress: dict[int, Progress] = {}
        self._drawn = ""
        self._printed: dict[int, tuple[str, bool, float]] = {}  # its line, whether of a step, and when
        self._wake, self._closing = threading.Event(), False
        self._thread = threading.Thread(target=self._run, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self._lines.append(self.format(record))
        except Exception:  # as in logging's own handlers: a faulty message must not fail its caller
            self.handleError(record)
        self._wake.set()

    def close(self) -> None:
        """Writes the last lines and takes the bar away. `logging` calls this at exit."""
        self._closing = True
        self._wake.set()
        if self._thread.is_alive():
            self._thread.join(2)
        super().close()

    def _run(self) -> None:
        last = False
        while not last:
            self._wake.wait(REDRAW_SECONDS)
            self._wake.clear()
            last = self._closing
            self.refresh()

    def refresh(self) -> None:
        lines = [self._lines.popleft() for _ in range(len(self._lines))]
        if self._stream is None:
            return
        with suppress(OSError, ValueError):  # a closed stream raises the second
            descriptor, jobs = self._stream.fileno(), self._follow()
            if redraws(descriptor):
                text = self._redraw(lines, jobs, columns(descriptor) - 1)  # a full line would wrap
            else:
                text = self._redraw(lines + self._plain(jobs), {}, columns(descriptor) - 1)
            data = text.encode(self._stream.encoding or "utf-8", "replace")
            while data:
                data = data[os.write(descriptor, data) :]

    def _follow(self) -> dict[int, tuple[str, Progress]]:
        """What each attempt is doing, with a label to tell it from the others."""
        held = [] if self._closing else list(self._held())
        self._progress = {a.number: self._progress.get(a.number) or Progress(a.folder.events) for a in held}
        for progress in self._progress.values():
            with suppress(OSError):
                progress.catch_up()
        busy = [attempt for attempt in held if self._progress[attempt.number].newest]
        return {
            attempt.number: (
                f"{','.join(attempt.devices) or '-'} " * (len(busy) > 1),
                self._progress[attempt.number],
            )
            for attempt in busy
        }

    def _redraw(self, lines: list[str], jobs: dict[int, tuple[str, Progress]], width: int) -> str:
        room = (width + 3) // max(len(jobs), 1) - 3
        parts = [label + progress.line(max(room - len(label), 0)) for label, progress in jobs.values()]
        before, self._drawn = self._drawn[:width], " | ".join(parts)[:width]
        if not lines and self._drawn == before:
            return ""
        if not lines and self._drawn:
            return "\r" + self._drawn.ljust(len(before))
        wipe = f"\r{' ' * len(before)}\r" if before else ""
        return wipe + "".join(f"{line}\n" for line in lines) + self._drawn

    def _plain(self, jobs: dict[int, tuple[str, Progress]]) -> list[str]:
        """Now and then, but the first step at once: it has the first estimate of the time left."""
        now, lines = self._clock(), []
        self._printed = {number: self._printed.get(number, ("", False, now)) for number in jobs}
        for number, (label, progress) in jobs.items():
            (before, stepped, at), line = self._printed[number], progress.line(200, bar=False)
            stepping = isinstance(progress.newest, Step)
            if line != before and (now - at >= PLAIN_SECONDS or stepping > stepped):
                self._printed[number] = (line, stepping or stepped, now)
                lines.append(self.format(logging.makeLogRecord({"msg": label + line})))
        return lines


def redraws(descriptor: int) -> bool:
    if os.environ.get("KAGGLE_KERNEL_RUN_TYPE") == "Batch":  # nobody watches, and every redraw is kept
        return False
    if not os.isatty(descriptor):
        in_notebook = any(name in os.environ for name in NOTEBOOK_SIGNS)
        return in_notebook and stat.S_ISFIFO(os.fstat(descriptor).st_mode)
    with suppress(OSError):  # it is not this process's controlling terminal, as in Colab
        if os.tcgetpgrp(descriptor) not in (0, os.getpgrp()):
            return False  # in the background, a redraw would wipe what is being typed
    return os.environ.get("TERM") != "dumb"


def columns(descriptor: int) -> int:
    with suppress(OSError):
        return os.get_terminal_size(descriptor).columns or 80
    return 80
