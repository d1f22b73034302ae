"""The whole loop on CLINC: `python -m tests.bench.loop DATA [--test-rows N] [--epochs X]`.

A stand-in teacher knows the labels. The training texts pass through an empty project, a scheduled round
learns from them, and unseen test rows are asked under `sure`. Then rows that fit no class are mixed in.
"""

import argparse
import csv
import random
import time
from contextlib import closing
from pathlib import Path

from tests.bench.hubs import running_hub
from tests.support.chat_service import ChatService
from tests.support.loop import Loop

STUDENT = "HuggingFaceTB/SmolLM2-135M-Instruct"
OUT_OF_SCOPE = "out_of_scope"
STRETCH = 200


def read(path):
    with path.open(encoding="utf-8") as file:
        rows = {row["text"]: row.get("intent") or OUT_OF_SCOPE for row in csv.DictReader(file)}
    return dict(random.Random(0).sample(list(rows.items()), len(rows)))


def report(what, loop, labels, texts):
    given = [(text, said) for text, said in zip(texts, loop.replay(texts), strict=True) if said is not None]
    wrong, now = sum(said != labels[text] for text, said in given), loop.serving()
    checks = now["last_hour"]["checked"]
    print(
        f"{what}: of {len(texts):,}, the adapter answers {len(given) / len(texts):.1%}, and "
        f"{wrong / len(texts):.1%} are wrong. The route is {now['route']}, after {checks} checks.",
        flush=True,
    )
    return {text for text, _ in given}, now["route"]


def main(data, test_rows, epochs, check_share, stretches):
    train, test, odd = (read(data / f"clinc/{name}.csv") for name in ("train", "test", "out-of-scope"))
    labels, unseen, odd = test | odd | train, [text for text in test if text not in train], list(odd)
    with closing(ChatService(labels.get)) as service, running_hub() as hub:
        loop, began = Loop(hub.sign_up("ada", "--staff"), service), time.monotonic()
        report("Training texts", loop, labels, list(train))
        hub.join("box", slow=False, OMP_NUM_THREADS=2)
        round = loop.learn("--student", STUDENT, "--epochs", epochs, seconds=7200)
        print(f"{time.monotonic() - began:.0f} s, {round['steps']} steps: it scores {round['score']:.1%}.")
        print(loop.take_over("--max-error", 0.03, "--check-share", check_share)["standing"], flush=True)
        report("Unseen test rows", loop, labels, unseen[:test_rows])
        for number in range(stretches):
            strange = odd[number * STRETCH // 2 :][: STRETCH // 2]
            mixed = strange + unseen[test_rows + number * STRETCH // 2 :][: STRETCH // 2]
            answered, route = report(
                "Half out of scope", loop, labels, random.Random(0).sample(mixed, len(mixed))
            )
            print(f"  It has answered {len(answered & set(strange))} of those {len(strange)}.", flush=True)
            if route != "sure":
                break


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--test-rows", type=int, default=1500)
    parser.add_argument("--epochs", type=float, default=1)
    parser.add_argument("--check-share", type=float, default=0.5)
    parser.add_argument("--stretches", type=int, default=5)
    main(**vars(parser.parse_args()))
