"""Import time, memory and page latency of a real hub, and how soon it refuses what is too large.

    python tests/bench/importing.py [--megabytes 20 60 200]

Each size gets a hub of its own, so that the peak memory is that import's.
"""

import argparse
import gzip
import json
import os
import secrets
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import numpy as np
import psutil
from readers import GIB, chat, pairs

from nodeagent import transfers
from nodeagent.client import Client
from nodeagent.protocol.errors import Refusal

ROUNDHOUSE = Path(sys.executable).with_name("roundhouse")
USER = "bench"


@contextmanager
def running_hub():
    """Gives the hub's process, a client of its API, and a signed-in browser."""
    with tempfile.TemporaryDirectory() as home:
        env = {name: value for name, value in os.environ.items() if not name.startswith("ROUNDHOUSE_")}
        env["ROUNDHOUSE_HOME"] = home
        with psutil.Popen(
            [ROUNDHOUSE, "serve", "--port", "0", "--json"], env=env, stdout=subprocess.PIPE
        ) as hub:
            try:
                said = json.loads(hub.stdout.readline())
                browser = first_account(said["url"], said["setup_link"])
                token = subprocess.check_output([ROUNDHOUSE, "token", USER], env=env, text=True).strip()
                yield hub, Client(said["url"], {"Authorization": f"Bearer {token}"}), browser
            finally:
                hub.terminate()


def first_account(url, link):
    browser, password = httpx.Client(base_url=url, timeout=120), secrets.token_hex(16)
    browser.get(link)
    form = {"username": USER, "password1": password, "password2": password}
    browser.post(link, data=form | {"csrfmiddlewaretoken": browser.cookies["csrftoken"]})
    browser.get("/datasets/").raise_for_status()
    return browser


def bring(client, path):
    """The dataset once its import has ended, and the seconds that the upload and the import took."""
    start = time.perf_counter()
    with path.open("rb") as file:
        upload = transfers.upload(client, file, path.name, lambda *_: None)[0]
    uploaded = time.perf_counter()
    dataset = client.once("POST", "datasets", json={"upload": upload})
    while dataset["state"] == "importing":
        time.sleep(0.2)
        dataset = client.once("GET", f"datasets/{dataset['id']}")
    return dataset, uploaded - start, time.perf_counter() - uploaded


def watch(hub, browser, ended, latencies, memory):
    while not ended.wait(0.1):
        start = time.perf_counter()
        status = browser.get("/datasets/").status_code
        latencies.append(1000 * (time.perf_counter() - start) if status == 200 else np.inf)
        memory.append(hub.memory_info().rss)


def peak_bytes(hub, sampled):
    """Linux keeps the true peak; elsewhere the samples must do."""
    status = Path(f"/proc/{hub.pid}/status")
    return int(status.read_text().split("VmHWM:")[1].split()[0]) * 1024 if status.exists() else max(sampled)


def measure(folder, megabytes):
    path = folder / "rows.jsonl"
    with path.open("w", encoding="utf-8") as file:
        file.writelines(chat(*pair) + "\n" for pair in pairs(megabytes, 150))
    with running_hub() as (hub, client, browser):
        ended, latencies, memory = threading.Event(), [], []
        watcher = threading.Thread(target=watch, args=(hub, browser, ended, latencies, memory))
        watcher.start()
        try:
            dataset, upload_seconds, seconds = bring(client, path)
        finally:
            ended.set()
            watcher.join()
        if dataset["state"] != "ready":
            sys.exit(dataset["reason"])
        print(
            f"{megabytes:4} MB {dataset['report']['kept']:9,} rows  upload {upload_seconds:5.1f} s  "
            f"import {seconds:5.1f} s  peak {peak_bytes(hub, memory) / 1e6:4.0f} MB  "
            f"page worst {max(latencies):5.0f} ms, p95 {np.percentile(latencies, 95):4.0f} ms",
            flush=True,
        )


def past_the_limits(folder):
    bomb, row = folder / "bomb.jsonl.gz", (chat("Again?", "Again.") + "\n").encode()
    bomb.write_bytes(gzip.compress(row * (GIB // 64 // len(row))) * 256)
    with running_hub() as (_, client, _):
        start = time.perf_counter()
        try:
            client.once("POST", "uploads", json={"name": "huge.jsonl", "size": 2 * GIB})
        except Refusal as refusal:
            print(f"upload of 2 GiB   {time.perf_counter() - start:5.2f} s  {refusal}")
        else:
            sys.exit("An upload past the limit was accepted.")
        dataset, _, seconds = bring(client, bomb)
        print(f"gzip of 4 GiB     {seconds:5.2f} s  {dataset['reason'] or sys.exit('It was imported.')}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--megabytes", type=int, nargs="*", default=[20, 60, 200])
    sizes = parser.parse_args().megabytes
    with tempfile.TemporaryDirectory() as folder:
        for megabytes in sizes:
            measure(Path(folder), megabytes)
        past_the_limits(Path(folder))


if __name__ == "__main__":
    main()
