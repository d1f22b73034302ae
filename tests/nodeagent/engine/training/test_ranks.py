"""Two processes against one: through gloo, or NCCL where there are two GPUs."""

import signal
from multiprocessing import Pipe

import psutil
import pytest
import torch

from nodeagent.engine.losses import prefix_tree
from nodeagent.engine.training import ranks
from nodeagent.engine.training.setup import Setup
from nodeagent.protocol.errors import Refusal
from tests.nodeagent.engine.jobs import SUMS, Jobs, stop_at

pytestmark = pytest.mark.slow

ONE = {"device": "cuda:0" if torch.cuda.device_count() > 1 else "cpu", "precision": "fp32"}
TWO = ONE | {"more_devices": ["cuda:1" if torch.cuda.device_count() > 1 else "cpu"]}
# Each epoch ends with a batch of one row, which leaves a rank with nothing.
ROUND = {"rows": SUMS[:9], "validation": SUMS[7:], "max_steps": 8, "method": "full", "lr": 1e-3}


def followers():
    return [child for child in psutil.Process().children() if "--follow" in child.cmdline()]


@pytest.fixture(scope="module")
def alone(tmp_path_factory, tiny_student):
    return Jobs(tmp_path_factory.mktemp("alone"), tiny_student).train(**ROUND, **ONE)


def test_a_round_that_goes_from_one_rank_to_two_and_back_equals_one_ranks(jobs, alone, monkeypatch):
    def watch(job, event):
        if event.kind == "step" and event.step == 4:
            followers()[0].send_signal(signal.SIGTERM)  # as when a whole service is stopped
        stop_at(6)(job, event)

    first = jobs.train(**ROUND, **ONE, watch=stop_at(1))
    shared, shares = [], prefix_tree.shares
    monkeypatch.setattr(prefix_tree, "shares", lambda *a: shared.append(shares(*a)) or shared[-1])
    second = jobs.train(**ROUND, **TWO, resume=first, watch=watch)
    assert (second.ending, followers()) == (("snapshot", "requested"), [])
    assert {len(theirs) for _, theirs in shared} > {0}
    runs = first, second, jobs.train(**ROUND, **ONE, resume=second)
    for kind, figure in (("step", "loss"), ("step", "grad_norm"), ("validation", "loss")):
        expected = [getattr(event, figure) for event in alone.events(kind)]
        assert [getattr(e, figure) for run in runs for e in run.events(kind)] == pytest.approx(expected, 1e-4)
    torch.testing.assert_close(runs[-1].weights, alone.weights, atol=1e-4, rtol=0)


def test_a_rank_that_dies_ends_the_job_and_leaves_the_last_checkpoint(jobs):
    def watch(_, event):
        if event.kind == "step" and event.step == 2:
            followers()[0].kill()

    run = jobs.train(**TWO, checkpoint_every=0, watch=watch)
    assert (run.ending, run.folder.saved_steps(), followers()) == (("crashed", "memory"), [1], [])
    assert f"The rank on {TWO['more_devices'][0]} was ended by SIGKILL" in run.result.detail


def test_a_refusal_on_the_first_rank_ends_the_others(jobs):
    assert (jobs.train([], **TWO).ending, followers()) == (("failed", "refused"), [])


def test_a_rank_that_is_short_of_memory_has_all_of_them_try_again_with_less(jobs):
    job, (ours, theirs) = jobs.training(), Pipe()
    learner = Setup(job, job.task.spec).learner
    learner.ranks.followers.append(ranks.Follower("cpu", None, ours))
    for answer in (MemoryError, 0.0):
        theirs.send(answer)
    learner.nats(jobs.sequences(SUMS))
    first, second = theirs.recv(), theirs.recv()
    assert (first.pass_tokens, second.pass_tokens) == (512, 256)
    assert ranks.attempt(torch.empty, 2**58) is MemoryError


def test_gpus_that_would_compute_in_different_types_are_refused(jobs, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7 + device.index, 0))
    with pytest.raises(Refusal, match="Only some of these GPUs have bf16"):
        ranks.Ranks(jobs.training(device="cuda:0", more_devices=["cuda:1"])).load(
            jobs.student, "", "auto", None
        )


def test_transfers_hold_every_tensor_once(monkeypatch):
    monkeypatch.setattr(ranks, "BUCKET", 10)
    buckets = ranks.buckets([torch.zeros(size) for size in (20, 4, 6, 1, 30)])
    assert [list(map(len, bucket)) for bucket in buckets] == [[20], [4, 6], [1], [30]]
