"""Plays a machine's part in the protocol, with no engine, for tests of what the hub does."""

import hashlib
import json
import secrets

import numpy as np
from django.test import Client
from django.utils import timezone

from machines.fleet import bundle, joining
from machines.fleet.presence import Connection
from machines.models import Attempt
from nodeagent.protocol import adapter as adapter_files
from nodeagent.protocol import checkpoint
from nodeagent.protocol.events import Step, Validation
from nodeagent.protocol.exporting import ADAPTER_GGUF, MERGED_GGUF, MODELFILE, OLLAMA_REQUEST
from nodeagent.protocol.messages import ATTEMPT_HEADER, DeviceInfo, Events, Heartbeat, Inventory
from nodeagent.protocol.rows import answer_text
from nodeagent.protocol.specs import ADAPTER, ANSWERS, EXAM_ROWS, PAUSED, Answer, Recipe

REVISION = "f" * 64
CPU = DeviceInfo(key="cpu", name="CPU", total_mib=16000, free_mib=12000)


def gpu(index=0, free=15000):
    return DeviceInfo(key=f"cuda:{index}", name="T4", total_mib=16000, free_mib=free)


def right(row):
    return answer_text(row["references"][0])


def wrong(row):
    return f"no idea about {row['key']}"


def body(response):
    return b"".join(response)


def header(step, steps=100):
    names = ("student", "data", "tokenizer", "template", "system_prompt")
    return checkpoint.Header(
        identity=checkpoint.Identity(revision=REVISION, recipe=Recipe(), **dict.fromkeys(names, "x")),
        progress=checkpoint.Progress(step=step, steps=steps, pass_tokens=1024),
        adapter_config={"revision": None},
    )


def some_adapter():
    """A sound archive, unlike any other."""
    return adapter_files.pack(header(100), {"adapter/w": np.frombuffer(secrets.token_bytes(64), np.uint8)})


class StandIn:
    def __init__(self, person, name="box", gpus=(), programs=()):
        self.token = f"rhm_{secrets.token_hex(32)}"
        self.machine = joining.register(self.token, joining.mint(person.user, name=name)[1], "host")
        self.connection = Connection(self.token)
        self.inventory = Inventory(
            devices=[CPU, *gpus], ram_mib=16000, ram_free_mib=12000, disk_free_mib=50000, programs=programs
        )
        self.beats, self.held = 0, []
        self.beat()

    def beat(self, now=None, **fields):
        """Sends a heartbeat, and takes on what the hub has for it."""
        self.beats += 1
        beat = {
            "instance": "one",
            "agent": bundle.current().sha256,
            "inventory": self.inventory,
            "held": self.held,
        }
        orders = self.connection.heartbeat(Heartbeat(beat=self.beats, **beat | fields), now or timezone.now())
        self.held = [assignment.attempt for assignment in orders.assignments]
        return orders

    def take(self):
        """The attempt that it is given next, if any."""
        self.beat()
        self.beat()  # a device is free once the machine has said so
        self.attempt = Attempt.objects.filter(pk__in=self.held).first()
        return self.attempt

    def request(self, method, path, content=None):
        headers = {"Authorization": f"Bearer {self.token}", ATTEMPT_HEADER: str(self.attempt.pk)}
        data = content if isinstance(content, bytes) else json.dumps(content)
        return Client(headers=headers).generic(method, f"/api/v1/{path}", data, "application/json")

    def api(self, method, path, content=None):
        response = self.request(method, path, content)
        assert response.status_code == 200, response.content
        return response.json()

    def rows(self, name):
        file = next(each for each in self.api("GET", "node/attempt")["inputs"] if each["name"] == name)
        return [
            json.loads(line)
            for line in body(self.request("GET", f"node/attempt/files/{file['id']}")).splitlines()
        ]

    def send(self, *events, first=None):
        self.attempt.refresh_from_db()
        batch = Events(attempt=self.attempt.pk, first=first or self.attempt.events_count + 1, events=events)
        return self.connection.events(batch, timezone.now())

    def steps(self, first, last, steps=100):
        return self.send(
            *(Step(step=n, steps=steps, loss=1 / n, text=f"step {n}") for n in range(first, last + 1))
        )

    def upload(self, name, content):
        ref = {"name": name, "size": len(content), "sha256": hashlib.sha256(content).hexdigest()}
        upload = self.api("POST", "uploads", ref)
        self.api("PUT", f"uploads/{upload['id']}?offset=0", content)
        return ref | {"id": upload["id"]}

    def checkpoint(self, step, steps=100):
        ref = self.upload(
            f"step-{step}", checkpoint.dump(header(step, steps), {"adapter/w": np.full(4, step, np.float32)})
        )
        self.api("POST", "node/attempt/checkpoints", ref | {"step": step})

    def report(self, outcome, outputs=None, **result):
        files = [self.upload(name, content) for name, content in (outputs or {}).items()]
        result = {"outcome": outcome, "outputs": list(outputs or {}), **result}
        self.api("POST", "node/attempt/report", {"result": result, "files": files})

    def finish_training(self):
        self.report("done", {ADAPTER: some_adapter()}, summary={"step": 100, "revision": REVISION})

    def finish_run(self, loss, steps=100):
        """Trains a run of a search up to its pause."""
        job = self.attempt.job
        step = min(job.spec["pause_at"], steps)
        self.steps((job.checkpoint_step or 0) + 1, step, steps)
        self.send(Validation(step=step, loss=loss))
        weights = {"adapter/w": np.full(4, job.spec["recipe"]["lr"], np.float32)}
        paused = {PAUSED: checkpoint.dump(header(step, steps), weights)}
        self.report("done", paused, summary={"step": step, "revision": REVISION, "validation_loss": loss})

    def confidence(self, row):
        return None

    def finish_sitting(self, answer):
        rows = self.rows(EXAM_ROWS)
        answers = [
            Answer(row=n, text=answer(row) if "messages" in row else "", nats=5.0, reference_tokens=2)
            for n, row in enumerate(rows)
        ]
        for each, row in zip(answers, rows, strict=True):
            each.confidence = self.confidence(row)
            if "rejected" in row:  # it prefers the answer that it gives
                each.rejected_nats = 1000.0 if each.text == right(row) else 0.0
        content = "".join(each.model_dump_json() + "\n" for each in answers).encode()
        wanted = self.attempt.job.spec["precision"].replace("auto", "fp32")
        summary = {"revision": REVISION, "rows_per_second": 2.0}
        summary["precision"] = wanted if self.attempt.job.spec["runtime"] == "transformers" else ""
        self.report("done", {ANSWERS: content}, summary=summary)

    def finish_export(self):
        names = [MERGED_GGUF, MODELFILE, OLLAMA_REQUEST] if self.attempt.job.spec["quant"] else [ADAPTER_GGUF]
        outputs = {name: b"GGUF" + secrets.token_bytes(60) for name in names}
        self.report("done", outputs, summary={"versions": {"gguf": "0.19"}, "notes": []})

    def finish_check(self, *verdicts, detail="It is so."):
        comparisons = [
            {"name": f"Part {n}", "verdict": each, "detail": detail} for n, each in enumerate(verdicts)
        ]
        self.report("done", summary={"check": {"comparisons": comparisons, "facts": {"Device": detail}}})

    def work(self, adapter=right, bare=wrong, exported=right):
        """Does every job that comes. Each argument gives a model's answer to an exam row."""
        while attempt := self.take():
            if attempt.job.kind == "train":
                self.steps(1, 3)
                self.finish_training()
            elif attempt.job.kind == "export":
                self.finish_export()
            elif attempt.job.spec["runtime"] == "llama.cpp":
                self.finish_sitting(exported)
            else:
                self.finish_sitting(adapter if attempt.job.sitting.adapter else bare)
