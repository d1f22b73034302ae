"""When an agent leaves. Time is passed in, and attempts are stand-ins that hold still."""

from types import SimpleNamespace

import pytest

from nodeagent.agent import Agent, Exit
from nodeagent.client import Client, Unreachable
from nodeagent.protocol.messages import Assignment, Inventory, Orders


class Clock:
    now = 0.0

    def __call__(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds


@pytest.fixture
def agent(tmp_path, monkeypatch):
    def start(self, number, devices):
        thread = SimpleNamespace(is_alive=lambda: True)
        self._attempts[number] = SimpleNamespace(
            number=number,
            devices=devices,
            thread=thread,
            computing=True,
            beside=False,
            engine_running=True,
            troubled_since=None,
            follow=lambda assignment: None,
        )

    monkeypatch.setattr(Agent, "_start", start)
    return Agent(Client("http://127.0.0.1:1", {}), tmp_path, Inventory(), "code", 900, Clock())


def answer(agent, beat, *attempts, code="code"):
    assignments = [Assignment(attempt=number, devices=["cpu"]) for number in attempts]
    agent.obey(Orders(beat=beat, assignments=assignments, agent=code, heartbeat_seconds=5))


def test_an_idle_machine_leaves_once_the_hub_knows(agent):
    agent.clock.now = 899
    answer(agent, agent.heartbeat().beat)
    assert agent.tick() is None and not agent.heartbeat().leaving
    agent.clock.now = 900
    assert agent.tick() is None
    parting = agent.heartbeat()
    answer(agent, parting.beat - 1)
    assert parting.leaving and agent.tick() is None
    answer(agent, parting.beat)
    assert agent.tick() is Exit.IDLE


def test_a_job_that_crosses_the_goodbye_wins(agent):
    agent.clock.now = 900
    answer(agent, 0)
    agent.tick()
    answer(agent, agent.heartbeat().beat, 7)
    assert agent.tick() is None
    assert (agent.heartbeat().leaving, agent.heartbeat().held) == (False, [7])


def test_an_idle_machine_leaves_with_no_hub_too(agent):
    agent.clock.now = 900
    assert agent.tick() is Exit.IDLE


def test_outputs_are_kept_for_an_hour_of_trying(agent):
    answer(agent, 0, 7)
    vars(agent.held()[0]).update(computing=False, engine_running=False, troubled_since=0)
    agent.clock.now = 3599
    assert agent.tick() is None
    agent.clock.now = 3600
    assert agent.tick() is Exit.IDLE


def test_a_time_limit_asks_for_a_snapshot_and_holds_even_if_none_comes(agent):
    agent.limit_time(3600)
    answer(agent, 0, 7)
    causes = []
    agent.held()[0].snapshot = causes.append
    agent.clock.now = 3479
    assert agent.tick() is None and not causes
    agent.clock.now = 3480
    assert agent.tick() is None and causes == ["time_limit"] and agent.heartbeat().leaving
    agent.clock.now = 3600
    assert agent.tick() is Exit.TIME_LIMIT


def test_an_update_waits_for_the_job(agent):
    answer(agent, 0, 7, code="newer")
    assert agent.tick() is None and not agent.heartbeat().leaving
    agent.held()[0].thread.is_alive = lambda: False
    agent.tick()
    answer(agent, agent.heartbeat().beat, code="newer")
    assert agent.tick() is Exit.UPDATE


def test_one_device_never_runs_two_engines(agent):
    answer(agent, 0, 7, 8)
    assert [attempt.number for attempt in agent.held()] == [7]


def test_retries_back_off_and_end_with_the_reason():
    clock, tries = Clock(), []
    client = Client("http://127.0.0.1:1", {}, lambda seconds, _: seconds < 60, clock.sleep, clock)

    def fail():
        tries.append(clock.now)
        raise Unreachable("Away.")

    with pytest.raises(Unreachable, match="Away"):
        client.retry(fail)
    assert tries[1] <= 0.2 and 2.5 <= tries[-1] - tries[-2] <= 5 and tries[-1] >= 60
