"""Starts a program that does not outlive the hub, even a hub that gets SIGKILL."""

import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

# The shell becomes the program, and leaves a watcher that reads a pipe from the hub. However the hub ends,
# the pipe closes. Linux's own death signal would not do: it comes as soon as the starting thread ends.
WATCH = 'exec 3<&0 </dev/null; (read -r _ <&3; kill -s KILL 0) >/dev/null 2>&1 & exec "$@" 3<&-'


def start(command: Sequence[str | Path], **options: Any) -> subprocess.Popen[Any]:
    """The result must be kept, since it holds the pipe. The program has a session of its own, so on Ctrl-C
    it is the hub that stops it."""
    return subprocess.Popen(
        ["/bin/sh", "-c", WATCH, "sh", *command], stdin=subprocess.PIPE, start_new_session=True, **options
    )
