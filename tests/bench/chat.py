"""Times the first token of warm answers: `python -m tests.bench.chat MODEL EXAM.jsonl`.

It asks the hub that ROUNDHOUSE_URL and ROUNDHOUSE_TOKEN name, which needs a free machine.
"""

import json
import os
import statistics
import sys
import time
from pathlib import Path

from openai import OpenAI

ROWS = 20


def main(model, exam):
    client = OpenAI(base_url=f"{os.environ['ROUNDHOUSE_URL']}/v1", api_key=os.environ["ROUNDHOUSE_TOKEN"])

    def first_token(line):
        began = time.monotonic()
        chunks = client.chat.completions.create(
            model=model, messages=json.loads(line)["messages"], stream=True
        )
        return min([time.monotonic() - began for chunk in chunks if chunk.choices[0].delta.content])

    first, *warm = map(first_token, Path(exam).read_text().splitlines()[: ROWS + 1])
    print(f"first: {first:.1f} s")
    print(f"warm: median {statistics.median(warm):.2f} s, from {min(warm):.2f} to {max(warm):.2f} s")


if __name__ == "__main__":
    main(*sys.argv[1:])
