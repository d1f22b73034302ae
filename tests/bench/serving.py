"""Serving, beside llama-server with the same round's Q8_0: `python -m tests.bench.serving DATA`.

DATA is the folder of public data. It trains SmolLM2-135M on SNIPS, and then asks each side in turn. No prompt
is asked twice. Long answers come from an adapter that has had one tiny step, and so still writes stories.
"""

import csv
import json
import random
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

from tests.bench.hubs import processes, running_hub
from tests.support.processes import wait_for
from tests.support.services import free_ports

STUDENT = "HuggingFaceTB/SmolLM2-135M-Instruct"
COLUMNS = ["--prompt-column", "text", "--answer-column", "intent"]
THREADS = 2
LONG = 200
WRITER = "You are a novelist. Write a very long story, with many chapters, about what the user says."


def promoted(hub, data, project, *recipe):
    files = ["--data", data / "train.csv", "--system-file", data / "system.txt"]
    how = ["--student", STUDENT, "--no-exam", "--no-gguf", "--validation-rows", 0, *recipe]
    round, file = hub.json("train", project, *files, *COLUMNS, *how, "--follow")["id"], hub.folder / project
    hub.api("POST", f"rounds/{round}/promote", {"override": True, "reason": "A benchmark."})
    hub.run("export", round, "--quant", "q8_0", "--follow")
    hub.run("rounds", "download", round, "--kind", "merged-gguf", "-o", file)
    return file


@contextmanager
def llama_server(file):
    url = f"http://127.0.0.1:{(port := free_ports(1)[0])}"
    flags = ["-m", file, "--port", str(port), "-np", "8", "-c", "8192", "-t", str(THREADS), "--jinja"]
    server = subprocess.Popen(["llama-server", *flags], stderr=subprocess.DEVNULL, stdout=subprocess.DEVNULL)

    def is_up():
        with suppress(httpx.TransportError):
            return httpx.get(f"{url}/health").is_success

    try:
        wait_for(is_up)
        yield httpx.Client(base_url=url, timeout=600)
    finally:
        server.kill()


def run(client, system, texts, clients):
    """Its seconds, and the answers."""

    def ask(text):
        messages = [{"role": "system", "content": system}, {"role": "user", "content": text}]
        body = {"model": "live", "messages": messages, "temperature": 0, "max_tokens": LONG}
        return client.post("/v1/chat/completions", json=body).raise_for_status().json()

    began = time.monotonic()
    with ThreadPoolExecutor(clients) as pool:
        answers = list(pool.map(ask, texts))
    return time.monotonic() - began, answers


def cpu_seconds(hub):
    return sum(sum(each.cpu_times()[:2]) for each in processes(hub))


def idle_share(hub):
    before = cpu_seconds(hub)
    time.sleep(10)
    return (cpu_seconds(hub) - before) / 10


def short_answers(hub, ours, theirs, system, fresh):
    warming = fresh(32)
    for client in (ours, theirs):
        run(client, system, warming, 8)
    idle = idle_share(hub)
    print(f"With no requests, the hub takes {idle:.1%} of a core, which is left out below.")
    for clients, count in ((1, 20), (8, 64)):
        rates, cpu, same = [], 0, 0
        for _ in range(3):
            asked, before = fresh(count), cpu_seconds(hub)
            mine = run(ours, system, asked, clients)
            cpu += cpu_seconds(hub) - before - idle * mine[0]
            other = run(theirs, system, asked, clients)
            rates.append((count / mine[0], count / other[0]))
            said = ([each["choices"][0]["message"]["content"] for each in side[1]] for side in (mine, other))
            same += sum(a == b for a, b in zip(*said, strict=True))
        own, llama = (statistics.median(side) for side in zip(*rates, strict=True))
        print(
            f"{clients} clients: {own:.1f} requests a second against {llama:.1f}, {own / llama:.2f} times; "
            f"hub CPU {1000 * cpu / (3 * count):.1f} ms each; {same} of {3 * count} answers are the same",
            flush=True,
        )


def long_answers(ours, theirs, fresh):
    for client in (ours, theirs):
        run(client, "Answer in one word.", ["Is snow white?"], 1)
    for clients, count in ((1, 2), (8, 8)):
        asked = [f"Write a long story about this: {text}" for text in fresh(count)]
        sides = [run(client, WRITER, asked, clients) for client in (ours, theirs)]
        tokens = [sum(each["usage"]["completion_tokens"] for each in answers) for _, answers in sides]
        own, llama = (total / seconds for total, (seconds, _) in zip(tokens, sides, strict=True))
        print(
            f"long, {clients} clients: {own:.0f} tokens a second against {llama:.0f}, of {json.dumps(tokens)}"
        )


def served(hub, project):
    hub.run("projects", "serve", project)
    token = hub.run("projects", "token", project, "bench", "--per-minute", 10**6).stdout.strip()
    return httpx.Client(base_url=hub.url, headers={"Authorization": f"Bearer {token}"}, timeout=600)


def main(data):
    data = Path(data).resolve() / "snips"
    with (data / "test.csv").open(encoding="utf-8") as file:
        texts = list(dict.fromkeys(row["text"] for row in csv.DictReader(file)))
    random.Random(0).shuffle(texts)

    def fresh(count):
        return [texts.pop() for _ in range(count)]

    with running_hub() as hub:
        hub.sign_up("ada", "--staff")
        hub.join("box", slow=False, OMP_NUM_THREADS=THREADS)
        stories = promoted(hub, data, "stories", "--max-steps", 1, "--lr", 1e-6)
        with llama_server(promoted(hub, data, "snips", "--max-steps", 30)) as theirs:
            short_answers(hub, served(hub, "snips"), theirs, (data / "system.txt").read_text().strip(), fresh)
        with llama_server(stories) as theirs:
            long_answers(served(hub, "stories"), theirs, fresh)


if __name__ == "__main__":
    main(*sys.argv[1:])
