"""Trains through faults that come at random, and compares the adapter with an unbroken run's."""

import random
import signal
import time
from collections import Counter

from tests.support.long_round import LongRound
from tests.support.processes import wait_for

LEASE = 4
STEPS_FOR_A_FAULT = 100


class Chaos:
    def __init__(self, hub, student, seed, steps):
        self.hub, self.chance, self.tally = hub, random.Random(seed), Counter()
        self.nodes = [hub.join("first"), hub.join("second")]
        self.round = LongRound(hub, student, steps=steps)

    def run(self, faults, say=lambda text: None):
        kinds = sorted(name for name in dir(self) if name.startswith("fault_"))
        for count in range(1, faults + 1):
            # A fault comes only after a new checkpoint: three attempts without one would fail the round.
            round = self.round.until_checkpoint(self.round.now()["checkpoint_step"] or 0)
            self.slow(True)
            time.sleep(self.chance.uniform(0, 0.5))
            name = self.chance.choice(kinds)
            say(f"{count}/{faults} at step {round['step']}: {name.removeprefix('fault_')}")
            getattr(self, name)(self.working())
            self.tally[name.removeprefix("fault_")] += 1
        return self.round.finish()

    def slow(self, on):
        for node in self.nodes:
            node.control("slow", on)

    def working(self):
        name = self.round.until_state("running")["attempts"][-1]["machine"]
        return next(node for node in self.nodes if node.name == name)

    def outage(self):
        time.sleep(self.chance.uniform(0.2, 2 * LEASE))

    def fault_machine_killed_for_good(self, node):
        node.kill()
        self.nodes[self.nodes.index(node)] = self.hub.join(f"fresh-{len(self.hub.nodes)}")

    def fault_agent_killed_in_a_save(self, node):
        node.control("saving", False)
        node.control("hold-save")
        wait_for((node.controls / "saving").exists)
        node.kill()
        node.control("hold-save", False)
        node.start()

    def fault_agent_killed_in_an_upload(self, node):
        node.proxy.hold_next_upload()
        wait_for(node.proxy.holding.is_set)
        node.kill()
        node.proxy.restore()
        node.start()

    def fault_engine_killed(self, node):
        node.engine().send_signal(signal.SIGABRT)

    def fault_machine_asked_to_leave(self, node):
        node.process.terminate()
        assert node.status() == 0
        node.start()

    def fault_machine_frozen(self, node):
        node.signal_all(signal.SIGSTOP)
        self.outage()
        node.signal_all(signal.SIGCONT)

    def fault_network_cut(self, node):
        node.proxy.cut()
        self.outage()
        node.proxy.restore()

    def fault_connections_reset(self, node):
        node.proxy.reset()

    def fault_hub_killed(self, node):
        self.without_hub(self.outage)

    def fault_hub_killed_in_an_upload(self, node):
        node.proxy.hold_next_upload()
        wait_for(node.proxy.holding.is_set)
        self.without_hub(node.proxy.restore)

    def without_hub(self, meanwhile):
        self.hub.server.kill()
        meanwhile()
        self.hub.start()
        for node in self.nodes:
            if node.process.poll() is not None:  # it was still joining, and said that the hub is away
                node.start()

    def fault_stopped_and_resumed(self, node):
        self.hub.run("rounds", "stop", self.round.id)
        self.hub.run("rounds", "resume", self.round.id)

    def fault_checkpoint_corrupted(self, node):
        self.hub.run("rounds", "stop", self.round.id)
        corrupt_newest_checkpoint(self.hub)
        self.hub.run("rounds", "resume", self.round.id)
        self.round.until(
            lambda round: round["attempts"][-1]["state"] == "live" and round["attempts"][-1]["last_step"]
        )


def corrupt_newest_checkpoint(hub):
    """Flips one bit of a weight, which leaves the file readable. Returns its step and the one before."""
    rows = hub.sql(
        "select step, path from machines_jobfile join machines_storedfile f on file_id = f.id "
        "where role = 'checkpoint' order by step desc"
    )
    path = hub.home / "files" / rows[0][1]
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    return [step for step, _ in rows[:2]]


def unbroken_weights(hub, student, steps):
    hub.join("steady", slow=False)
    round = LongRound(hub, student, "--checkpoint-every", 3600, steps=steps)
    assert len(round.finish()["attempts"]) == 1
    return round.weights()
