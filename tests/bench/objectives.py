"""DPO and rewards beside TRL's trainers, on the same batches, each side in a process of its own.

    python -m tests.bench.objectives speed dpo|reward [--steps N] [--pairs N]
    python -m tests.bench.objectives rates dpo|kto|reward RATE...

`rates` trains 60 steps at each, and has the adapter sit held-out rows. A reward continues a short supervised
round on E2E, read backwards as JSON extraction. Both need ROUNDHOUSE_TEST_DATA.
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
from pathlib import Path
from statistics import mean, median

from nodeagent.engine import libraries

STUDENT = "HuggingFaceTB/SmolLM2-135M-Instruct"
DATA = Path(os.environ.get("ROUNDHOUSE_TEST_DATA", "")).parent / "data"
HELD, PAIRS_IN_STEP, PROMPTS_IN_STEP, SAMPLES, ANSWER_TOKENS = 110, 16, 4, 8, 16


def turn(role, text):
    return {"role": role, "content": text}


def shuffled(rows):
    return random.Random(0).sample(rows, len(rows))


def pairs():
    rows = json.loads((DATA / "formats/llms-from-scratch/instruction-data-with-preference.json").read_text())
    return [
        {
            "messages": [
                turn("user", f"{row['instruction']}\n\n{row['input']}".strip()),
                turn("assistant", row["chosen"]),
            ],
            "rejected": turn("assistant", row["rejected"]),
        }
        for row in shuffled(rows)
        if row["chosen"] != row["rejected"]
    ]


def extractions():
    """One text for each meaning, so that no meaning is on both sides."""
    with (DATA / "formats/e2e/devset.csv").open() as file:
        texts = {row["mr"]: row["ref"] for row in shuffled(list(csv.DictReader(file)))}
    records = ((text, dict(re.findall(r"(\w[\w ]*)\[(.*?)\]", meaning))) for meaning, text in texts.items())
    return [
        {"messages": [turn("user", text), turn("assistant", json.dumps(record))]} for text, record in records
    ]


def intents():
    lines = (DATA.parent / "bench/intents.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


def engine(rows, folder, steps, **recipe):
    """A real job, in a real engine's process."""
    from tests.nodeagent.engine.jobs import Jobs

    job = Jobs(folder, STUDENT).training(rows, max_steps=steps, rank=16, **recipe)
    subprocess.run([sys.executable, "-m", "nodeagent.engine", job.folder.root], check=True)
    job.result = job.folder.read_result()
    job.output()
    return job


def in_order(rows, size):
    """As the engine's steps take them."""
    from nodeagent.engine.training import plan

    return [rows[index] for index in plan.epoch_order(len(rows), 0, 0)][: len(rows) // size * size]


def trl_side(objective, steps, precision, micro, start):
    import torch
    import trl
    from datasets import Dataset
    from peft import LoraConfig, PeftModel
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from nodeagent.engine import devices
    from tests.bench.training_peer import Clock

    model = AutoModelForCausalLM.from_pretrained(
        STUDENT, dtype=torch.bfloat16 if precision == "bf16" else torch.float32
    )
    clock, tokenizer = Clock(torch.device("cpu")), AutoTokenizer.from_pretrained(STUDENT)
    settings = {
        "output_dir": tempfile.mkdtemp(),
        "max_steps": steps,
        "use_cpu": True,
        "bf16": precision == "bf16",
    }
    settings |= {"activation_checkpointing": False, "save_strategy": "no", "report_to": "none"}
    settings |= {"per_device_train_batch_size": micro, "learning_rate": 1e-5}
    if objective == "dpo":
        rows = in_order(pairs(), PAIRS_IN_STEP)
        by_step = (rows[n : n + PAIRS_IN_STEP] for n in range(0, steps * PAIRS_IN_STEP, PAIRS_IN_STEP))
        texts = [
            {"prompt": row["messages"][:1], "chosen": row["messages"][1:], "rejected": [row["rejected"]]}
            for step in by_step
            for row in sorted(step, key=lambda row: len(str(row)))  # so that it pads little
        ]
        config = trl.DPOConfig(
            **settings,
            gradient_accumulation_steps=PAIRS_IN_STEP // micro,
            train_sampling_strategy="sequential",
        )
        lora = LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear")
        trainer = trl.DPOTrainer(
            model,
            args=config,
            train_dataset=Dataset.from_list(texts),
            processing_class=tokenizer,
            peft_config=lora,
        )
    else:
        texts = [
            {"prompt": row["messages"][:-1], "label": row["messages"][-1]["content"]}
            for row in in_order(intents(), PROMPTS_IN_STEP)
        ]
        config = trl.GRPOConfig(
            **settings,
            gradient_accumulation_steps=PROMPTS_IN_STEP * SAMPLES // micro,
            num_generations=SAMPLES,
            max_completion_length=ANSWER_TOKENS,
            shuffle_dataset=False,
        )

        def exact(completions, label, **_):
            return [
                float(said[0]["content"] == wanted) for said, wanted in zip(completions, label, strict=True)
            ]

        adapted = PeftModel.from_pretrained(model, start, is_trainable=True)
        trainer = trl.GRPOTrainer(
            adapted, exact, config, Dataset.from_list(texts), processing_class=tokenizer
        )
    trainer.add_callback(clock)
    trainer.train()
    print(
        json.dumps(
            [(steps - 1) / (clock.ends[-1] - clock.ends[0]), devices.peak_memory_mib(torch.device("cpu"))]
        )
    )


def speed(objective, steps, times, folder):
    start = None
    if objective == "dpo":
        rows, recipe = pairs(), {"batch_size": PAIRS_IN_STEP}
    else:  # far enough to stop, and still wrong often enough to have something to learn
        rows, start = intents(), engine(intents(), folder / "start", 12, batch_size=16, lr=2e-3)
        recipe = {
            "batch_size": PROMPTS_IN_STEP,
            "scorer": "exact",
            "answer_limit": 3 * ANSWER_TOKENS,
            "adapter": start.output(),
        }
    saved = str(start.peft_folder()) if start else ""

    def peer(steps, precision, micro):
        arguments = objective, steps, precision, micro, saved
        call = f"from tests.bench.objectives import trl_side; trl_side{arguments}"
        done = subprocess.run([sys.executable, "-c", call], capture_output=True, text=True)
        assert not done.returncode, done.stderr[-2000:]
        return json.loads(done.stdout.splitlines()[-1])

    tried = {how: peer(3, *how)[0] for how in (("fp32", 4), ("bf16", 4), ("bf16", 8), ("bf16", 16))}
    best, ratios = max(tried, key=tried.get), []
    print(f"TRL's steps a second, by precision and micro batch: {tried}")
    for number in range(times):
        ours = engine(rows, folder / str(number), steps, objective=objective, lr=1e-5, **recipe).events(
            "step"
        )
        rate, (theirs, memory) = (steps - 1) / (ours[-1].at - ours[0].at), peer(steps, *best)
        ratios.append(rate / theirs)
        last = ours[-1]
        print(f"ours {rate:.3f} steps/s in {last.peak_memory_mib} MiB; TRL {theirs:.3f} in {memory} MiB")
        print(f"groups skipped: {last.skipped} of {last.groups}", flush=True)
    print(f"{objective}: {median(ratios):.1f} times TRL ({min(ratios):.1f} to {max(ratios):.1f})")


def rates(objective, tried, folder):
    from nodeagent.protocol import scorers
    from tests.nodeagent.engine.jobs import Jobs

    rows, start, recipe = extractions() if objective == "reward" else pairs(), None, {"batch_size": 16}
    exam = [
        row | {"messages": row["messages"][:-1], "references": row["messages"][-1:]} for row in rows[:HELD]
    ]
    rows, scorer = rows[HELD:], scorers.pick(exam)
    limit = scorers.answer_limit(exam, scorer)
    if objective == "kto":
        worse = ({"messages": [row["messages"][0], row["rejected"]], "good": False} for row in rows[1::2])
        rows = [*({"messages": row["messages"], "good": True} for row in rows[::2]), *worse]
    if objective == "reward":
        start = engine(rows, folder / "start", 12, batch_size=16, lr=2e-3).output()
        recipe = {"batch_size": 8, "scorer": scorer, "answer_limit": limit, "adapter": start}

    def sit(name, adapter):
        answers = Jobs(folder / f"sat {name}", STUDENT).sit(exam, limit, adapter=adapter).answers
        score = mean(map(scorers.SCORERS[scorer].mark, exam, answers))
        bits = mean(map(scorers.bits_per_byte, exam, answers))
        length, cut = mean(len(each.text) for each in answers), mean(not each.stopped for each in answers)
        print(f"{objective} {name}: {scorer} {score:.1%}, reference {bits:.3f} bits a byte,", end=" ")
        print(f"{length:.0f} characters, {cut:.0%} cut off", flush=True)

    sit("before", start)
    for rate in tried:
        sit(rate, engine(rows, folder / str(rate), 60, objective=objective, lr=rate, **recipe).output())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["speed", "rates"])
    parser.add_argument("objective", choices=["dpo", "kto", "reward"])
    parser.add_argument("rates", nargs="*", type=float)
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--pairs", type=int, default=3, help="of runs, ours and TRL's in turn")
    given = parser.parse_args()
    libraries.hide_unwanted(None)
    with tempfile.TemporaryDirectory() as scratch:
        if given.what == "speed":
            speed(given.objective, given.steps, given.pairs, Path(scratch))
        else:
            rates(given.objective, given.rates, Path(scratch))
