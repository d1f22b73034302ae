"""Each comparison of a machine's check agrees on a sound engine, and fails on a broken one."""

import os
import signal
import threading
from pathlib import Path

import psutil
import pytest
import torch

from nodeagent.engine import devices
from nodeagent.engine.checkup import facts, fast_paths, workload
from nodeagent.engine.checkup.parts import Parts
from nodeagent.engine.decoding import fast as fast_decoding
from nodeagent.engine.decoding.attention import Cache
from nodeagent.engine.job import Job
from nodeagent.engine.losses import fast, lean, prefix_tree
from nodeagent.engine.training import setup
from nodeagent.engine.training.learner import Learner
from nodeagent.protocol.checking import CheckSpec, Findings
from nodeagent.protocol.specs import Student
from tests.support.families import SHAPES
from tests.support.processes import environment, wait_for

SOUND = {"Gradients": "agrees", "Decoder": "agrees", "Resuming": "agrees"}


@pytest.fixture
def here(monkeypatch):
    """Runs the parts in this process, where a test can break them."""
    monkeypatch.setattr(Parts, "_supervise", lambda _, folder: Job(folder).run())
    monkeypatch.setattr(workload, "cpu_flops", lambda: 1e11)
    monkeypatch.setattr(workload, "LEAST_WORDS", 24)
    monkeypatch.setitem(workload.MOST_WORDS, "cpu", 24)
    monkeypatch.setattr(workload, "ANSWER_BYTES", 8)


def checking(jobs, student=None, precision="auto", method="lora", **task):
    spec = CheckSpec(student=Student(id=str(student or jobs.student)), precision=precision, method=method)
    return jobs._prepare(spec, {}, **task)


def check(jobs, *args, **options):
    run = checking(jobs, *args, **options).finish()
    assert run.ending == ("done", ""), run.text
    return Findings(**run.result.summary["check"])


def verdicts(findings):
    return {each.name: each.verdict for each in findings.comparisons}


def detail(findings, name):
    return next(each.detail for each in findings.comparisons if each.name == name)


def after(monkeypatch, owner, name, change):
    """`change` gets a function's result, and then its arguments."""
    real = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: change(real(*args), *args))


@pytest.mark.parametrize(("precision", "became"), [("auto", "fp32"), ("fp16", "fp16"), ("bf16", "bf16")])
def test_a_sound_engine_passes_and_says_where(here, jobs, precision, became):
    findings = check(jobs, precision=precision)
    assert verdicts(findings) == SOUND and findings.agreed, findings
    assert findings.facts["Precision"].startswith(became)
    assert f"torch {torch.__version__.partition('+')[0]}" in findings.facts["Libraries"]
    assert all("peak memory" in findings.facts[label] for label in ("Training", "Sitting"))
    assert str(jobs.student) not in findings.model_dump_json()


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_gradient_that_the_engines_own_probe_does_not_watch_is_caught(here, jobs, monkeypatch, precision):
    """While B is zero, as it is for the probe, A has no gradient to be wrong."""
    after(monkeypatch, lean.Lora, "backward", lambda grads, *_: (grads[0], grads[1] / 2, *grads[2:]))
    findings = check(jobs, precision=precision)
    assert verdicts(findings) == SOUND | {"Gradients": "differs"} and not findings.agreed
    assert "padded batch" in detail(findings, "Gradients")


def test_a_fast_path_that_the_probe_gives_up_is_a_failure(here, jobs, monkeypatch):
    after(monkeypatch, prefix_tree.Tree, "of", lambda tree, _: tree.positions.__imul__(0) is None or tree)
    findings = check(jobs)
    assert verdicts(findings) == SOUND | {"Gradients": "differs"}
    assert "should suit Llama" in detail(findings, "Gradients")


def test_gradients_that_are_not_finite_agree_with_nothing(here, jobs, monkeypatch):
    after(monkeypatch, fast, "losses", lambda losses, *_: losses * torch.nan)
    assert verdicts(check(jobs)) == {"Gradients": "crashed", "Decoder": "agrees", "Resuming": "crashed"}


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_decoder_that_takes_another_token_is_caught(here, jobs, monkeypatch, precision):
    def fifth(found, logits):
        return [each._replace(best=each.logits.topk(5).indices[-1].item()) for each in found]

    after(monkeypatch, fast_decoding, "scores_of", fifth)
    assert verdicts(check(jobs, precision=precision)) == SOUND | {"Decoder": "differs"}


def test_a_decoder_that_loses_some_of_its_cache_is_caught(here, jobs, monkeypatch):
    def forget(_, cache, tokens):
        if cache.rows > 2:  # the probe has two
            for layer in cache.layers:
                layer[1, :, :, :8] = 0

    after(monkeypatch, Cache, "make_room", forget)
    findings = check(jobs)
    assert verdicts(findings) == SOUND | {"Decoder": "differs"}
    assert "of 8 answers" in detail(findings, "Decoder")


def test_a_decoder_that_its_probe_gives_up_is_a_failure(here, jobs, monkeypatch):
    after(monkeypatch, fast_decoding.FastDecoder, "_forward", lambda logits, *_: logits.roll(1, -1))
    findings = check(jobs)
    assert verdicts(findings) == SOUND | {"Decoder": "differs"}
    assert "its logits would differ" in " ".join(findings.notes)


def test_an_answer_that_ends_too_soon_is_no_tie():
    assert fast_paths.gap(None, lambda *_: False, None, [1, 2], [1, 2, 3]) == float("inf")
    assert fast_paths.gap(None, lambda *_: True, None, [1, 2], [1, 2, 2]) is None


def forgets_its_optimiser(monkeypatch):
    after(monkeypatch, Learner, "restore", lambda _, learner, tensors: learner.optimiser.state.clear())


def rounds_otherwise(monkeypatch):
    def nudge(_, learner, tensors):
        next(iter(learner.parameters.values())).data.mul_(1 + 2**-22)

    after(monkeypatch, Learner, "restore", nudge)


def starts_again(monkeypatch):
    monkeypatch.setattr(setup, "newest_checkpoint", lambda job: (None, {}))


@pytest.mark.parametrize("fault", [forgets_its_optimiser, rounds_otherwise, starts_again])
def test_a_resume_that_is_not_exact_is_caught(here, jobs, monkeypatch, fault):
    fault(monkeypatch)
    assert verdicts(check(jobs)) == SOUND | {"Resuming": "differs"}


@pytest.mark.parametrize(
    ("fault", "verdict"), [(forgets_its_optimiser, "differs"), (rounds_otherwise, "agrees")]
)
def test_without_deterministic_kernels_a_resume_may_only_round_otherwise(
    here, jobs, monkeypatch, fault, verdict
):
    def loosely(result, *_):
        result.summary["deterministic"] = False
        return result

    after(monkeypatch, devices, "repeatably", loosely)
    fault(monkeypatch)
    assert verdicts(check(jobs))["Resuming"] == verdict


def test_a_student_that_takes_the_plain_path_by_design_passes(here, jobs, student):
    findings = check(jobs, student("lfm2", **SHAPES["lfm2"]))
    assert verdicts(findings) == {"Gradients": "skipped", "Decoder": "skipped", "Resuming": "agrees"}
    assert findings.agreed and "by design" in detail(findings, "Gradients")


def test_a_crash_hides_no_other_comparison_and_names_no_folder(here, jobs, monkeypatch):
    def crash(*_):
        raise RuntimeError(f"no kernel for {jobs.student}/config.json in {jobs.root}/a.bin, hf_{'x' * 34}")

    monkeypatch.setattr(fast_paths, "gradient", crash)
    findings = check(jobs)
    assert verdicts(findings) == SOUND | {"Gradients": "crashed"}
    said = detail(findings, "Gradients")
    assert "RuntimeError: no kernel" in said and "fast_paths.py" in said
    assert not any(
        each in said for each in (jobs.student.name, str(jobs.root.parent), str(Path.cwd()), "xxx")
    )


def test_of_a_path_only_the_files_name_is_public():
    said = (
        'File "/Users/Ada L/.roundhouse/a.py", line 3; see https://pytorch.org/docs/x and 3/4 of ~/models/hr'
    )
    public = facts.public(said, Student(id="~/models/hr"))
    assert public == 'File "…/a.py", line 3; see https://pytorch.org/docs/x and 3/4 of STUDENT'


@pytest.mark.parametrize(("family", "layers"), [("llama", 2), ("gemma3", 3)])
def test_a_student_that_would_take_too_long_is_checked_on_its_first_layers(
    here, jobs, student, monkeypatch, family, layers
):
    kinds = {"layer_types": ["sliding_attention", "sliding_attention", "full_attention"] * 2}
    large = student(
        family, **SHAPES[family] | {"num_hidden_layers": 6} | (kinds if family == "gemma3" else {})
    )
    monkeypatch.setattr(workload, "cpu_flops", lambda: 1e6)
    findings = check(jobs, large)
    assert verdicts(findings) == SOUND, findings
    assert findings.facts["Student"] == f"a folder, the first {layers} of its 6 layers"


def test_one_that_cannot_be_shortened_is_checked_whole(here, jobs, monkeypatch):
    monkeypatch.setattr(workload, "cpu_flops", lambda: 1e3)
    findings = check(jobs)
    assert verdicts(findings) == SOUND and "cannot be shortened" in findings.notes[0]


def test_the_work_shrinks_as_the_student_grows(jobs, student, monkeypatch):
    monkeypatch.setattr(workload, "cpu_flops", lambda: 5e10)
    folder, sizes = student(max_position_embeddings=8192), []
    for count in (1e6, 135e6, 8e9):
        monkeypatch.setattr(workload, "parameters", lambda _, count=count: count)
        sizes.append(workload.size(folder, "cpu"))
    assert [size.words for size in sizes] == [1024, 250, 64]
    assert [size.share < 0.05 for size in sizes] == [False, False, True]
    assert workload.size(folder, "cuda:1").share == 1


def test_a_student_that_is_not_there_fails_the_job(jobs, tmp_path):
    assert checking(jobs, tmp_path / "absent").finish().ending == ("failed", "refused")


def test_deterministic_kernels_are_timed(here, jobs, monkeypatch):
    monkeypatch.setattr(devices, "wants_determinism", lambda key: True)
    findings = check(jobs)
    assert verdicts(findings) == SOUND and "times as long" in findings.facts["Determinism"]


@pytest.fixture
def real_parts(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([environment()["PYTHONPATH"], str(Path.cwd())]))


def part_process(number):
    def found():
        children = psutil.Process().children()
        return [each for each in children if any(f"part-{number}" in word for word in each.cmdline())]

    return wait_for(found)[0]


@pytest.mark.slow
def test_a_part_that_dies_leaves_the_others_and_several_devices_are_compared(real_parts, jobs):
    threading.Thread(target=lambda: part_process(1).send_signal(signal.SIGSEGV), daemon=True).start()
    findings = check(jobs, more_devices=["cpu"])
    assert verdicts(findings) == SOUND | {"Gradients": "crashed", "2 devices": "agrees"}, findings
    assert "SIGSEGV" in detail(findings, "Gradients")


def test_a_stop_ends_the_part_that_is_running(real_parts, jobs):
    before = set(psutil.Process().children())
    run = checking(
        jobs, watch=lambda job, event: getattr(event, "unit", "") and job.folder.request_stop("pause")
    )
    assert run.finish().ending == ("snapshot", "pause")
    assert (run.folder.root / "part-1").exists() and set(psutil.Process().children()) <= before


def test_devices_whose_gradients_are_not_summed_are_caught(here, jobs, monkeypatch):
    def halve(losses, model, *_):
        for parameter in model.parameters():
            if parameter.grad is not None:
                parameter.grad /= 2
        return losses

    def run(_, folder):
        if (job := Job(folder)).task.more_devices:
            job.task.more_devices = []
            after(monkeypatch, fast, "losses", halve)
        return job.run()

    monkeypatch.setattr(Parts, "_supervise", run)
    assert verdicts(check(jobs, more_devices=["cpu"])) == SOUND | {"2 devices": "differs"}
