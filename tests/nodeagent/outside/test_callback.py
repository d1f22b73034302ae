"""Real trainers, in this process, against a real hub."""

import json
import shutil
import sys
import threading

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig, SFTTrainer

from nodeagent.engine.job import Job
from nodeagent.engine.models import fetching, students
from nodeagent.outside import weights
from nodeagent.outside.__main__ import deliver_all
from nodeagent.outside.callback import RoundhouseCallback
from nodeagent.protocol import adapter
from nodeagent.protocol.errors import Refusal
from nodeagent.protocol.folder import JobFolder, Task
from nodeagent.protocol.specs import ExamSpec, Student
from tests.support.own_script import ARGUMENTS, At, adapted, conversations, trainer
from tests.support.processes import PATIENCE, wait_for
from tests.support.proxy import Proxy

pytestmark = pytest.mark.slow


def shown(hub, callback):
    return hub.api("GET", f"rounds/{callback.round}")


def ending(hub, callback):
    assert callback.wait(PATIENCE)
    wait_for(lambda: job(hub, callback, "handled"))
    return shown(hub, callback)


def job(hub, callback, column):
    query = f"select j.{column} from machines_job j join training_round r on r.job_id = j.id where r.id = ?"
    return hub.sql(query, callback.round)[0][0]


def events(hub, callback, kind):
    query = "select data, text from machines_event where job_id = ? and kind = ? order by number"
    return [
        json.loads(data) | {"text": text} for data, text in hub.sql(query, job(hub, callback, "id"), kind)
    ]


def press(hub, callback, button, step=3):
    def action():
        hub.api("POST", f"rounds/{wait_for(lambda: callback.round)}/{button}")
        wait_for(lambda: callback._run.stop_cause)

    return At(step, action)


def download(hub, callback, folder):
    ending(hub, callback)
    path = folder / "adapter.tar.gz"
    path.write_bytes(
        hub.client.http.get(f"rounds/{callback.round}/download?kind=peft").raise_for_status().content
    )
    return path


def as_a_machine_loads_it(student, archive):
    folder = JobFolder(archive.parent / "job")
    folder.root.mkdir()
    task = Task(spec=ExamSpec(student=Student(id=str(student)), answer_limit=1))
    folder.task.write_text(task.model_dump_json())
    return students.ready(Job(folder), student, "", torch.device("cpu"), archive)


@torch.no_grad()
def logits(model):
    return model.eval()(input_ids=torch.arange(20)[None]).logits.float()


def test_the_hub_gets_every_figure_that_trainer_logs_and_the_pinned_student(hub, tiny_student, tmp_path):
    callback = RoundhouseCallback("figures")
    own = trainer(tiny_student, tmp_path / "out", [callback], eval_strategy="steps", eval_steps=4)
    own.train()

    round, history = ending(hub, callback), own.state.log_history
    assert (round["state"], round["step"], round["steps"]) == ("done", 8, 8)
    logged = [(h["step"], h["loss"], h["learning_rate"], h["grad_norm"]) for h in history if "loss" in h]
    assert [(e["step"], e["loss"], e["lr"], e["grad_norm"]) for e in events(hub, callback, "step")] == logged
    evaluated = [(h["step"], h["eval_loss"]) for h in history if "eval_loss" in h]
    assert [(e["step"], e["loss"]) for e in events(hub, callback, "validation")] == evaluated
    assert (len(logged), len(evaluated)) == (8, 2)
    revision = fetching.digest(path for pattern in fetching.WANTED for path in tiny_student.glob(pattern))
    assert (round["student"], round["revision"]) == (str(tiny_student), revision)
    assert not list((tmp_path / "out").glob("_roundhouse*"))


def test_sft_trainer_stops_with_a_checkpoint_and_resumes_as_the_same_round(hub, tiny_student, tmp_path):
    def sft(output_dir, *callbacks):
        torch.manual_seed(0)
        return SFTTrainer(
            AutoModelForCausalLM.from_pretrained(tiny_student),
            SFTConfig(output_dir, **ARGUMENTS, gradient_checkpointing=False),
            train_dataset=rows,
            processing_class=AutoTokenizer.from_pretrained(tiny_student),
            peft_config=LoraConfig(r=4, task_type="CAUSAL_LM"),
            callbacks=list(callbacks),
        )

    rows = Dataset.from_list(conversations(20))
    first, second = (RoundhouseCallback("sft", data=rows, exam=conversations(12, 18)) for _ in range(2))
    assert sft(tmp_path, press(hub, first, "stop"), first).train().global_step == 3
    stopped = ending(hub, first)
    assert (first.stopped, stopped["state"], stopped["reason"]) == (True, "stopped", "Stopped as requested.")
    assert str(tmp_path / "checkpoint-3") in events(hub, first, "log")[-1]["text"]

    sft(tmp_path, second).train(resume_from_checkpoint=True)
    round = ending(hub, second)
    assert second.round == first.round
    assert [(each["first_step"], each["last_step"]) for each in round["attempts"]] == [(1, 3), (4, 8)]
    assert round["phase"].startswith("Waiting to examine")
    assert "holds out 2 rows that the script trained on" in str(events(hub, second, "log"))

    (unbroken := sft(tmp_path / "unbroken")).train()
    loaded = as_a_machine_loads_it(tiny_student, download(hub, second, tmp_path))
    torch.testing.assert_close(logits(loaded), logits(unbroken.model), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "arguments",
    [
        {"save_strategy": "best", "eval_steps": 1},
        {"save_strategy": "steps", "save_steps": 2, "eval_steps": 2, "save_total_limit": 1},
    ],
)
def test_a_stops_checkpoint_is_kept_where_trainer_would_keep_only_the_best(
    hub, tiny_student, tmp_path, arguments
):
    callback = RoundhouseCallback("best")
    worst_is_best = {"eval_strategy": "steps", "metric_for_best_model": "loss", "greater_is_better": True}
    trainer(
        tiny_student, tmp_path, [press(hub, callback, "stop"), callback], **worst_is_best | arguments
    ).train()
    assert ending(hub, callback)["state"] == "stopped"
    assert (tmp_path / "checkpoint-3" / "optimizer.pt").exists()


@pytest.mark.parametrize(
    ("button", "step", "state", "last_step"), [("cancel", 3, "cancelled", 3), ("stop", 8, "done", 8)]
)
def test_cancel_ends_training_and_a_stop_at_the_last_step_is_too_late(
    hub, tiny_student, tmp_path, button, step, state, last_step
):
    callback = RoundhouseCallback("buttons")
    output = trainer(tiny_student, tmp_path, [press(hub, callback, button, step), callback]).train()
    assert (output.global_step, ending(hub, callback)["state"]) == (last_step, state)


@pytest.mark.parametrize(
    "lora",
    [
        {"lora_alpha": 5, "use_rslora": True, "rank_pattern": {"q_proj": 2}, "alpha_pattern": {"v_proj": 30}},
        {"target_modules": r".*\.1\..*[qk]_proj", "modules_to_save": ["lm_head", "norm"]},
        {"target_modules": ["embed_tokens", "up_proj"], "use_dora": True},
        {"init_lora_weights": "pissa"},
        None,  # the whole model is trained
    ],
)
def test_a_machine_gets_the_very_model_that_the_script_trained(hub, tiny_student, tmp_path, lora):
    model = adapted(tiny_student, **lora) if lora else AutoModelForCausalLM.from_pretrained(tiny_student)
    callback, before = RoundhouseCallback("shapes"), logits(model)
    trainer(tiny_student, tmp_path, [callback], model, max_steps=3).train()

    archive = download(hub, callback, tmp_path)
    assert adapter.is_model(archive) == (lora is None)
    assert (logits(model) - before).abs().max() > 0.1
    torch.testing.assert_close(
        logits(as_a_machine_loads_it(tiny_student, archive)), logits(model), atol=1e-4, rtol=0
    )


def test_a_script_that_seldom_logs_still_shows_a_loss(hub, tiny_student, tmp_path):
    callback = RoundhouseCallback("seldom")
    slow = [At(4, lambda: setattr(callback, "_logged_at", callback._logged_at - 30)), callback]
    trainer(tiny_student, tmp_path, slow, logging_steps=500).train()
    ending(hub, callback)
    assert {1, 4, 8} <= {event["step"] for event in events(hub, callback, "step")}


def test_an_adapter_in_bf16_arrives_with_the_same_values(hub, tiny_student, tmp_path):
    model, callback = adapted(tiny_student, torch.bfloat16), RoundhouseCallback("shapes")
    trainer(tiny_student, tmp_path, [callback], model, max_steps=1).train()
    _, tensors = adapter.unpack(download(hub, callback, tmp_path))
    own = {name.replace(".default", ""): p for name, p in model.named_parameters() if p.requires_grad}
    assert own.keys() == tensors.keys()
    assert all(torch.equal(torch.tensor(tensors[name]), own[name].detach().float()) for name in own)


def test_training_ends_while_the_hub_is_away_and_all_arrives_once_it_is_back(hub, tiny_student, tmp_path):
    proxy = Proxy(hub.port)
    callback = RoundhouseCallback("away", url=proxy.url)
    cut = At(2, lambda: wait_for(lambda: callback.round) and proxy.cut())
    assert trainer(tiny_student, tmp_path, [cut, callback]).train().global_step == 8
    assert shown(hub, callback)["state"] == "running"

    proxy.restore()
    assert ending(hub, callback)["state"] == "done"
    assert [event["step"] for event in events(hub, callback, "step")] == list(range(1, 9))
    proxy.close()


@pytest.mark.parametrize(
    ("choices", "said"),
    [
        ({"token": "rht_wrong"}, "does not know this token"),
        ({"url": "hub.invalid"}, "starts with http"),
    ],
)
def test_a_mistake_in_the_login_is_said_and_the_round_can_be_sent_later(
    hub, tiny_student, tmp_path, capsys, choices, said
):
    callback = RoundhouseCallback("later", **choices)
    assert trainer(tiny_student, tmp_path, [callback]).train().global_step == 8
    assert not callback.wait(PATIENCE)
    assert said in capsys.readouterr().err

    deliver_all(tmp_path)
    round = hub.api("GET", "rounds")["items"][0]
    assert (round["project"], round["step"], round["attempts"][0]["outcome"]) == ("ada/later", 8, "done")
    with pytest.raises(Refusal, match=r"Nothing in .* waits"):
        deliver_all(tmp_path)


def test_data_that_the_hub_cannot_use_costs_only_a_line_in_the_log(hub, tiny_student, tmp_path, capsys):
    endless = iter(lambda: {"text": "again"}, None)
    callback = RoundhouseCallback("odd-data", data=endless, exam=tmp_path / "absent.csv")
    trainer(tiny_student, tmp_path, [callback]).train()
    assert ending(hub, callback)["state"] == "done"
    assert "cannot use the exam" in str(events(hub, callback, "log"))
    assert "rows have no length" in capsys.readouterr().err


def test_no_fault_of_the_callback_reaches_the_script(hub, tiny_student, tmp_path, monkeypatch):
    lost, broken = RoundhouseCallback("faults"), RoundhouseCallback("faults")
    remove = At(2, lambda: wait_for(lambda: lost.round) and shutil.rmtree(tmp_path / "_roundhouse"))
    assert trainer(tiny_student, tmp_path, [remove, lost]).train().global_step == 8
    unnamed = trainer(tiny_student, tmp_path, [RoundhouseCallback(None)], logging_steps=500)
    assert unnamed.train().global_step == 8
    assert not any("loss" in entry for entry in unnamed.state.log_history)

    monkeypatch.setattr(weights, "save", lambda *_: 1 / 0)
    assert trainer(tiny_student, tmp_path, [broken]).train().global_step == 8
    assert "could not be collected. ZeroDivisionError" in ending(hub, broken)["reason"]


@pytest.mark.parametrize(
    ("error", "state", "reason"),
    [
        (RuntimeError("out of memory"), "failed", "RuntimeError: out of memory"),
        (KeyboardInterrupt(), "stopped", "signal"),
    ],
)
def test_an_exception_in_a_notebook_ends_the_round(
    hub, tiny_student, tmp_path, monkeypatch, error, state, reason
):
    def fail():
        raise error

    callback = RoundhouseCallback("notebook")
    with pytest.raises(type(error)):
        trainer(tiny_student, tmp_path, [At(2, fail), callback]).train()
    monkeypatch.setattr(sys, "last_value", error, raising=False)  # as IPython does, and Python at its exit
    round = ending(hub, callback)
    assert round["state"] == state
    assert reason in round["reason"]


def test_training_that_begins_again_after_a_caught_error_is_the_same_round(hub, tiny_student, tmp_path):
    callback, failing = RoundhouseCallback("again"), At(2, lambda: 1 / 0)
    own = trainer(tiny_student, tmp_path, [failing, callback])
    with pytest.raises(ZeroDivisionError):
        own.train()
    own.remove_callback(failing)
    own.train()
    assert [each["outcome"] for each in ending(hub, callback)["attempts"]] == ["crashed", "done"]


def test_sharded_weights_are_taken_from_where_the_script_saves_them(hub, tiny_student, tmp_path, monkeypatch):
    def script():
        own.train()
        own.save_model()

    monkeypatch.setattr(weights, "is_sharded", lambda _: True)
    callback = RoundhouseCallback("sharded")
    own = trainer(tiny_student, tmp_path, [callback])
    (thread := threading.Thread(target=script)).start()
    thread.join()
    loaded = as_a_machine_loads_it(tiny_student, download(hub, callback, tmp_path))
    torch.testing.assert_close(logits(loaded), logits(own.model), atol=1e-4, rtol=0)


def test_a_student_from_the_model_hub_is_pinned_to_the_commit_in_the_cache(tmp_path, monkeypatch):
    repository, commit = tmp_path / "models--ada--small", "c" * 40
    (repository / "snapshots" / commit).mkdir(parents=True)
    (repository / "snapshots" / commit / "config.json").write_text("{}")
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    assert weights.pinned(Student(id="ada/small")).revision == commit
    assert weights.pinned(Student(id="ada/other", revision="v2")).revision == "v2"


def test_a_chat_template_that_the_hub_will_not_use_is_noticed(tiny_student):
    tokenizer, student = AutoTokenizer.from_pretrained(tiny_student), Student(id=str(tiny_student))
    assert not weights.has_own_template(student, tokenizer)
    tokenizer.chat_template = "{{ messages }}"
    assert weights.has_own_template(student, tokenizer)
