"""Whole rounds of each objective, with a tiny model."""

import pytest

from nodeagent.engine.objectives import rewards
from nodeagent.engine.training.learner import Learner
from nodeagent.protocol import checkpoint, scorers
from tests.nodeagent.engine.jobs import chat, load, plain_losses, question, stop_at, turns
from tests.nodeagent.engine.objectives.rows import PAIRS, RATED, pair
from tests.support.families import SHAPES

HEADS = [chat(f"toss {n}", "h") for n in range(16)]
REWARD = {"objective": "reward", "scorer": "exact", "answer_limit": 4, "samples": 4}


def tossing(jobs, student):
    """A student that answers h or t, by chance."""
    both = [chat(f"toss {n}", side) for n in range(4) for side in "ht"]
    return jobs.train(both, student=student, method="full", max_steps=40, batch_size=8).peft_folder()


@pytest.fixture(params=["dpo", "kto", "reward"])
def job(request, jobs):
    if request.param == "reward":
        return REWARD | {
            "rows": HEADS,
            "validation": HEADS[:2],
            "student": tossing(jobs, jobs.student),
            "lr": 0.001,
        }
    rows = PAIRS if request.param == "dpo" else RATED
    return {"objective": request.param, "rows": rows, "validation": rows[:2]}


@pytest.mark.parametrize("method", ["lora", "qlora", "full"])
def test_a_resumed_round_ends_with_the_same_bytes(jobs, job, method):
    job |= {"method": method, "max_steps": 5}
    whole, first = jobs.train(**job), jobs.train(**job, watch=stop_at(1))
    second = jobs.train(**job, resume=first, watch=stop_at(3))
    last = jobs.train(**job, resume=second)
    assert last.output() == whole.output()
    norms = [step.grad_norm for run in (first, second, last) for step in run.events("step")]
    assert norms == [step.grad_norm for step in whole.events("step")] and len(set(norms)) > 2
    assert last.events("step")[-1].skipped == whole.events("step")[-1].skipped


@pytest.mark.slow
def test_two_ranks_take_the_same_steps(jobs, job):
    one, two = jobs.train(**job, max_steps=3), jobs.train(**job, max_steps=3, more_devices=["cpu"])
    norms = [[step.grad_norm for step in run.events("step")] for run in (one, two)]
    assert norms[1] == pytest.approx(norms[0], rel=1e-2) and "Training on cpu, cpu" in two.text


def test_the_reference_is_where_the_round_starts_and_is_computed_once(jobs, monkeypatch):
    start, read, nats = jobs.train().output(), [], Learner.nats
    monkeypatch.setattr(Learner, "nats", lambda self, rows: read.extend(rows) or nats(self, rows))
    job = {"rows": PAIRS, "objective": "dpo", "adapter": start, "max_steps": 6}
    first = jobs.train(**job, watch=stop_at(2))
    assert first.losses[0] == pytest.approx(0.6931, abs=1e-4) and first.events("step")[0].distance < 1e-5
    assert "reference" in checkpoint.section(first.checkpoint[1], "objective")
    last = jobs.train(**job, resume=first)
    assert sum(len(each) > 16 for each in read) == 2 * len(PAIRS)  # the rest are probes
    assert last.losses[-1] < 0.6 and last.events("step")[-1].margin > 0


def test_a_reward_makes_the_rewarded_answer_likelier(jobs):
    run = jobs.train(HEADS, HEADS[:4], **REWARD, student=tossing(jobs, jobs.student), max_steps=20)
    steps, shown = run.events("step"), run.events("samples")[0]
    assert steps[0].reward < 0.7 and steps[-1].reward > 0.9
    assert abs(steps[0].distance) < 1e-4 < steps[-1].distance
    assert steps[-1].groups == 80 and 0 < steps[-1].skipped < 80
    assert {(each.text == "h") == each.reward for each in shown.answers} == {True} and shown.reference == "h"
    assert "Validation reward 100.0%" in run.text


def test_a_family_that_takes_the_plain_paths_is_rewarded_too(jobs, student):
    run = jobs.train(
        HEADS, **REWARD, student=tossing(jobs, student("lfm2", **SHAPES["lfm2"])), max_steps=3, lr=0.001
    )
    assert "answers the plain way" in run.text and any(run.losses + [e.grad_norm for e in run.events("step")])


def test_a_model_that_is_never_right_is_told_to_train_on_examples(jobs, monkeypatch):
    monkeypatch.setattr(rewards, "HOPELESS_AFTER", 40)
    run = jobs.train([chat("toss", "heads")] * 8, **REWARD, max_steps=50, batch_size=8)
    assert run.ending == ("failed", "refused") and len(run.losses) == 4
    assert "40 of 40 groups" in run.result.detail and "Train on examples first" in run.text


def test_labels_stay_with_their_rows_when_others_are_too_long(jobs):
    long = chat("x" * 200, "y") | {"good": False}
    job = {"objective": "kto", "max_length": 100}
    assert jobs.train([long, *RATED[:4], long, *RATED[4:]], **job).losses == jobs.train(RATED, **job).losses


def test_both_answers_of_a_pair_follow_the_same_shortened_prompt(jobs):
    row = pair("q", "b", "w" * 40)
    row["messages"][:0] = turns("old " * 10, "older")
    run = jobs.train([row], objective="dpo", max_length=100, max_steps=1)
    assert "old" not in "".join(span.text for span in run.events("preview")[0].samples[0])
    assert "1 rows lost turns" in run.text


def test_a_sitting_reads_both_answers_even_after_different_prompts(jobs):
    worse = {"role": "assistant", "content": "no"}
    rows = [question("a long shared start, one", "yes") | {"rejected": worse} for _ in range(3)]
    rows[1]["rejected_after"] = {"messages": turns("another")}
    model, answers = load(jobs.student), jobs.sit(rows).answers
    asked = [
        chat("a long shared start, one", "yes"),
        chat("a long shared start, one", "no"),
        chat("another", "no"),
    ]
    better, same, other = (plain_losses(model, each).sum().item() for each in jobs.sequences(asked))
    assert [each.nats for each in answers] == pytest.approx([better] * 3, rel=1e-4)
    assert [each.rejected_nats for each in answers] == pytest.approx([same, other, same], rel=1e-4)
    assert scorers.prefers_better(rows[0], answers[0]) == (better / 3 < same / 2)
