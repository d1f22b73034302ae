"""Fine-tunes distilgpt2 in full on Python's standard library, with validation and a checkpoint after each
step, and then again from that checkpoint. Prints the engine's log and its peak memory.

python -m tests.bench.training_full [--steps N] [--batch-size N]
"""

import argparse
import os
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from nodeagent.protocol.events import EVENT
from nodeagent.protocol.folder import JobFolder, Task
from nodeagent.protocol.rows import dump_line
from nodeagent.protocol.specs import DEFAULT_LR, TRAIN_ROWS, VALIDATION_ROWS, Recipe, Student, TrainSpec


def attempt(folder):
    folder.events.unlink(missing_ok=True)
    engine = subprocess.Popen([sys.executable, "-m", "nodeagent.engine", folder.root])
    usage = os.wait4(engine.pid, 0)[2]
    events = map(EVENT.validate_json, filter(None, folder.events.read_bytes().splitlines()))
    print(*(event.text for event in events if event.text), sep="\n")
    mib = usage.ru_maxrss // (2**20 if sys.platform == "darwin" else 2**10)
    print(f"=> {folder.read_result().outcome}, with a peak of {mib:,} MiB\n", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=2, help="windows of 1,024 tokens")
    options = parser.parse_args()
    recipe = Recipe(
        method="full", lr=DEFAULT_LR["full"], max_steps=options.steps, batch_size=options.batch_size
    )
    spec = TrainSpec(student=Student(id="distilbert/distilgpt2"), recipe=recipe, checkpoint_every=0)
    code = [path.read_text("utf-8") for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))]
    with tempfile.TemporaryDirectory() as root:
        folder = JobFolder(Path(root))
        folder.create()
        folder.task.write_text(Task(spec=spec).model_dump_json())
        (folder.inputs / TRAIN_ROWS).write_bytes(b"".join(dump_line({"text": text}) for text in code[:-1]))
        (folder.inputs / VALIDATION_ROWS).write_bytes(dump_line({"text": code[-1][:2000]}))
        attempt(folder)
        attempt(folder)


if __name__ == "__main__":
    main()
