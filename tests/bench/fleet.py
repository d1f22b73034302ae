"""Many simulated machines send steps to a real hub, while a browser's socket watches one round.

    python -m tests.bench.fleet [--machines 500] [--seconds 60] [--scaled]

They keep to the agent's rules: a heartbeat every five seconds, and one batch of events in flight. They share
the computer with the hub, so they write WebSocket frames themselves, which takes a tenth of a library's time.
"""

import argparse
import asyncio
import json
import re
import time
from pathlib import Path

import numpy as np
from websockets.asyncio.client import connect

from tests.bench.hubs import processes, running_hub
from tests.support.long_round import write_data

RATE, SLOTS, BEAT_SECONDS = 10, 10, 5  # events a second; the machines take turns in SLOTS groups
PAGE_SCRIPT = Path(__file__).parents[2] / "static/roundhouse/round.js"
JOIN = """
import json, secrets
from django.db import transaction
from machines.fleet import bundle, joining
from webapp.accounts.models import User
owner, tokens = User.objects.get(), ["rhm_" + secrets.token_hex(32) for _ in range({count})]
with transaction.atomic():
    for number, token in enumerate(tokens):
        joining.register(token, joining.mint(owner, name=f"m{{number}}")[1], "")
print(json.dumps([tokens, bundle.current().sha256]))
"""
QUEUE = """
from machines.models import Job
from webapp.accounts.models import User
owner = User.objects.get()
Job.objects.bulk_create(Job(owner=owner, kind="train", title="load") for _ in range({count}))
"""
STEP = (
    '{"at":%.6f,"text":"step %d/100000  loss 0.4213  1,234 tokens/s","kind":"step","step":%d,"steps":100000,'
    '"loss":0.4213,"epoch":0.25,"lr":0.0002,"grad_norm":0.91,"tokens_per_second":1234.5,'
    '"peak_memory_mib":3600,"seconds_left":512.5}'
)


class Machine(asyncio.Protocol):
    def __init__(self, token, agent):
        self.token, self.agent, self.buffer, self.open = token, agent, b"", False
        self.attempt, self.beats, self.stored, self.in_flight, self.lost = None, 0, 0, False, False
        self.answered = False
        self.made, self.waits = [], []  # when each event was made, and how long its acknowledgement took

    def connection_made(self, transport):
        self.transport = transport
        transport.write(
            "GET /ws/machine/ HTTP/1.1\r\nHost: hub\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
            f"Sec-WebSocket-Key: {'A' * 22}==\r\nSec-WebSocket-Version: 13\r\n"
            f"Authorization: Bearer {self.token}\r\n\r\n".encode()
        )

    def connection_lost(self, error):
        self.lost = True

    def write(self, payload, opcode=1):
        size = len(payload)
        length = bytes([128 | size]) if size < 126 else b"\xfe" + size.to_bytes(2)
        self.transport.write(bytes([128 | opcode]) + length + bytes(4) + payload)  # a mask of zeros

    def data_received(self, data):
        self.buffer += data
        if not self.open and b"\r\n\r\n" in self.buffer:
            self.open, self.buffer = True, self.buffer.partition(b"\r\n\r\n")[2]
            self.beat()
        while self.open and len(self.buffer) >= 2:
            start, size = (
                (4, int.from_bytes(self.buffer[2:4])) if self.buffer[1] == 126 else (2, self.buffer[1])
            )
            if len(self.buffer) < start + size:
                return
            opcode, payload = self.buffer[0] & 15, self.buffer[start : start + size]
            self.buffer = self.buffer[start + size :]
            if opcode == 9:
                self.write(payload, opcode=10)
            elif opcode == 1:
                self.hear(json.loads(payload))

    def hear(self, message):
        self.answered = True
        if message["type"] == "ack":
            now = time.time()
            self.waits += [now - at for at in self.made[self.stored : message["stored"]]]
            self.stored, self.in_flight = message["stored"], False
            self.send_events()
        elif message["assignments"]:
            self.attempt = message["assignments"][0]["attempt"]

    def beat(self):
        self.beats += 1
        cpu = {"key": "cpu", "name": "CPU", "total_mib": 64000, "free_mib": 60000 - self.beats}
        inventory = {
            "devices": [cpu],
            "ram_mib": 64000,
            "ram_free_mib": cpu["free_mib"],
            "disk_free_mib": 99999,
        }
        beat = {"type": "heartbeat", "beat": self.beats, "instance": "one", "agent": self.agent}
        held = [self.attempt] if self.attempt else []
        self.write(json.dumps(beat | {"inventory": inventory, "held": held}).encode())

    def step(self):
        self.made.append(time.time())
        self.send_events()

    def send_events(self):
        if not self.in_flight and (unsent := self.made[self.stored : self.stored + 200]):
            self.in_flight, first = True, self.stored + 1
            events = ",".join(STEP % (at, step, step) for step, at in enumerate(unsent, first))
            self.write(
                f'{{"type":"events","attempt":{self.attempt},"first":{first},"events":[{events}]}}'.encode()
            )


async def keep_beating(machines):
    start = time.monotonic()
    for tick in range(10**9):
        await asyncio.sleep(start + tick * BEAT_SECONDS / 100 - time.monotonic())
        for machine in machines[tick % 100 :: 100]:
            if machine.open:
                machine.beat()


async def make_steps(machines, seconds):
    start = time.monotonic()
    for tick in range(seconds * RATE * SLOTS):
        await asyncio.sleep(start + tick / (RATE * SLOTS) - time.monotonic())
        for machine in machines[tick % SLOTS :: SLOTS]:
            machine.step()
    return time.monotonic() - start


async def watch(url, round_id, cookie, seen):
    """As the round's page does, with its pause between messages."""
    pause = int(re.search(r"pause: (\d+)", PAGE_SCRIPT.read_text())[1]) / 1000
    address, cursor = f"{url.replace('http', 'ws')}/ws/rounds/{round_id}/", ""
    async with connect(address, origin=url, additional_headers={"Cookie": cookie}) as socket:
        while True:
            await socket.send(json.dumps(cursor))
            news = json.loads(await socket.recv())
            seen += [
                (line["text"], time.time() - line["at"]) for line in news["lines"] if line["kind"] == "step"
            ]
            cursor = news["cursor"]
            await asyncio.sleep(pause)


async def until(check, what, seconds=120):
    give_up = time.monotonic() + seconds
    while not check():
        assert time.monotonic() < give_up, f"Gave up waiting for {what}."
        await asyncio.sleep(0.1)


def cpu_seconds(hub):
    return sum(sum(process.cpu_times()[:2]) for process in processes(hub))


async def run(hub, machines, round_id, seconds):
    ports = list(getattr(hub, "ports", {"": hub.port}).values())
    cookie, seen, start = hub.cookie(), [], time.monotonic()
    for number, machine in enumerate(machines):
        await asyncio.get_running_loop().create_connection(
            lambda machine=machine: machine, "127.0.0.1", ports[number % len(ports)]
        )
    async with asyncio.TaskGroup() as tasks:
        beside = [tasks.create_task(keep_beating(machines))]
        await until(lambda: all(machine.answered for machine in machines), "every machine to be heard")
        print(
            f"{len(machines)} machines that connected at once were heard in {time.monotonic() - start:.1f} s"
        )
        await asyncio.to_thread(hub.shell, QUEUE.format(count=len(machines) - 1))
        start = time.monotonic()
        await until(lambda: all(machine.attempt for machine in machines), "every machine to have a job")
        print(f"as many jobs, queued at once, were placed in {time.monotonic() - start:.1f} s")
        beside.append(tasks.create_task(watch(hub.url, round_id, cookie, seen)))
        await asyncio.sleep(2)
        spent, own = cpu_seconds(hub), time.process_time()
        took = await make_steps(machines, seconds)
        await until(lambda: all(m.stored == len(m.made) or m.lost for m in machines), "acknowledgements")
        spent, own = cpu_seconds(hub) - spent, time.process_time() - own
        await until(lambda: len(seen) >= seconds * RATE, "the browser")
        for task in beside:
            task.cancel()
    assert not any(machine.lost for machine in machines), "The hub closed a machine's socket."
    assert [int(text.split()[1].partition("/")[0]) for text, _ in seen] == list(range(1, seconds * RATE + 1))
    events = len(machines) * seconds * RATE
    print(
        f"{events:,} events in {took:.1f} s; the hub's CPU time for each: {spent / events * 1e6:.0f} µs",
        end="",
    )
    print(f" (the simulation's: {own / events * 1e6:.0f} µs)")
    show("made to acknowledged", [wait for machine in machines for wait in machine.waits])
    show("made to the browser", [wait for _, wait in seen])


def show(what, seconds):
    p50, p95, worst = np.percentile(seconds, [50, 95, 100]) * 1000
    print(f"{what:22} p50 {p50:5.0f} ms   p95 {p95:5.0f} ms   worst {worst:5.0f} ms")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--machines", type=int, default=500)
    parser.add_argument("--seconds", type=int, default=60)
    parser.add_argument("--scaled", action="store_true", help="two web processes, a worker and beat")
    options = parser.parse_args()
    with running_hub(options.scaled) as hub:
        data = write_data(hub.folder / "data.csv")
        round = hub.json("train", "watched", "--student", "/models/any", "--data", data, "--no-exam")
        tokens, agent = json.loads(hub.shell(JOIN.format(count=options.machines)))
        asyncio.run(run(hub, [Machine(token, agent) for token in tokens], round["id"], options.seconds))
        counts = "count(*), count(distinct step), min(step), max(step)"
        stored = hub.sql(f"select {counts} from machines_event where kind = 'step' group by job_id")
        each = options.seconds * RATE
        assert stored == [(each, each, 1, each)] * options.machines, "Events were lost or doubled."
        print("every event is stored once")


if __name__ == "__main__":
    main()
