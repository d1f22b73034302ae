"""How soon `roundhouse serve` is ready, and how soon a real, idle machine takes a job that is queued.

python -m tests.bench.starting [--scaled]
"""

import argparse
import statistics
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import httpx

from tests.bench.hubs import running_hub
from tests.support.long_round import write_data
from tests.support.processes import BIN, Program, environment, wait_for
from tests.support.services import free_ports

RUNS = 3


def seconds_until_healthy(folder):
    [port], start = free_ports(1), time.perf_counter()
    command = [BIN / "roundhouse", "serve", "--port", str(port)]
    hub = Program(command, folder / "hub.log", environment(ROUNDHOUSE_HOME=folder / "hub"))
    try:
        with httpx.Client() as client:
            while hub.process.poll() is None:
                with suppress(httpx.ConnectError):
                    if client.get(f"http://127.0.0.1:{port}/healthz").is_success:
                        return time.perf_counter() - start
                time.sleep(0.02)
        raise SystemExit(hub.output)
    finally:
        hub.kill()


def seconds_until_taken(hub, node, dataset):
    """From the job's `Queued` event until the agent has fetched its briefing and written it down."""
    wait_for(lambda: hub.machine(node.name)["state"] == "idle" and not list(node.home.glob("*/jobs/*")))
    new = {"project": "p", "student": "/models/any", "datasets": [dataset], "no_exam": True}
    path = f"rounds/{hub.api('POST', 'rounds', new)['id']}"
    taken = wait_for(lambda: list(node.home.glob("*/jobs/*/spec.json")))[0].stat().st_mtime
    [queued] = [
        line["at"] for line in hub.api("GET", f"{path}/log")["lines"] if line["text"].startswith("Queued")
    ]
    hub.api("POST", f"{path}/cancel")
    return taken - queued


def show(what, seconds):
    print(f"{what:32} median {statistics.median(seconds):5.2f} s   worst {max(seconds):5.2f} s", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--scaled", action="store_true", help="only the second, on a scaled hub")
    if not (scaled := parser.parse_args().scaled):
        first, later = [], []
        for _ in range(1 + RUNS):  # the first compiles the bytecode, as installing does
            with tempfile.TemporaryDirectory() as folder:
                first.append(seconds_until_healthy(Path(folder)))
                later.append(seconds_until_healthy(Path(folder)))
        show("ready, from an empty folder", first[1:])
        show("ready, at a later start", later[1:])
    with running_hub(scaled) as hub:
        node = hub.join("idle", slow=False).wait_until_connected()
        hub.run("train", "p", "--student", "/models/any", "--data", write_data(hub.folder / "data.csv"))
        hub.run("rounds", "cancel", hub.json("rounds", "list")[0]["id"])
        dataset = hub.json("datasets", "list")[0]["id"]
        show("from queued to accepted", [seconds_until_taken(hub, node, dataset) for _ in range(10)])


if __name__ == "__main__":
    main()
