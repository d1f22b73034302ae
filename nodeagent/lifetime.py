"""How our processes come to end: by a signal to leave, or with a parent, even one that got SIGKILL."""

import ctypes
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress

PR_SET_PDEATHSIG = 1
CELL = "ROUNDHOUSE_CELL_PROCESS"


def die_with_parent(parent: int) -> None:
    """Called by the child. Linux ends it even when it hangs with the interpreter's lock held; the watching
    thread is for macOS, and for a parent that died before this call."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def on_leave_signals(leave: Callable[[], None]) -> None:
    hang_up = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]  # nohup means it
    for number in (signal.SIGINT, signal.SIGTERM, *hang_up):
        signal.signal(number, lambda *_: leave())


def step_out_of_cell() -> Callable[[], bool]:
    """Half a second after an interrupt, Jupyter kills a cell's process: too soon for a snapshot. So in a
    notebook a child carries on from here, and the cell's process only waits for it and passes signals on.
    Returns a test of whether the cell's process has gone. Call it before any thread has started."""
    if "JPY_PARENT_PID" not in os.environ:
        return lambda: False
    if CELL not in os.environ:  # it is there after the agent has updated itself
        os.environ[CELL] = str(os.getpid())
        if child := os.fork():

            def pass_on() -> None:
                with suppress(ProcessLookupError):
                    os.kill(child, signal.SIGTERM)

            on_leave_signals(pass_on)
            os._exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) % 256)
    cell = int(os.environ[CELL])
    return lambda: os.getppid() != cell
