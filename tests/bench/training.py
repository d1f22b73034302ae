"""Training against TRL: each trains in turn, in a process of its own, on the same batches.

python -m tests.bench.training [WORKLOAD...] [--pairs N] [--steps N] [--results FILE]
python -m tests.bench.training --gpu

With --results, pairs are added to those already in the file, and the table covers them all. --gpu first runs
the engine's correctness tests, and then takes a random model of Qwen2.5-0.5B's shape.
"""

import argparse
import json
import math
import os
import random
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from nodeagent.engine.training import plan
from nodeagent.protocol.events import EVENT
from nodeagent.protocol.folder import JobFolder, Task
from nodeagent.protocol.rows import dump_line
from nodeagent.protocol.specs import TRAIN_ROWS, VALIDATION_ROWS, Recipe, Student, TrainSpec

WORKLOADS = ["intents", "chat", "unshared"]
BATCH = 16
GPU_TESTS = [f"tests/nodeagent/engine/{name}" for name in ("losses", "models", "training")]
PROBES = [sys.executable, "-m", "tests.bench.training_probes"]


def workload(name, data, count):
    if name != "unshared":
        rows = [json.loads(line) for line in (data / f"{name}.jsonl").read_text().splitlines()]
        return [rows[index % len(rows)] for index in range(count)]
    # Each row has its own system prompt, and all are about as long, so TRL hardly pads.
    words = sorted({word for word in (data / "chat.jsonl").read_text().split() if word.isalpha()})
    draw = random.Random(0).choices
    sizes = {"system": 4, "user": 10, "assistant": 16}
    return [
        {"messages": [{"role": role, "content": " ".join(draw(words, k=n))} for role, n in sizes.items()]}
        for _ in range(count)
    ]


def ours(rows, student, device, root):
    """The real engine, on rows that are placed so that its shuffle gives them in their order."""
    folder = JobFolder(Path(tempfile.mkdtemp(dir=root)))
    folder.create()
    spec = TrainSpec(student=Student(id=student), recipe=Recipe(batch_size=BATCH, rank=16, epochs=1))
    folder.task.write_text(Task(spec=spec, device=device).model_dump_json())
    placed = [rows[index] for index in plan.epoch_order(len(rows), 0, 0).argsort()]
    (folder.inputs / TRAIN_ROWS).write_bytes(b"".join(map(dump_line, placed)))
    (folder.inputs / VALIDATION_ROWS).touch()
    subprocess.run([sys.executable, "-m", "nodeagent.engine", folder.root], check=True)
    events = [EVENT.validate_json(line) for line in folder.events.read_bytes().splitlines() if line]
    if folder.read_result().outcome != "done" or any("padded batches" in event.text for event in events):
        sys.exit("\n".join([*(event.text for event in events if event.text), folder.read_result().detail]))
    first, *_, last = (event for event in events if event.kind == "step")
    return {
        "examples_per_s": BATCH * (last.step - 1) / (last.at - first.at),
        "peak_mib": last.peak_memory_mib,
    }


def theirs(path, student, device, options):
    arguments = [path, BATCH, options.steps, "tuned", "--model", student]
    if device != "cpu":
        arguments += ["--micro", BATCH]  # its own choice of micro batch is for a CPU
    return probe("trl", device, options.data / "trl_baseline.py", *arguments)


def probe(*arguments):
    done = subprocess.run([*PROBES, *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def measure(name, student, device, options, root):
    rows, path = workload(name, options.data, BATCH * options.steps), root / f"{name}.jsonl"
    path.write_bytes(b"".join(map(dump_line, rows)))
    about = {"workload": name, "steps": options.steps, "student": Path(student).name, "device": device}
    for _ in range(options.pairs):
        yield about | {
            "ours": ours(rows, student, device, root),
            "trl": theirs(path, student, device, options),
        }
    if "work" in options.probes:
        yield about | probe("work", device, student, path, BATCH)
    if "gradient" in options.probes:
        yield about | probe("gradient", device, student, path, BATCH)


def report(results):
    peak = highest(results, "peak_gflops")
    print(f"Matmul peak: {peak:,.0f} GFLOP/s. Medians; each speed ratio is within a pair.\n")
    print("| workload | pairs | ours, examples/s | TRL | ratio | range ", end="")
    print("| ours, MiB | TRL | ratio | of peak | gradient error |")
    print("|---" * 11 + "|")
    for name in WORKLOADS:
        own = [result for result in results if result.get("workload") == name]
        if pairs := [result for result in own if "ours" in result]:
            print(f"| {name} | {len(pairs)} | {' | '.join(figures(pairs, own, peak))} |")


def figures(pairs, own, peak):
    speed, trl_speed, memory, trl_memory = (
        statistics.median(pair[side][figure] for pair in pairs)
        for figure in ("examples_per_s", "peak_mib")
        for side in ("ours", "trl")
    )
    ratios = [pair["ours"]["examples_per_s"] / pair["trl"]["examples_per_s"] for pair in pairs]
    work = {result["steps"]: result["gflop_per_example"] for result in own if "gflop_per_example" in result}
    rates = [pair["ours"]["examples_per_s"] * work[pair["steps"]] for pair in pairs if pair["steps"] in work]
    return [
        *(f"{speed:.2f}", f"{trl_speed:.2f}", f"{statistics.median(ratios):.2f}×"),
        f"{min(ratios):.2f} to {max(ratios):.2f}",
        *(f"{memory:,.0f}", f"{trl_memory:,.0f}", f"{memory / trl_memory:.2f}×"),
        f"{statistics.median(rates or [math.nan]) / peak:.0%}",
        f"{highest(own, 'gradient_error'):.1e}",
    ]


def highest(results, figure):
    return max((result[figure] for result in results if figure in result), default=math.nan)


def parse():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("workloads", nargs="*", default=WORKLOADS, help=", ".join(WORKLOADS))
    parser.add_argument("--pairs", type=int, default=5)
    parser.add_argument("--steps", type=int, help="the first is not timed; 3 on a CPU and 30 on a GPU")
    parser.add_argument(
        "--probes", nargs="*", default=["peak", "work", "gradient"], help="what else to measure"
    )
    parser.add_argument("--results", type=Path, help="JSON lines")
    parser.add_argument("--data", type=Path, default=Path("../shared/bench"), help="with trl_baseline.py")
    parser.add_argument("--student", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--gpu", action="store_true")
    options = parser.parse_args()
    options.steps = options.steps or (30 if options.gpu else 3)
    if options.steps < 2 or not set(options.workloads) <= set(WORKLOADS):
        parser.error(f"need at least two steps, and workloads from {', '.join(WORKLOADS)}")
    return options


def main():
    options = parse()
    with tempfile.TemporaryDirectory() as folder:
        root, student, device = Path(folder), options.student, "cuda:0" if options.gpu else "cpu"
        if options.gpu:
            student = probe("qwen", device, root / "qwen", options.data)["student"]
            subprocess.run([sys.executable, "-m", "pytest", "-q", *GPU_TESTS], check=True)
            os.environ.setdefault("CUDA_VISIBLE_DEVICES", "0")  # or TRL would spread over all of them
        with (options.results or root / "results").open("a+", buffering=1) as file:
            if "peak" in options.probes:
                print(json.dumps(probe("peak", device)), file=file)
            for name in options.workloads:
                for result in measure(name, student, device, options, root):
                    print(json.dumps(result), file=file)
            file.seek(0)
            report(list(map(json.loads, file)))


if __name__ == "__main__":
    main()
