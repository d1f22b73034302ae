"""An owner reaches only their own things, by page, API and socket alike."""

import re

import pytest
from asgiref.sync import async_to_sync
from channels.testing import WebsocketCommunicator
from django.test import Client
from django.urls import URLResolver, get_resolver

from machines.fleet import joining
from machines.models import JoinCode, StoredFile
from tests.support.people import STUDENT
from tests.support.stand_in import StandIn
from webapp.accounts.models import ApiToken
from webapp.api import api
from webapp.asgi import application

PUBLIC = {"healthz", "sign-in/", "sign-in/link/", "sign-out/", "join/<slug:secret>", "setup/<secret>/"}


@pytest.fixture
def things(owner):
    """The id of one of the owner's things of each kind, by the first word of its address."""
    round, box = owner.train(), StandIn(owner)
    trial = owner.api("POST", "trials", {"project": "colours", "students": [STUDENT]})
    box.work()
    round.refresh_from_db()
    return {
        "rounds": round.pk,
        "projects": round.project_id,
        "datasets": round.datasets.get().pk,
        "trials": trial["id"],
        "sittings": round.sitting_id,
        "machines": box.machine.pk,
        "join-codes": joining.mint(owner.user)[0].pk,
        "uploads": StoredFile.objects.filter(attempt=None).first().pk,
        "account": ApiToken.objects.get(owner=owner.user).pk,
    }


def filled(route, things):
    names = {
        "pk": things.get(route.split("/")[0], 1),
        "step": 1,
        "owner": "owner",
        "name": "colours",
        "key": "cpu",
    }
    return re.sub(r"[<{](?:\w+:)?(\w+)[>}]", lambda m: str(names.get(m[1], "remove")), route)


def page_routes(patterns=None, prefix=""):
    for each in get_resolver().url_patterns if patterns is None else patterns:
        route = prefix + str(each.pattern)
        if not isinstance(each, URLResolver):
            yield route
        elif route not in ("admin/", "api/v1/"):
            yield from page_routes(each.url_patterns, route)


def api_routes():
    for path, methods in api.get_openapi_schema()["paths"].items():
        for method in methods:
            yield method.upper(), path.removeprefix("/api/v1/")


def test_no_page_opens_without_signing_in_or_for_another_owner(things, outsider):
    routes = set(page_routes()) - PUBLIC
    assert len(routes) > 20
    for route in routes:
        path = f"/{filled(route, things)}"
        assert Client().post(path)["Location"].startswith("/sign-in/"), route
        if "<" in route:
            assert outsider.browser.post(path, {"keep_free_mib": 0}).status_code == 404, route
    for path in ("/", "/machines/", "/datasets/", "/rounds/new/?project=owner/colours"):
        assert not re.search(r"colours|data\.csv|>box<", outsider.page(path))


def test_no_api_route_answers_a_stranger_or_another_owner(things, outsider):
    for method, route in api_routes():
        path = f"{filled(route, things)}?offset=0&scorer=exact"
        if route != "node/register":
            assert Client().generic(method, f"/api/v1/{path}").status_code == 401, route
        if route.startswith("node/") and route != "node/register":
            assert outsider.request(method, path).status_code == 401, route
        elif "{" in route:
            assert (
                outsider.request(method, path, None if method == "GET" else {"steps": 1}).status_code == 404
            ), route
    assert [outsider.api("GET", path) for path in ("machines", "join-codes")] == [[], []]
    assert [outsider.api("GET", path)["count"] for path in ("rounds", "projects", "datasets")] == [0, 0, 0]
    assert JoinCode.objects.usable().exists()


def test_another_owners_things_cannot_be_named_in_a_request(things, outsider):
    new = {"project": "mine", "student": STUDENT, "datasets": [outsider.dataset()["id"]]}
    for change in (
        {"datasets": [things["datasets"]]},
        {"exam": things["datasets"]},
        {"parent": things["rounds"]},
        {"project": "owner/colours"},
    ):
        assert outsider.request("POST", "rounds", new | change).status_code == 404
    assert "No machine is named box" in outsider.refusal("POST", "rounds", new | {"machine": "box"})
    assert "finished upload" in outsider.refusal("POST", "datasets", {"upload": things["uploads"]})


def test_staff_see_everything(things, staff):
    assert staff.api("GET", f"rounds/{things['rounds']}")["project"] == "owner/colours"
    assert "owner/box" in staff.page("/machines/")


def test_a_machine_reaches_only_its_present_attempt(owner, outsider):
    theirs, box = outsider.train(), StandIn(owner)
    mine = owner.train()
    box.take()
    mine.refresh_from_db()
    for file in (theirs.job.files.first().file_id, mine.exam.file_id):
        assert box.request("GET", f"node/attempt/files/{file}").status_code == 404
    assert box.request("GET", f"rounds/{mine.pk}").status_code == 401
    box.attempt = StandIn(outsider).take()
    assert box.request("GET", "node/attempt").status_code == 410


def test_a_pages_session_needs_its_csrf_token_in_the_api(owner):
    browser = Client(enforce_csrf_checks=True)
    browser.force_login(owner.user)
    assert browser.post("/api/v1/join-codes", {}, "application/json").status_code == 403


def connects(path, person=None, origin=b"http://hub"):
    headers = [(b"host", b"hub"), (b"origin", origin)]
    if person:
        headers.append((b"cookie", f"sessionid={person.browser.cookies['sessionid'].value}".encode()))

    async def attempt():
        socket = WebsocketCommunicator(application, path, headers)
        connected, _ = await socket.connect(timeout=60)
        await socket.disconnect(timeout=60)
        return connected

    return async_to_sync(attempt)()


def test_a_rounds_socket_opens_only_for_its_owner_and_staff_on_the_hubs_own_pages(owner, outsider, staff):
    path = f"/ws/rounds/{owner.train().pk}/"
    assert [connects(path, person) for person in (owner, staff, outsider, None)] == [True, True, False, False]
    assert not connects(path, owner, origin=b"http://elsewhere")
    assert [connects("/ws/page/", person) for person in (owner, None)] == [True, False]
