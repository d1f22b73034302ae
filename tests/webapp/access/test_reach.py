"""What someone who is let in still cannot reach."""

from django.test import Client

from machines.fleet import joining
from tests.support.filled import MACHINE, PROJECT, fill
from tests.support.people import STUDENT
from tests.support.stand_in import StandIn
from webapp.accounts.models import Hub


def test_another_owners_things_cannot_be_named_in_a_request(owner, outsider, staff):
    ids, _ = fill(owner, staff)
    finished = owner.upload(b"prompt,completion\na,b\n")
    new = {"project": "mine", "student": STUDENT, "datasets": [outsider.dataset()["id"]]}
    for change in (
        {"datasets": [ids["datasets"]]},
        {"exam": ids["datasets"]},
        {"parent": ids["rounds"]},
        {"project": f"owner/{PROJECT}"},
    ):
        assert outsider.request("POST", "rounds", new | change).status_code == 404
    for name in (MACHINE, f"owner/{MACHINE}"):
        assert "No machine is named" in outsider.refusal("POST", "rounds", new | {"machine": name})
    assert "finished upload" in outsider.refusal("POST", "datasets", {"upload": finished})
    trial = {"project": "mine", "datasets": new["datasets"], "students": [f"round:{ids['rounds']}"]}
    assert outsider.request("POST", "trials", trial).status_code in (400, 404)

    own = outsider.train()
    StandIn(outsider).work()
    own.refresh_from_db()
    for path in (
        f"/sittings/{own.sitting_id}/?against={ids['sittings']}",
        f"/rounds/new/?from={ids['rounds']}",
        f"/api/v1/rounds?project=owner/{PROJECT}",
    ):
        assert outsider.browser.get(path).status_code == 404
    assert PROJECT not in outsider.page(f"/rounds/new/?dataset={ids['datasets']}")


def test_a_machine_reaches_only_its_present_attempts_files(owner, outsider):
    theirs, box = outsider.train(), StandIn(owner)
    mine, later = owner.train(), owner.train("other")
    first = box.take()
    mine.refresh_from_db()
    own = mine.job.files.first().file_id
    assert box.request("GET", f"node/attempt/files/{own}").status_code == 200
    for file in (theirs.job.files.first().file_id, later.job.files.first().file_id, mine.exam.file_id):
        assert box.request("GET", f"node/attempt/files/{file}").status_code == 404
        assert box.request("GET", f"uploads/{file}").status_code == 404
    earlier = box.upload("spare", b"bytes")
    box.report("failed")
    assert box.request("GET", f"node/attempt/files/{own}").status_code == 410
    assert box.take() != first
    assert box.request("GET", f"node/attempt/files/{own}").status_code == 404
    assert box.request("POST", "node/attempt/checkpoints", earlier | {"step": 1}).status_code >= 400
    assert not later.job.checkpoints()

    present, box.attempt = box.attempt, StandIn(outsider).take()
    assert box.request("GET", "node/attempt").status_code == 410
    box.attempt = present
    joining.revoke(box.machine)
    assert box.request("GET", "node/attempt").status_code == 401


def test_a_session_needs_its_csrf_token_and_the_hubs_own_origin(owner):
    browser = Client(enforce_csrf_checks=True)
    browser.force_login(owner.user)
    assert browser.post("/api/v1/join-codes", {}, "application/json").status_code == 403
    browser.get("/account/")
    form = {"name": "x", "csrfmiddlewaretoken": browser.cookies["csrftoken"].value}
    Hub.set(tunnel_url="https://yard.example")
    origins = ("http://testserver", "https://yard.example", "https://elsewhere.example")
    statuses = [browser.post("/account/", form, headers={"Origin": each}).status_code for each in origins]
    assert statuses == [200, 200, 403]
