"""Whether memory grows with the dataset, and what the token cache saves.

python -m tests.bench.token_cache [--student ID] [--rows N N ...]

For each size, one new process tokenises that many rows and another finds them cached; each then reads every
example in a shuffled order. A third holds them all in a list, for comparison. The rows are SNIPS's, from the
folder that ROUNDHOUSE_TEST_DATA names, with its system prompt.
"""

import argparse
import csv
import itertools
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from nodeagent.protocol import units
from nodeagent.protocol.folder import JobFolder, Task
from nodeagent.protocol.rows import dump_line, load_lines
from nodeagent.protocol.specs import TRAIN_ROWS, Student, TrainSpec

STRIDE = 1_000_003  # a prime, so that it visits every example with no list of them


def prepare(folder, student, count):
    data = Path(os.environ.get("ROUNDHOUSE_TEST_DATA", "../shared/data")) / "snips"
    spec = TrainSpec(student=Student(id=student), system=(data / "system.txt").read_text("utf-8").strip())
    folder.create()
    folder.task.write_text(Task(spec=spec).model_dump_json())
    with (data / "train.csv").open(newline="", encoding="utf-8") as source:
        rows = list(csv.DictReader(source))
    with (folder.inputs / TRAIN_ROWS).open("wb") as file:
        for row in itertools.islice(itertools.cycle(rows), count):
            turns = [("user", row["text"]), ("assistant", row["intent"])]
            file.write(dump_line({"messages": [{"role": role, "content": text} for role, text in turns]}))


def peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def measure(root, way):
    sys.modules["torch"] = None  # its import's own peak would hide ours
    from huggingface_hub import snapshot_download

    from nodeagent.engine.job import Job
    from nodeagent.engine.tokens import token_cache
    from nodeagent.engine.tokens.examples import Encoder
    from nodeagent.engine.tokens.rendering import Renderer

    job = Job(JobFolder(root))
    spec, path = job.task.spec, job.folder.inputs / TRAIN_ROWS
    renderer = Renderer(Path(snapshot_download(spec.student.id, allow_patterns=["*.json", "*.jinja"])))
    encoder = Encoder(renderer, spec.system, spec.recipe.max_length, renderer.tokens.get_vocab_size())
    began = time.process_time()
    with path.open("rb") as file:
        examples = (
            encoder.encode(load_lines(file)) if way == "list" else token_cache.tokenised(job, path, encoder)
        )
    seconds = time.process_time() - began
    tokens = sum(len(s) for n in range(len(examples)) for s in examples[n * STRIDE % len(examples)])
    return f"{tokens:,} tokens ready in {seconds:.2f} CPU s, peak {peak_bytes() / 2**20:.1f} MiB"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--student", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, nargs="+", default=[5_000, 50_000])
    options = parser.parse_args()
    os.environ.pop("ROUNDHOUSE_NODE_HOME", None)
    os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"
    for count in options.rows:
        with tempfile.TemporaryDirectory() as name:
            prepare(JobFolder(root := Path(name)), options.student, count)
            for way in ("first", "cached", "list"):
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                    print(f"{count:,} rows, {way}: {pool.submit(measure, root, way).result()}", flush=True)
            print(f"on disk: {units.size(sum(path.stat().st_size for path in root.glob('tokens/*')))}")


if __name__ == "__main__":
    main()
