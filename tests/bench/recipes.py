"""Compares recipes: each trains with the real engine, and then sits rows that it never saw.

python -m tests.bench.recipes TASK RECIPE... [--student ID] [--results FILE]

A recipe is JSON, such as '{"lr": 2e-3, "max_steps": 40}'. It gets validation rows only if it has no length.
"lora_plus": 16 gives the B matrices 16 times the rate, which the engine itself does not offer. "stop_at": 18
stops the round there, and its partial adapter sits. "engine": FOLDER trains with the engine of another
checkout, such as the first release's, and with validation rows, as its hub would.
The data is in the folder that ROUNDHOUSE_TEST_DATA names.
"""

import argparse
import csv
import json
import os
import random
import re
import subprocess
import sys
import tempfile
from itertools import groupby
from pathlib import Path
from unittest import mock

from nodeagent.engine import allocator, libraries

DATA = Path(os.environ.get("ROUNDHOUSE_TEST_DATA", "../shared/data"))


def table(name):
    with (DATA / name).open(newline="", encoding="utf-8") as file:
        return [tuple(row) for row in csv.reader(file)][1:]


def shuffled(rows):
    return random.Random(0).sample(rows, len(rows))


def classes(name, every=1, most=None):
    train, test = table(f"{name}/train.csv"), table(f"{name}/test.csv")
    chosen = sorted({intent for _, intent in train})[::every]
    train, test = (shuffled([row for row in rows if row[1] in chosen]) for rows in (train, test))
    return train, test[:most]


def restaurants(backwards):
    """Split by restaurant record, since each has several descriptions."""
    records = groupby(sorted(table("formats/e2e/devset.csv")), lambda row: row[0])
    groups = shuffled([list(rows) for _, rows in records])
    parts = [row for group in groups[96:] for row in shuffled(group)[:2]], [each[0] for each in groups[:96]]
    if not backwards:
        return parts
    return [
        [(text, json.dumps(dict(re.findall(r"(\w[\w ]*)\[(.*?)\]", record)))) for record, text in rows]
        for rows in parts
    ]


# Each task's rows, its scorer, and the bytes that an answer may have.
TASKS = {
    "clinc10": (lambda: classes("clinc", every=15), "exact", 40),
    "clinc": (lambda: classes("clinc"), "exact", 40),
    "snips": (lambda: classes("snips", most=350), "exact", 30),
    "json": (lambda: restaurants(backwards=True), "json_fields", 300),
    "text": (lambda: restaurants(backwards=False), None, 1),
}


def lora_plus(ratio):
    import torch

    from nodeagent.engine.models import methods

    def optimiser(parameters, _recipe):
        def faster(*_):
            made.param_groups[1]["lr"] *= ratio

        groups = [{"params": parameters[first::2]} for first in (0, 1)]  # each layer has its A, then its B
        made = torch.optim.AdamW(groups, weight_decay=0, fused=True)
        made.register_step_pre_hook(faster)
        return made

    return mock.patch.object(methods, "optimiser", optimiser if ratio else methods.optimiser)


def run(task, recipe, student, root):
    from nodeagent.protocol import adapter, scorers
    from tests.nodeagent.engine.jobs import Jobs, chat, question, stop_at

    read, scorer, limit = TASKS[task]
    (train, test), jobs = read(), Jobs(root, student)
    has_length = {"max_steps", "epochs"} & recipe.keys() and "engine" not in recipe
    held = 0 if has_length else min(len(train) // 20, 256)
    rows = [chat(*row) for row in train]
    options = {"batch_size": 16, "rank": 16, "max_steps": None, "early_stop": True} | recipe
    options["watch"] = stop_at(options.pop("stop_at", None))
    if engine := options.pop("engine", None):
        trained = jobs.training(rows[held:], rows[:held], **options)
        subprocess.run(
            [sys.executable, "-m", "nodeagent.engine", trained.folder.root], cwd=engine, check=True
        )
        trained.result = trained.folder.read_result()
    else:
        with lora_plus(options.pop("lora_plus", None)):
            trained = jobs.train(rows[held:], rows[:held], **options)
    began = next(each.at for each in trained.events("phase") if each.name == "Training")
    steps, checks = trained.events("step"), trained.events("validation")
    weights = adapter.pack(*trained.checkpoint) if "stop_at" in recipe else trained.output()
    answers = jobs.sit([question(*row) for row in test], limit, adapter=weights).answers
    marks = [getattr(scorers, scorer)(a.text, row[1]) for a, row in zip(answers, test, strict=True) if scorer]
    return {
        "steps": len(steps),
        "kept": checks[-1].best_step if checks else len(steps),
        "score": round(sum(marks) / len(marks), 4) if marks else None,
        "loss": round(sum(each.nats for each in answers) / sum(each.reference_tokens for each in answers), 4),
        "seconds": round(max(each.at for each in steps + checks) - began, 1),
        "validation": {each.step: round(each.loss, 4) for each in checks},
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("recipes", nargs="+", type=json.loads)
    parser.add_argument("--student", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--results", type=Path, default=Path("/dev/stdout"), help="JSON lines, added to")
    options = parser.parse_args()
    allocator.restart_tuned()
    libraries.hide_unwanted(None)
    for recipe in options.recipes:
        with tempfile.TemporaryDirectory() as root:
            found = run(options.task, recipe, options.student, Path(root))
        with options.results.open("a") as file:
            about = {"task": options.task, "student": options.student.rpartition("/")[2], "recipe": recipe}
            print(json.dumps(about | found), file=file)


if __name__ == "__main__":
    main()
