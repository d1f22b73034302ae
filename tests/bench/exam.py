"""A sitting against transformers' batched `generate`, in turn.

python -m tests.bench.exam [--student ID] [--adapter FILE] [--workload snips|unshared] [--rows N] [--pairs N]

The exam is an even sample of SNIPS's test.csv, from the folder that ROUNDHOUSE_TEST_DATA names. `unshared`
leaves out the system prompt. `generate` gets its prompts already tokenised and sorted by length, stops at the
same limit, and only answers. The sitting's time also has its tokenising, its check of the fast way, each
reference's log-probability and the writing of its file.
"""

import argparse
import csv
import os
import statistics
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, GenerationConfig

from nodeagent.engine import devices
from nodeagent.engine.exams.exam import Sitter
from nodeagent.engine.exams.sitting import Sitting
from nodeagent.engine.job import Job
from nodeagent.engine.models import fetching, lora, students
from nodeagent.engine.tokens.rendering import Renderer
from nodeagent.protocol.folder import JobFolder, Task
from nodeagent.protocol.rows import dump_line
from nodeagent.protocol.specs import ANSWERS, EXAM_ROWS, Answer, ExamSpec, Student


def prepare(root, options):
    data = Path(os.environ.get("ROUNDHOUSE_TEST_DATA", "../shared/data")) / "snips"
    with (data / "test.csv").open(newline="", encoding="utf-8") as file:
        every = list(csv.DictReader(file))
    chosen = [every[n * len(every) // options.rows] for n in range(options.rows)]
    spec = ExamSpec(
        student=Student(id=options.student),
        system=(data / "system.txt").read_text("utf-8").strip() if options.workload == "snips" else "",
        answer_limit=options.answer_limit,
        checkpoint_every=1e9,
    )
    folder = JobFolder(root)
    folder.create()
    folder.task.write_text(Task(spec=spec, device=options.device).model_dump_json())
    with (folder.inputs / EXAM_ROWS).open("wb") as file:
        for row in chosen:
            asked, reference = {"role": "user", "content": row["text"]}, row["intent"]
            file.write(
                dump_line({"messages": [asked], "references": [{"role": "assistant", "content": reference}]})
            )
    return Job(folder), spec, [row["intent"] for row in chosen]


def ours(model, sitting):
    sitter = Sitter(model, sitting)
    sitting.run(sitter.groups, sitter.answer)
    lines = (sitting.job.folder.outputs / ANSWERS).read_bytes().splitlines()
    return [Answer.model_validate_json(line).text for line in lines]


def generate(model, sitting, batch_size):
    end, texts = sitting.renderer.end, {}
    model.generation_config = GenerationConfig(do_sample=False, eos_token_id=sitting.ends, pad_token_id=end)
    ordered = sorted(sitting.questions, key=lambda question: len(question.prompt))
    for start in range(0, len(ordered), batch_size):
        batch = ordered[start : start + batch_size]
        width = len(batch[-1].prompt)
        ids = [[end] * (width - len(q.prompt)) + q.prompt for q in batch]
        mask = [[0] * (width - len(q.prompt)) + [1] * len(q.prompt) for q in batch]

        def past_limit(sofar, *_, width=width, **__):
            return torch.tensor(
                [sitting.too_long(row) for row in sofar[:, width:].tolist()], device=model.device
            )

        with torch.inference_mode():
            out = model.generate(
                input_ids=torch.tensor(ids, device=model.device),
                attention_mask=torch.tensor(mask, device=model.device),
                max_new_tokens=sitting.spec.answer_limit + 1,
                stopping_criteria=[past_limit],
            )
        texts |= {
            q.row: sitting.cut(q, row).text for q, row in zip(batch, out[:, width:].tolist(), strict=True)
        }
    return [texts[row] for row in sorted(texts)]


def timed(clock, work):
    began = clock()
    return work(), clock() - began


def parse():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--student", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--adapter", type=Path, help="from `roundhouse rounds download ID --kind peft`")
    parser.add_argument("--workload", choices=["snips", "unshared"], default="snips")
    parser.add_argument("--rows", type=int, default=140)
    parser.add_argument("--answer-limit", type=int, default=46)
    parser.add_argument("--pairs", type=int, default=5)
    parser.add_argument("--batch-size", type=int, default=16, help="for `generate`")
    parser.add_argument("--peer-dtype", default="float32", help="for `generate`, whose adapter is merged")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine; use with one thread")
    return parser.parse_args()


def main():
    options = parse()
    clock = time.process_time if options.cpu_time else time.perf_counter
    with tempfile.TemporaryDirectory() as root:
        job, spec, intents = prepare(Path(root), options)
        folder, revision = fetching.locate(job, spec.student)
        renderer = Renderer(folder)
        model = students.ready(job, folder, revision, devices.claim(options.device), options.adapter)
        shape = students.context_length(model), model.get_input_embeddings().num_embeddings
        peer = Sitting(job, spec, renderer, *shape)
        plain = AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
        plain = lora.merged(plain, options.adapter) if options.adapter else plain
        plain.to(model.device, getattr(torch, options.peer_dtype))
        pairs = []
        for _ in range(options.pairs):
            theirs, slow = timed(clock, lambda: generate(plain, peer, options.batch_size))
            mine, fast = timed(clock, lambda: ours(model, Sitting(job, spec, renderer, *shape)))
            same = sum(map(str.__eq__, mine, theirs))
            print(
                f"generate {slow:.2f} s, sitting {fast:.2f} s: {slow / fast:.2f}x, {same} answers equal",
                flush=True,
            )
            pairs.append((slow, fast, slow / fast))
    slow, fast, ratio = map(statistics.median, zip(*pairs, strict=True))
    print(
        f"{len(intents)} rows, {sum(map(str.__eq__, mine, intents))} right, {torch.get_num_threads()} threads"
    )
    print(f"median of {len(pairs)} pairs: generate {slow:.2f} s, sitting {fast:.2f} s, {ratio:.2f}x")


if __name__ == "__main__":
    main()
