"""A round of a tiny model that lasts long enough to be broken, and the checks that it came out whole."""

import hashlib
import io
import tarfile
import time
from itertools import groupby

from tests.support.processes import wait_for

WORDS = ["red", "green", "blue", "amber"]
STEPS = 400
UNFINISHED = ("queued", "running")


def write_data(path, rows=90, start=0):
    lines = [f"item {n} is {WORDS[n % 4]},{WORDS[n % 4]}" for n in range(start, start + rows)]
    path.write_text("\n".join(["prompt,completion", *lines, ""]))
    return path


class LongRound:
    def __init__(self, hub, student, *flags, steps=STEPS, exam=False, data=None):
        self.hub, self.steps = hub, steps
        recipe = ["--max-steps", steps, "--batch-size", 4, "--lr", 0.002, "--checkpoint-every", 1]
        # An exam of other rows leaves the training rows, and so the weights, as they are without one.
        recipe += ["--exam", write_data(hub.folder / "exam.csv", 40, start=1000)] if exam else ["--no-exam"]
        recipe += ["--no-gguf"]
        data = data or write_data(hub.folder / "data.csv")
        self.id = hub.json("train", "long", "--student", student, "--data", data, *recipe, *flags)["id"]

    def now(self):
        return self.hub.api("GET", f"rounds/{self.id}")

    def until(self, check):
        """Patience runs out only while the round stands still, so a long one may take its time."""
        round = self.now()

        def moved():
            now = self.now()
            return (check(now) or now["step"] != round["step"] or now["state"] not in UNFINISHED) and now

        while not check(round):
            assert round["state"] in UNFINISHED, round
            time.sleep(0.5)
            round = wait_for(moved, check.__code__)
        return round

    def until_state(self, state):
        return self.until(lambda round: round["state"] == state)

    def until_checkpoint(self, beyond=5):
        return self.until(lambda round: (round["checkpoint_step"] or 0) > beyond)

    def until_training_on(self, node):
        def training(round):
            last = round["attempts"][-1] if round["attempts"] else {}
            return last.get("machine") == node.name and last["state"] == "live" and last["last_step"]

        return self.until(training)

    def log(self):
        return self.hub.client.http.get(f"rounds/{self.id}/log.txt").raise_for_status().text

    def finish(self):
        for node in self.hub.nodes:
            node.control("slow", False)
        round = self.until_state("done")
        self.check_events()
        return round

    def weights(self):
        archive = self.hub.client.http.get(f"rounds/{self.id}/download").raise_for_status().content
        with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
            return hashlib.sha256(tar.extractfile("adapter_model.safetensors").read()).hexdigest()

    def check_events(self):
        """Against the acknowledgements that the proxies overheard, and the steps that must have been."""
        hub = self.hub
        [(job,)] = hub.sql("select job_id from training_round where id = ?", self.id)
        events = hub.sql(
            "select number, attempt_number, kind, step from machines_event where job_id = ? order by 1", job
        )
        assert [number for number, *_ in events] == list(range(1, len(events) + 1))
        attempts = hub.sql("select id, number, events_count from machines_attempt where job_id = ?", job)
        overheard = {pk: max(node.proxy.acknowledged.get(pk, 0) for node in hub.nodes) for pk, *_ in attempts}
        assert any(overheard.values())
        for pk, number, count in attempts:
            stored = [e for e in events if e[1] == number and e[2] != "checkpoint"]
            assert len(stored) == count >= overheard[pk]
        steps = [(attempt, step) for _, attempt, kind, step in events if kind == "step"]
        for _, own in groupby(steps, lambda pair: pair[0]):
            taken = [step for _, step in own]
            assert taken == list(range(taken[0], taken[-1] + 1))
        assert steps[-1][1] == self.now()["steps"]
        drawn = [step for step, _ in hub.api("GET", f"rounds/{self.id}/chart")["loss"]]
        assert drawn == sorted(set(drawn))
