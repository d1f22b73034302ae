import logging
import os
import pty
import select
import termios
import threading
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nodeagent import terminal
from nodeagent.protocol.events import Log, Phase, Step
from nodeagent.protocol.folder import JobFolder
from nodeagent.terminal import Progress, Terminal

STEP = Step(step=30, steps=120, loss=0.4312, seconds_left=185)
STEP_LINE = "Training [#####------------------] step 30/120, 3 min 5 s left, loss 0.4312"


class Machine:
    """A terminal at the end of a real pty or pipe, and the attempts that it shows."""

    def __init__(self, root, ends, encoding="utf-8"):
        self.root, self.attempts, self.now, self.output = root, [], 0, ""
        self.reader, self.stream = os.fdopen(ends[0], "rb", 0), os.fdopen(ends[1], "w", encoding=encoding)
        self.terminal = Terminal(self.stream, lambda: self.attempts, lambda: self.now)

    def take(self, device="cpu"):
        folder = JobFolder(self.root / device)
        folder.create()
        self.attempts.append(SimpleNamespace(number=len(self.attempts), folder=folder, devices=[device]))
        return folder

    def log(self, text):
        self.terminal.handle(logging.makeLogRecord({"msg": text}))

    def screen(self, refresh=True):
        """The lines as a person would see them."""
        if refresh:
            self.terminal.refresh()
        os.write(self.stream.fileno(), b"\0")
        data = b""
        while not data.endswith(b"\0") and select.select([self.reader], [], [], 10)[0]:
            data += self.reader.read(2**16)
        self.output += data[:-1].decode()
        return [overwritten(line) for line in self.output.split("\n")]


def overwritten(line):
    seen = ""
    for part in line.split("\r"):
        seen = part + seen[len(part) :]
    return seen.rstrip()


@pytest.fixture
def machine(tmp_path, monkeypatch):
    for name in (*terminal.NOTEBOOK_SIGNS, "TERM", "KAGGLE_KERNEL_RUN_TYPE"):
        monkeypatch.delenv(name, raising=False)
    made = []

    def make(ends=pty.openpty, columns=76, **options):
        made.append(Machine(tmp_path, ends(), **options))
        if made[-1].stream.isatty():
            termios.tcsetwinsize(made[-1].stream, (24, columns))
        return made[-1]

    yield make
    for each in made:
        each.reader.close()
        each.stream.close()


def test_the_bar_is_redrawn_in_place_below_the_log_and_leaves_with_its_job(machine):
    m = machine()
    folder = m.take()
    m.log("Taking a round.")
    folder.append(Phase(name="Loading the student"))
    assert m.screen() == ["Taking a round.", "Loading the student"]
    folder.append(STEP)
    folder.append(Log(text="Not progress."))
    assert m.screen() == ["Taking a round.", STEP_LINE]
    m.log("One\nand two")
    assert m.screen() == ["Taking a round.", "One", "and two", STEP_LINE]
    folder.append(Phase(name="Saving"))
    assert m.screen()[3:] == ["Saving"]
    written = m.output
    assert m.screen() and m.output == written
    m.attempts.clear()
    assert m.screen() == ["Taking a round.", "One", "and two", ""]


def test_a_phase_has_its_amount_and_a_time_left_from_its_own_pace(machine):
    m = machine()
    folder = m.take()
    folder.append(Phase(name="Fetching", done=2**20, total=2**22, unit="bytes", at=1))
    assert m.screen() == [f"Fetching [{'#' * 7}{'-' * 23}] 1.0 MiB of 4.0 MiB"]
    for at, done in ((100, 50), (110, 60)):  # it goes on from a checkpoint
        folder.append(Phase(name="Answering", done=done, total=100, unit="rows", at=at))
    assert m.screen() == [f"Answering [{'#' * 18}{'-' * 12}] 60/100 rows, 40 s left"]


def test_several_jobs_share_the_line(machine):
    m = machine(columns=80)
    m.take("cuda:0").append(STEP)
    m.take("cuda:1").append(Phase(name="Answering", done=1, total=9, unit="rows"))
    assert m.screen() == ["cuda:0 Training [##------] step 30/120 | cuda:1 Answering [#---------] 1/9 rows"]


NUMBERS = st.integers(-5, 10**12)
PHASES = st.builds(Phase, name=st.text(), done=st.none() | NUMBERS, total=st.none() | NUMBERS, at=st.just(0))
STEPS = st.builds(
    Step, step=NUMBERS, steps=NUMBERS, loss=st.none() | st.floats(), seconds_left=st.floats(), at=st.just(0)
)


@given(PHASES | STEPS, st.integers(0, 120))
def test_any_event_makes_one_printable_line_that_fits(event, width):
    progress = Progress(None)
    progress.newest = event
    assert len(line := progress.line(width)) <= width and line.isprintable()


def test_a_pipe_gets_a_plain_line_now_and_then_and_the_first_step_at_once(machine):
    m = machine(os.pipe)
    folder = m.take()
    folder.append(Phase(name="Starting"))
    assert m.screen() == [""]
    for step in range(1, 8):
        folder.append(Step(step=step, steps=9, loss=1, seconds_left=90 - 10 * step))
        m.now += 10
        m.screen()
    m.now += 100
    assert m.screen() == [
        "Training step 1/9, 1 min 20 s left, loss 1.0000",
        "Training step 4/9, 50 s left, loss 1.0000",
        "Training step 7/9, 20 s left, loss 1.0000",
        "",
    ]
    assert "\r" not in m.output


@pytest.mark.parametrize(
    ("ends", "env", "redrawn"),
    [
        (os.pipe, {"JPY_PARENT_PID": "1"}, True),
        (os.pipe, {"JPY_PARENT_PID": "1", "KAGGLE_KERNEL_RUN_TYPE": "Batch"}, False),
        (pty.openpty, {"TERM": "dumb"}, False),
    ],
)
def test_only_what_is_watched_is_redrawn_and_with_no_escape_codes(machine, monkeypatch, ends, env, redrawn):
    m = machine(ends)
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    m.take().append(STEP)
    assert ("#" in m.screen()[0]) == redrawn and "\x1b" not in m.output


def test_an_agent_in_the_background_does_not_redraw(machine, monkeypatch):
    m = machine()
    monkeypatch.setattr(os, "tcgetpgrp", lambda _: os.getpgrp() + 1)
    m.take().append(STEP)
    assert m.screen() == ["Training step 30/120, 3 min 5 s left, loss 0.4312", ""]


def test_what_the_terminal_cannot_spell_does_not_lose_the_line(machine):
    m = machine(encoding="ascii")
    m.log("Taking café.")
    assert m.screen() == ["Taking caf?.", ""]


def test_closing_writes_the_last_lines_and_takes_the_bar_away(machine):
    m = machine()
    m.take().append(STEP)
    m.screen()
    m.terminal.start()
    m.log("Stopped.")
    m.terminal.close()
    assert m.screen(refresh=False) == ["Stopped.", ""]


@pytest.mark.parametrize("ends", [pty.openpty, os.pipe])
@pytest.mark.parametrize("end", ["reader", "stream"])
def test_a_broken_terminal_costs_only_its_lines(machine, ends, end):
    m = machine(ends)
    m.take().append(STEP)
    getattr(m, end).close()
    m.log("Lost.")
    m.terminal.refresh()
    assert not m.terminal._lines


def test_a_terminal_that_nobody_reads_holds_up_no_logger(machine):
    m = machine(os.pipe)
    m.terminal.start()
    m.log("x" * 2**20)
    assert select.select([m.reader], [], [], 10)[0]  # the writer is now stuck within that line
    logger = threading.Thread(target=lambda: [m.log("More.") for _ in range(5000)], daemon=True)
    logger.start()
    logger.join(10)
    assert not logger.is_alive()
    m.reader.close()
    m.terminal.close()
