"""A shared machine does its guests' work, and tells neither side anything else."""

import pytest

from machines.models import Machine
from tests.support.filled import PRIVATE, PROJECT
from tests.support.stand_in import StandIn
from training import students
from training.exports import making

PUBLIC_STUDENT = "someone/model"


@pytest.fixture
def box(owner, monkeypatch):
    """The owner's machine, of which the outsider is a guest."""
    pin = students.pin
    monkeypatch.setattr(
        students,
        "pin",
        lambda name, *more, **how: (
            students.Pinned(name) if name == PUBLIC_STUDENT else pin(name, *more, **how)
        ),
    )
    box = StandIn(owner)
    Machine.objects.update(shared=True)
    return box


def test_a_guest_never_reads_a_folder_on_the_machine(box, outsider):
    for folder in ("/models/tiny", "~/tiny", " /models/tiny"):
        outsider.train(student=folder)
    outsider.api("POST", "trials", {"project": "colours", "students": ["/models/tiny"]})
    outsider.request("POST", "rounds", {"project": "colours", "student": "/a", "machine": "owner/box"})
    assert box.take() is None
    outsider.train(student=PUBLIC_STUDENT)
    assert box.take().job.spec["student"]["id"] == PUBLIC_STUDENT


def test_nor_through_a_round_that_was_trained_on_their_own_machine(box, outsider):
    own, round = StandIn(outsider, "own"), outsider.train()
    own.work()
    Machine.objects.filter(pk=own.machine.pk).update(paused=True)
    round.refresh_from_db()
    making.ensure(round, "q8_0")
    outsider.api("POST", "trials", {"project": "colours", "students": [f"round:{round.pk}"]})
    question = {"model": f"colours:{round.pk}", "messages": [{"role": "user", "content": "hello"}]}
    assert outsider.client.post("/v1/chat/completions", question, "application/json").status_code == 503
    assert box.take() is None


def test_its_owner_sees_nothing_of_a_guests_work(box, owner, outsider):
    round = outsider.train(PROJECT, student=PUBLIC_STUDENT)
    box.take()
    box.checkpoint(1)
    owner.train("waiting")
    pk = box.machine.pk
    for path in (
        "",
        "machines/",
        f"machines/{pk}/",
        "api/v1/machines",
        f"api/v1/machines/{pk}",
        "api/v1/rounds",
    ):
        seen = owner.page(f"/{path}")
        assert PRIVATE not in seen and f"/rounds/{round.pk}/" not in seen, path
    for file in round.job.files.values_list("file", flat=True):
        assert owner.request("GET", f"uploads/{file}").status_code == 404
    assert round.job.checkpoints().get().file.owner == outsider.user  # whose quota it counts against


def test_a_guest_sees_nothing_of_the_machines_log_or_its_other_work(box, owner, outsider):
    theirs = owner.train(PROJECT)
    box.take()
    box.beat(log=[PRIVATE])
    round, pk = outsider.train(student=PUBLIC_STUDENT), box.machine.pk
    assert "number 1 of 1" in outsider.round(round)["reason"]
    for path in ("", "machines/", "api/v1/machines", f"rounds/{round.pk}/", f"api/v1/rounds/{round.pk}"):
        assert PRIVATE not in outsider.page(f"/{path}"), path
    for path in (f"/machines/{pk}/", f"/api/v1/machines/{pk}", f"/api/v1/machines/{pk}/log"):
        assert outsider.browser.get(path).status_code == 404
    for action in ("pause", "revoke"):
        assert outsider.request("POST", f"machines/{pk}/{action}").status_code == 404
    box.report("failed")
    assert box.take().job == round.job
    assert box.request("GET", f"node/attempt/files/{theirs.job.files.first().file_id}").status_code == 404


def test_neither_sides_hugging_face_token_serves_the_other(box, owner, outsider):
    for person in (owner, outsider):
        person.api("PUT", "credentials/huggingface", {"values": {"token": f"hf_of{person.user}"}})
    outsider.train(student=PUBLIC_STUDENT)
    box.take()
    assert "hf_of" not in box.request("GET", "node/attempt").text
    environment = box.api("GET", "node/attempt")["environment"]
    assert (environment["HF_TOKEN"], environment["HF_HUB_DISABLE_IMPLICIT_TOKEN"]) == ("", "1")
    box.report("failed")
    owner.train(student=PUBLIC_STUDENT)
    box.take()
    assert box.api("GET", "node/attempt")["environment"]["HF_TOKEN"] == "hf_ofowner"


def test_a_deactivated_guest_gets_no_more_turns(box, owner, outsider):
    owner.train()
    box.take()
    outsider.train(student=PUBLIC_STUDENT)
    outsider.user.is_active = False
    outsider.user.save()
    box.report("failed")
    assert box.take() is None
