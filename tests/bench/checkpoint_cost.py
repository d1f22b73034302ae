"""What one checkpoint costs a round: the seconds for which it holds up the loop, and those to hash it.

python -m tests.bench.checkpoint_cost [--student ID] [--rank N] [--saves N] [--folder PATH]
"""

import argparse
import hashlib
import statistics
import tempfile
import time
from pathlib import Path

from nodeagent.engine.job import Job
from nodeagent.engine.training.setup import Setup
from nodeagent.engine.training.train import Training
from nodeagent.protocol.folder import JobFolder, Task
from nodeagent.protocol.rows import dump_line
from nodeagent.protocol.specs import TRAIN_ROWS, VALIDATION_ROWS, Recipe, Student, TrainSpec

ASKED = "Name the intent of this request, in one word: please put some jazz on in the kitchen. " * 4
ROW = {"messages": [{"role": "user", "content": ASKED}, {"role": "assistant", "content": "PlayMusic"}]}


def warmed_up(folder, spec):
    """A round with the largest kind of checkpoint: it has optimiser state, and an earlier best adapter."""
    folder.create()
    folder.task.write_text(Task(spec=spec).model_dump_json())
    for name in (TRAIN_ROWS, VALIDATION_ROWS):
        (folder.inputs / name).write_bytes(dump_line(ROW))
    training = Training(Setup(Job(folder), spec))
    training._step()
    training._validate()
    return training


def one_save(training):
    training._step()
    began = time.perf_counter()
    training._save()
    held = time.perf_counter() - began
    path = training.job.folder.checkpoint(training.progress.step)
    began = time.process_time()
    with path.open("rb") as file:
        hashlib.file_digest(file, "sha256")
    return held, time.process_time() - began, path.stat().st_size


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--student", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--saves", type=int, default=5)
    parser.add_argument("--folder", type=Path, help="on a real disk, if the temporary folder is in memory")
    options = parser.parse_args()
    recipe = Recipe(rank=options.rank, batch_size=1, max_steps=1000)
    spec = TrainSpec(student=Student(id=options.student), recipe=recipe)
    with tempfile.TemporaryDirectory(dir=options.folder) as root:
        training = warmed_up(JobFolder(Path(root)), spec)
        saves = [one_save(training) for _ in range(options.saves)]
    held, hashing, size = map(statistics.median, zip(*saves, strict=True))
    print(f"{options.student}, rank {options.rank}: {size / 2**20:.1f} MiB, median of {len(saves)} saves")
    print(f"holds up training for {held:.3f} s, and takes {hashing:.3f} CPU seconds to hash")
    print(f"{(held + hashing) / spec.checkpoint_every:.3%} of each {spec.checkpoint_every:g} s")


if __name__ == "__main__":
    main()
