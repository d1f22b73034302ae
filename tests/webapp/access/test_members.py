"""What a member may do beyond what the walk shows: whose things it uses, and what removal ends."""

from contextlib import closing

import pytest

from machines.web import page_socket
from tests.support.chat_service import ChatService
from tests.support.chatting import Asker, Project, item
from tests.support.people import STUDENT, Person, colours_csv
from tests.support.sockets import closed_by
from tests.support.stand_in import StandIn
from tests.support.teaching import add_endpoint
from training.models import Dataset

PROJECT = "owner/colours"


def share(by, user, role, **more):
    return by.request("PUT", f"projects/{PROJECT}/members", {"user": user, "role": role} | more)


@pytest.fixture
def first(owner):
    return owner.train()


@pytest.fixture
def editor(owner, first):
    person = Person("editor")
    assert share(owner, "EDITOR", "editor").json() == {"user": "editor", "role": "editor", "requests": False}
    return person


def test_an_editors_round_uses_the_owners_machines_endpoints_and_quota(owner, editor):
    theirs, own = StandIn(editor, "theirs"), StandIn(owner)
    with closing(ChatService()) as paid, closing(ChatService()) as unused:
        add_endpoint(owner, paid), add_endpoint(editor, unused)
        prompts = "\n".join(item(n) for n in range(500, 520)).encode()
        data = editor.dataset(prompts, "prompts.txt", mapping={"prompts": True})["id"]
        before, round = editor.user.used_bytes, editor.train(PROJECT, datasets=[data], teacher="endpoint:big")
        assert not theirs.take()
        own.work()
    assert paid.requests and not unused.requests and editor.user.used_bytes == before
    assert (editor.round(round)["state"], round.started_by) == ("done", editor.user)
    assert "storage quota of owner" in editor.page(f"/rounds/new/?project={PROJECT}")
    assert owner.request("GET", f"datasets/{data}").status_code == 200


def test_a_member_sees_only_the_projects_datasets_and_takes_none_elsewhere(owner, editor, first):
    private, shared = owner.dataset(colours_csv(9), "private.csv")["id"], first.datasets.get().pk
    assert [each["id"] for each in editor.api("GET", "datasets")["items"]] == [shared]
    new = {"project": "mine", "student": STUDENT}
    assert "no dataset" in editor.refusal("POST", "rounds", new | {"project": PROJECT, "datasets": [private]})
    assert "another project" in editor.refusal("POST", "rounds", new | {"datasets": [shared]})
    assert "another project" in editor.refusal("PUT", "projects/editor/mine/guards/g", {"dataset": shared})


def test_drafts_are_each_editors_own_and_a_version_is_everyones(owner, editor, first):
    rows = f"/datasets/{first.datasets.get().pk}/rows/"
    editor.browser.post(rows, {"delete": 1})
    assert "to be saved" not in owner.page(rows)
    editor.browser.post(rows, {"save": ""})
    assert "An edit by editor" in owner.page(Dataset.objects.first().get_absolute_url())


def test_a_viewer_starts_nothing_and_no_member_shares(owner, editor):
    viewer = Person("viewer")
    share(owner, "viewer", "viewer")
    new = {"project": PROJECT, "datasets": [viewer.dataset()["id"]]}
    assert "only view" in viewer.refusal("POST", "rounds", new)
    assert "only view" in viewer.refusal("POST", "trials", new | {"students": [STUDENT]})
    assert share(viewer, "viewer", "editor").status_code == share(editor, "viewer", "none").status_code == 403
    assert (
        "no user" in share(owner, "nobody", "viewer").text and "owns" in share(owner, "owner", "viewer").text
    )
    assert share(viewer, "viewer", "none").status_code == 200 and not viewer.api("GET", "projects")["items"]


def test_requests_and_their_datasets_are_a_separate_choice(owner, editor):
    with closing(ChatService()) as teacher:
        add_endpoint(owner, teacher)
        project = Project(owner)
        project.ask(item(1))
        paths = [f"projects/{PROJECT}/requests", f"datasets/{project.dataset().pk}"]
        assert [editor.request("GET", each).status_code for each in paths] == [403, 404]
        share(owner, "editor", "viewer", requests=True)
        assert [editor.request("GET", each).status_code for each in paths] == [200, 200]
        Asker(editor.token, PROJECT, messages=[{"role": "user", "content": item(2)}]).wait()
    assert len(teacher.requests) == len(project.kept()) == 1  # a viewer spends nothing


@pytest.mark.parametrize("path", ["/ws/page/", "/ws/rounds/{}/"])
def test_removal_closes_open_sockets_at_once(owner, editor, first, path, monkeypatch):
    monkeypatch.setattr(page_socket, "RECHECK_SECONDS", 3600)
    code = closed_by(lambda: share(owner, "editor", "none"), path.format(first.pk), editor.browser)
    assert code == page_socket.SIGNED_OUT and editor.request("GET", f"rounds/{first.pk}").status_code == 404
