"""A hub that an earlier version stored still opens, and its stopped round goes on as it would have."""

import json
import shutil
from pathlib import Path

import pytest

from nodeagent.engine.job import Job
from nodeagent.protocol.events import EVENT
from nodeagent.protocol.folder import JobFolder, Task
from tests.support.people import Person
from tests.support.stand_in import StandIn, body
from training.models import Dataset, Round
from webapp.operations import restore

HERE = Path(__file__).parent


def run_engine(machine, folder):
    """Does the agent's part between the hub and a real engine."""
    briefing = machine.api("GET", "node/attempt")
    saved = briefing["checkpoints"][0]
    folder.create()
    targets = {each["id"]: folder.inputs / each["name"] for each in briefing["inputs"]}
    for pk, target in (targets | {saved["id"]: folder.checkpoint(saved["step"])}).items():
        target.write_bytes(body(machine.request("GET", f"node/attempt/files/{pk}")))
    folder.task.write_text(Task(spec=briefing["spec"]).model_dump_json())
    result = Job(folder).run()
    assert result.outcome == "done", result
    machine.send(*map(EVENT.validate_json, filter(None, folder.events.read_bytes().splitlines())))
    outputs = {name: (folder.outputs / name).read_bytes() for name in result.outputs}
    machine.report("done", outputs, summary=result.summary)


def test_the_stored_hub_opens_and_resumes(hub_db, tmp_path, monkeypatch):
    restored = restore.read(HERE / "hub.tar.gz")
    assert restored.files and not restored.missing + restored.damaged
    ada, round, dataset = Person("ada"), Round.objects.get(), Dataset.objects.get()
    for page in ("/", "/machines/", *(each.get_absolute_url() for each in (round, round.project, dataset))):
        ada.page(page)
    assert len(list(dataset.rows())) == 120
    assert ada.round(round)["state"] == "stopped"

    shutil.copytree(HERE / "student", tmp_path / "student")
    monkeypatch.setenv("HOME", str(tmp_path))  # the round's student is ~/student
    ada.api("POST", f"rounds/{round.pk}/resume", {})
    machine = StandIn(ada, "new")
    attempt = machine.take()
    run_engine(machine, JobFolder(tmp_path / "job"))
    expected = json.loads((HERE / "next-losses.json").read_text())
    steps = round.job.events.filter(kind="step", attempt_number=attempt.number).order_by("number")[:5]
    assert {str(each.step): each.value for each in steps} == pytest.approx(expected, rel=1e-3)

    machine.work()
    done = ada.round(round)
    assert (done["state"], done["step"], done["partial"], done["score"]) == ("done", 100, False, 1)
    assert ada.train(datasets=[dataset.pk]).exam == round.exam  # its project remembers each group's side
