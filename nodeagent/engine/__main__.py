"""`python -m nodeagent.engine JOB_DIR` runs that folder's job; `--self-test FILE` tries this computer."""

import argparse
import faulthandler
import gc
import os
import signal
import sys
from multiprocessing.connection import Connection
from pathlib import Path

from nodeagent.engine import allocator, libraries
from nodeagent.engine.job import LEARNING, Job
from nodeagent.lifetime import die_with_parent
from nodeagent.protocol.folder import JobFolder, Task


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m nodeagent.engine", description=__doc__)
    parser.add_argument("path", type=Path)
    parser.add_argument("--self-test", action="store_true", help="write the devices that can train to PATH")
    parser.add_argument("--parent", type=int, help="end as soon as this process has")
    parser.add_argument("--follow", type=int, nargs=2, metavar=("RANK", "CHANNEL"), help="be a further rank")
    arguments = parser.parse_args()
    if arguments.parent:
        die_with_parent(arguments.parent)
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    os.environ.setdefault("PYTORCH_ENABLE_MPS_FALLBACK", "1")
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)  # the agent asks a hung engine where it stands
    gc.disable()  # until the libraries are in

    if arguments.self_test:
        libraries.hide_unwanted(None)
        from nodeagent.engine.selftest import self_test

        self_test(arguments.path)
    elif arguments.follow:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)  # the first rank needs the others for its last step
        task = Task.model_validate_json(JobFolder(arguments.path).task.read_bytes())
        libraries.hide_unwanted(task.spec)
        from nodeagent.engine import devices
        from nodeagent.engine.training.ranks import follow

        libraries.imported()
        with devices.deterministic(devices.wants_determinism(task.device)):
            follow(arguments.path, arguments.follow[0], Connection(arguments.follow[1]))
    else:
        job = Job(JobFolder(arguments.path))
        if job.work in LEARNING and job.task.device == "cpu":
            allocator.restart_tuned()
        if job.work == "chat":
            # Its threads wait for each other thousands of times a second. Beside other work, spinning for as
            # long as they do by default takes the core from the thread that they are waiting for.
            os.environ.setdefault("GOMP_SPINCOUNT", "3000")
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: job.interrupt("signal"))
        libraries.hide_unwanted(job.task.spec)
        job.run(after_imports=libraries.imported)
    sys.stdout.flush()
    os._exit(0)  # all is on disk, and taking torch apart costs seconds


if __name__ == "__main__":
    main()
