import shutil

import pytest
from safetensors.numpy import save

from nodeagent.engine.training.setup import pinned
from nodeagent.protocol import checkpoint
from nodeagent.protocol.specs import Student
from tests.nodeagent.engine.jobs import SUMS, Jobs, chat, stop_at

# Three steps make an epoch, and validation comes after each step.
ROUND = {"validation": [chat("1 + 1", "2 ABCDEFGHIJKLMNOPQRSTUVWXYZ")], "max_steps": 9, "lr": 0.03}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, tiny_student):
    return Jobs(tmp_path_factory.mktemp("unbroken"), tiny_student).train(**ROUND)


@pytest.fixture(scope="module")
def stopped(tmp_path_factory, tiny_student):
    return Jobs(tmp_path_factory.mktemp("stopped"), tiny_student).train(watch=stop_at(2))


@pytest.mark.parametrize("step", range(1, 9))
def test_a_resumed_round_is_byte_identical_to_an_unbroken_one(jobs, unbroken, step):
    assert 1 < unbroken.result.summary["step"] < 8  # so cuts fall before, on and after the best step
    first = jobs.train(**ROUND, watch=stop_at(step))
    assert (first.ending, first.folder.saved_steps()) == (("snapshot", "requested"), [step])
    second = jobs.train(**ROUND, resume=first)
    assert first.losses + second.losses == unbroken.losses
    assert second.output() == unbroken.output()


def test_a_round_cut_after_every_step_ends_with_the_same_last_weights(jobs):
    run = None
    for step in range(1, 6):
        run = jobs.train(max_steps=5, resume=run, watch=stop_at(step))
    assert run.output() == jobs.train(max_steps=5).output()


def test_a_round_that_continues_an_adapter_resumes_too(jobs, unbroken):
    start = unbroken.output()
    first = jobs.train(adapter=start, watch=stop_at(2))
    assert jobs.train(adapter=start, resume=first).output() == jobs.train(adapter=start).output()


def test_periodic_checkpoints_change_nothing_and_only_the_newest_stays(jobs, unbroken):
    run = jobs.train(**ROUND, checkpoint_every=0)
    assert run.output() == unbroken.output()
    assert [path.name for path in run.folder.checkpoints.iterdir()] == ["step-000000008"]


@pytest.mark.parametrize(
    ("change", "field"),
    [
        ({"rows": SUMS[1:]}, "data"),
        ({"validation": SUMS[:1]}, "data"),
        ({"system": "Add."}, "system prompt"),
        ({"lr": 0.5}, "lr"),
        ({"rank": 4}, "rank"),
        ({"batch_size": 2}, "batch size"),
        ({"seed": 1}, "seed"),
    ],
)
def test_another_identity_is_refused_naming_the_field(jobs, stopped, change, field):
    run = jobs.train(resume=stopped, **change)
    assert run.ending == ("failed", "refused")
    assert f"made with another {field} (" in run.result.detail
    assert run.folder.saved_steps() == [2]


@pytest.mark.parametrize("field", ["tokenizer", "template"])
def test_another_tokenizer_or_template_is_refused(jobs, stopped, field):
    job, (header, tensors) = jobs.training(), stopped.checkpoint
    setattr(header.identity, field, "other")
    job.folder.checkpoint(2).write_bytes(checkpoint.dump(header, tensors))
    assert f"made with another {field} (" in job.finish().result.detail


def test_another_student_is_refused(jobs, stopped, student):
    assert "made with another student (" in jobs.train(resume=stopped, student=student(seed=1)).result.detail


def test_a_folder_that_changed_since_the_checkpoint_is_refused(jobs, student):
    folder = student()
    first = jobs.train(student=folder, watch=stop_at(1))
    shutil.copy(student(seed=1) / "model.safetensors", folder)
    assert "another revision" in jobs.train(student=folder, resume=first).result.detail


@pytest.mark.parametrize(("asked", "used"), [("", "a" * 40), ("main", "a" * 40), ("b" * 40, "b" * 40)])
def test_a_checkpoint_pins_a_student_only_if_the_hub_has_not(stopped, asked, used):
    saved = stopped.checkpoint[0].identity.model_copy(update={"student": "acme/tiny", "revision": "a" * 40})
    assert pinned(Student(id="acme/tiny", revision=asked), saved).revision == used


@pytest.mark.parametrize(
    "damage",
    [lambda data: data[:-9], lambda _: b"", lambda _: save({}), lambda _: save({}, {"other": "{}"})],
    ids=["cut short", "empty", "no metadata", "other metadata"],
)
def test_an_unreadable_checkpoint_is_named_and_never_trained_past(jobs, stopped, damage):
    job = jobs.training(resume=stopped)
    job.folder.checkpoint(2).write_bytes(damage(job.folder.checkpoint(2).read_bytes()))
    run = job.finish()
    assert (run.ending, run.result.damaged_step) == (("crashed", "checkpoint"), 2)
    assert run.losses == run.folder.saved_steps() == []


def test_a_save_that_a_kill_left_unfinished_is_ignored(jobs, stopped):
    job = jobs.training(resume=stopped)
    (job.folder.checkpoints / ".step-000000003.part").write_bytes(b"half")
    assert job.finish().output() == jobs.train().output()
