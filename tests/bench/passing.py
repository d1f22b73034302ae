"""What the hub adds to a teacher, and a million kept requests: `python -m tests.bench.passing`."""

import http.client
import json
import sqlite3
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import httpx

from tests.bench.hubs import running_hub
from tests.bench.serving import cpu_seconds
from tests.support.chat_service import ChatService
from tests.support.loop import SYSTEM, Loop

RATE, SECONDS, KEPT = 100, 20, 1_000_000
VARIED = {"id": "null", "uid": "'c' || n", "prompt": "'item ' || n || ' is red'"}
VARIED |= {"rank": "(n * 7919 % 10007) / 10007.0 - 2 * (n % 20 = 0)", "has_secret": "n % 5000 = 0"}


def timed(connection, token, number):
    turns = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": f"item {number} is red"}]
    body, began = json.dumps({"model": "m", "messages": turns}).encode(), time.monotonic()
    connection.request("POST", "/v1/chat/completions", body, {"Authorization": f"Bearer {token}"})
    response = connection.getresponse()
    assert response.status == 200 and response.read()
    return 1000 * (time.monotonic() - began)


def added(hub, service, token):
    sides = [http.client.HTTPConnection("127.0.0.1", port) for port in (hub.port, service.server_port)]
    through, direct = zip(*([timed(side, token, n) for side in sides] for n in range(500)), strict=True)
    print(
        f"Passing through adds {statistics.median(through) - statistics.median(direct):.1f} ms at the median."
    )


def load(hub, service, token):
    """Requests come at fixed times, each on a new connection, whether or not earlier ones are answered."""

    def ask(number):
        time.sleep(max(0, began + number / RATE - time.monotonic()))
        with closing(http.client.HTTPConnection("127.0.0.1", hub.port)) as connection:
            timed(connection, token, number)
        return 1000 * (time.monotonic() - began - number / RATE)

    service.seconds, before, began = 1, cpu_seconds(hub), time.monotonic()
    with ThreadPoolExecutor(400) as pool:
        times = sorted(pool.map(ask, range(RATE * SECONDS)))
    cpu = 1000 * (cpu_seconds(hub) - before) / len(times)
    median, p95 = (times[int(share * len(times))] for share in (0.5, 0.95))
    print(f"{RATE} a second, 1 s each: median {median:.0f} ms, p95 {p95:.0f} ms, {cpu:.1f} ms of CPU.")


def tab(hub):
    with closing(sqlite3.connect(hub.home / "hub.sqlite3", timeout=60)) as database, database:
        names = [row[1] for row in database.execute("pragma table_info(training_keptrequest)")]
        columns = ", ".join(VARIED.get(name, f'"{name}"') for name in names)
        database.execute("pragma cache_size=-1000000")
        database.execute(
            f"with recursive count(n) as (select 1 union all select n + 1 from count where n < {KEPT}) "
            f"insert into training_keptrequest select {columns} from count, "
            "(select * from training_keptrequest limit 1)"
        )
    browser = httpx.Client(base_url=hub.url, headers={"Cookie": hub.cookie()}, timeout=60)
    queries = [f"show={name}" for name in ("review", "disagreements", "waiting", "secrets", "all")]
    for query in [*queries, "page=200", "q=red", "q=nowhere", "show=disagreements&q=item+9"]:
        times = [browser.get(f"/projects/1/requests/?{query}").raise_for_status().elapsed for _ in range(5)]
        print(f"Requests tab, {query}: {1000 * sorted(times)[2].total_seconds():.0f} ms")


if __name__ == "__main__":
    with closing(ChatService()) as service, running_hub() as hub:
        hub.shell(f"from training.models import *; AllowedService(address={service.address!r}).save()")
        token = Loop(hub, service).token
        added(hub, service, token)
        load(hub, service, token)
        tab(hub)
