"""The decoder beside transformers' continuous batching: `python -m tests.bench.batching DATA`.

Each gives five tokens for 32 SNIPS prompts under their system prompt, after 32 others to warm it.
"""

import csv
import sys
import time
from pathlib import Path

from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig

from nodeagent.engine.decoding import attention
from nodeagent.engine.decoding.fast import FastDecoder
from nodeagent.engine.decoding.rows import Row
from nodeagent.engine.tokens.rendering import Renderer
from nodeagent.protocol.rows import with_system

ROWS, TOKENS = 32, 5


def timed(answer, prompts):
    answer(prompts[ROWS:])
    began = time.monotonic()
    answers = answer(prompts[:ROWS])
    return ROWS / (time.monotonic() - began), answers


def ours(model, prompts):
    def answer(some):
        decoder.run(rows := [Row(prompt, TOKENS) for prompt in some])
        return [row.ids for row in rows]

    decoder = FastDecoder(model, 1024, lambda: None, 2**30)
    with attention.installed(model):
        return timed(answer, prompts)


def theirs(model, prompts):
    def answer(some):
        keys = [manager.add_request(prompt, max_new_tokens=TOKENS) for prompt in some]
        results = {each.request_id: each for each in (manager.get_result(timeout=300) for _ in keys)}
        return [results[key].generated_tokens for key in keys]

    how = GenerationConfig(do_sample=False, max_new_tokens=TOKENS, eos_token_id=-1)
    cache = ContinuousBatchingConfig(block_size=16, num_blocks=1024, max_batch_tokens=512)
    with model.continuous_batching_context_manager(how, continuous_batching_config=cache) as manager:
        return timed(answer, prompts)


def main(data):
    files = ["*.json", "*.safetensors", "*.txt"]
    folder = Path(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=files))
    renderer, system = Renderer(folder), (Path(data) / "snips/system.txt").read_text().strip()
    with (Path(data) / "snips/test.csv").open(encoding="utf-8") as file:
        texts = [row["text"] for row in csv.DictReader(file)][::10][: 2 * ROWS]
    prompts = [renderer.prompt(with_system([{"role": "user", "content": t}], system), None) for t in texts]
    model = AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    (own, mine), (other, given) = ours(model, prompts), theirs(model, prompts)
    same = sum(a == b for a, b in zip(mine, given, strict=True))
    print(f"{own:.1f} rows a second against {other:.1f}; {same} of {ROWS} answers are the same")


if __name__ == "__main__":
    main(*sys.argv[1:])
