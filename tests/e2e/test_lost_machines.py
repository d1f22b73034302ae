"""A round outlives its machine, and ends with the very bytes of an unbroken run."""

import signal

import pytest

from tests.nodeagent.engine.jobs import Jobs
from tests.nodeagent.engine.objectives.test_rounds import HEADS, tossing
from tests.support.long_round import LongRound
from tests.support.people import colour_pairs, jsonl
from tests.support.processes import is_running, wait_for

pytestmark = pytest.mark.slow


def test_a_killed_machine_is_replaced_by_one_with_an_empty_disk(hub, tiny_student, unbroken):
    first = hub.join("first")
    round = LongRound(hub, tiny_student)
    round.until_checkpoint(30)  # past the first epoch
    engine = first.engine()
    first.process.kill()  # the agent alone
    wait_for(lambda: not is_running(engine), "the engine to end with its agent")
    waiting = round.until(lambda round: round["state"] == "queued" and round["cause"])
    assert "first is offline" in waiting["reason"]

    hub.join("second")
    lost, second = round.finish()["attempts"]
    assert (lost["outcome"], second["machine"]) == ("lost", "second")
    assert second["first_step"] == waiting["checkpoint_step"] + 1
    assert round.weights() == unbroken
    chart = hub.api("GET", f"rounds/{round.id}/chart")
    assert [step for step, _ in chart["loss"]] == list(range(1, round.steps + 1))
    assert chart["changes"] == [{"step": waiting["checkpoint_step"], "machine": "second"}]


@pytest.mark.parametrize("objective", ["dpo", "kto", "reward"])
def test_every_objective_outlives_a_killed_machine(hub, tiny_student, tmp_path, objective):
    student, rows, flags = tiny_student, colour_pairs(40), ["--objective", objective]
    if objective == "reward":
        student, rows = tossing(Jobs(tmp_path, student), student), jsonl(HEADS)
        flags += ["--scorer", "exact", "--lr", 0.0002]
    (data := tmp_path / "rows.jsonl").write_bytes(rows)
    first = hub.join("first")
    round = LongRound(hub, student, *flags, steps=120, data=data)
    round.until_checkpoint(2)
    first.kill()
    hub.join("second", slow=False)
    lost, second = round.finish()["attempts"]
    assert lost["outcome"] == "lost" and 3 < second["first_step"] < round.steps
    unbroken = LongRound(hub, student, *flags, steps=120, data=data)
    assert len(unbroken.finish()["attempts"]) == 1
    assert round.weights() == unbroken.weights()


def test_a_kill_in_a_save_and_in_an_upload_leave_the_checkpoint_before(hub, tiny_student, unbroken):
    node = hub.join("only")
    round = LongRound(hub, tiny_student)
    round.until_checkpoint()
    node.control("hold-save")
    wait_for((node.controls / "saving").exists)
    node.kill()
    [unfinished] = node.home.glob("*/jobs/*/checkpoints/.step-*.part")
    unfinished.write_bytes(unfinished.read_bytes()[:1000])
    node.control("hold-save", False)
    node.start()
    resumed = round.until(lambda round: len(round["attempts"]) == 2 and round["attempts"][1]["first_step"])
    assert 1 < resumed["attempts"][1]["first_step"] <= int(unfinished.name[6:-5])

    node.proxy.hold_next_upload()
    wait_for(node.proxy.holding.is_set)
    node.kill()
    stored = round.now()["checkpoint_step"]
    hub.join("other")
    assert round.finish()["attempts"][2]["first_step"] == stored + 1
    assert round.weights() == unbroken
    assert hub.sql("select count(*) from machines_storedfile where state != 'stored'") == [(0,)]


def test_a_frozen_machine_is_overtaken_and_then_refused(hub, tiny_student, unbroken):
    sleeper, other = hub.join("sleeper"), hub.join("other")
    hub.run("machines", "pause", other.wait_until_connected().name)
    round = LongRound(hub, tiny_student)
    round.until_checkpoint()
    engine = sleeper.engine()
    sleeper.signal_all(signal.SIGSTOP)
    hub.run("machines", "unpause", "other")
    frozen_at = round.until_training_on(other)["attempts"][0]["last_step"]

    sleeper.signal_all(signal.SIGCONT)
    wait_for(lambda: not is_running(engine), "the overtaken engine to be ended")
    wait_for(lambda: hub.machine("sleeper")["state"] == "idle")
    first, second = round.finish()["attempts"]
    assert (first["outcome"], first["last_step"], second["outcome"]) == ("lost", frozen_at, "done")
    assert round.weights() == unbroken


@pytest.mark.parametrize("how", ["two interrupts", "paused"])
def test_a_machine_that_is_sent_away_loses_no_step(hub, tiny_student, unbroken, how):
    node = hub.join("only")
    round = LongRound(hub, tiny_student, "--checkpoint-every", 3600)
    round.until(lambda round: (round["step"] or 0) > 5)
    if how == "paused":
        hub.run("machines", "pause", "only")
    else:
        node.control("hold-save")
        node.process.send_signal(signal.SIGINT)
        wait_for((node.controls / "saving").exists)
        node.process.send_signal(signal.SIGINT)
        node.control("hold-save", False)
        assert node.status() == 0
    waiting = round.until_state("queued")
    assert waiting["checkpoint_step"] == waiting["step"]
    assert waiting["attempts"][0]["cause"] == {"paused": "pause", "two interrupts": "signal"}[how]

    hub.run("machines", "unpause", "only") if how == "paused" else node.start()
    assert round.finish()["attempts"][1]["first_step"] == waiting["step"] + 1
    assert round.weights() == unbroken
    assert len(hub.api("GET", "machines")) == 1


def test_a_hang_and_a_crash_are_named_and_tried_again(hub, tiny_student, unbroken):
    node = hub.join("only", ROUNDHOUSE_HANG_SECONDS=30)
    round = LongRound(hub, tiny_student)
    stored = round.until_checkpoint()["checkpoint_step"]
    node.engine().send_signal(signal.SIGSEGV)
    round.until(lambda round: len(round["attempts"]) == 2 and round["attempts"][1]["first_step"])
    round.until_checkpoint(stored)
    node.control("hang")
    round.until(lambda round: len(round["attempts"]) == 3)
    node.control("hang", False)

    crashed, hung, _ = round.finish()["attempts"]
    assert "ended by SIGSEGV. Its last lines:\n" in crashed["reason"]
    assert hung["cause"] == "hung"
    assert "in pulse" in round.log()  # the stack of the hung engine
    assert round.weights() == unbroken
