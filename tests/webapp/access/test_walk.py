"""Visits every page, route and socket as anonymous, a machine, an outsider, members, the owner and staff."""

import json
import re
from contextlib import nullcontext

import pytest
from asgiref.sync import async_to_sync
from django.contrib import admin
from django.test import Client
from django.urls import reverse

from nodeagent.protocol.messages import ATTEMPT_HEADER
from tests.support.filled import ENDPOINT, PRIVATE, PROJECT, SECRET, TAG, fill
from tests.support.people import Person
from tests.support.routes import address, routes, undone
from tests.support.sockets import PATIENCE, socket
from tests.webapp.access import rules
from tests.webapp.access.rules import ABSENT, IN, OUT
from webapp.asgi import sockets
from webapp.middleware import POLICY

STRANGERS = ("anonymous", "outsider")


class Visitor:
    """Brings all that it has, session and token, to every route."""

    def __init__(self, token=None, browser=None, attempt=None):
        self.token, self.browser = token, browser
        self.headers = {"Authorization": f"Bearer {token}"} if token else {}
        self.headers |= {ATTEMPT_HEADER: str(attempt.pk)} if attempt else {}
        self.client = Client(headers=self.headers, raise_request_exception=False)

    def visit(self, method, path, body=None):
        """What it changes is undone, so that the next visitor finds the same hub."""
        self.client.cookies.clear()
        if self.browser:
            self.client.cookies["sessionid"] = self.browser.cookies["sessionid"].value
        content = "" if method == "GET" else json.dumps(body or {})
        # The views under /v1/ write from other threads, which would wait for this one's transaction.
        with nullcontext() if path.startswith("/v1/") else undone():
            response = self.client.generic(method, path, content, "application/json")
        response.said = "" if response.streaming else response.content.decode(errors="replace")
        return response

    @async_to_sync
    async def connect(self, path, origin="http://hub"):
        communicator = socket(path, self.browser, self.token, origin)
        connected = (await communicator.connect(PATIENCE))[0]
        if connected and path == "/ws/machine/":  # a stranger is accepted, to be told why not
            await communicator.send_json_to({"type": "events", "attempt": 10**6, "first": 1, "events": []})
            connected = (await communicator.receive_json_from(PATIENCE))["type"] != "dismissed"
        await communicator.disconnect(timeout=PATIENCE)
        return IN if connected else OUT


def outcome(response):
    if response.status_code == 401 or re.match(r"/(sign-in|admin/login)/\?", response.get("Location", "")):
        return OUT
    return response.status_code if response.status_code in (403, 404, 405, 500) else IN


def methods(staff, path):
    if allowed := staff.visit("TRACE", path).get("Allow"):
        return sorted(set(allowed.split(", ")) - {"HEAD", "OPTIONS"})
    return [method for method in ("GET", "POST") if staff.visit(method, path).status_code != 405]


def walk_routes(visitors, ids):
    for route in rules.ROUTES:
        path = (rules.ADDRESSES.get(route) or address(route, ids)) + rules.QUERY.format(**ids)
        body = {name: ids.get(str(value), value) for name, value in rules.BODIES.get(route, {}).items()}
        for method in methods(visitors["staff"], path):
            for name, wanted in rules.rule_for(method, route).items():
                response = visitors[name].visit(method, path, body)
                if problem := fault(response, wanted, name):
                    yield f"{method} {route} as {name}: {problem}"


def fault(response, wanted, name):
    if outcome(response) != wanted:
        return f"{outcome(response)}, not {wanted}: {response.exc_info or response.said[:200]!r}"
    # A refusal may repeat the name that it was asked about.
    said = response.said.replace(PROJECT, "").replace(ENDPOINT, "") if wanted == ABSENT else response.said
    if name in STRANGERS and PRIVATE in said:
        return "it shows what is the owner's"
    if SECRET in said:
        return "it shows a stored credential"
    if "html" in response.get("Content-Type", ""):
        if TAG in response.said:
            return "text became markup"
        if not response.get("Content-Security-Policy", "").startswith(POLICY):
            return "it has no content policy"
    return None


def admin_addresses():
    """Django's own patterns are regular expressions in places, so these are found by name."""
    yield from map(reverse, ("admin:index", "admin:password_change", "admin:jsi18n"))
    for model in admin.site._registry:
        start = reverse(f"admin:{model._meta.app_label}_{model._meta.model_name}_changelist")
        yield start
        if row := model.objects.order_by("pk").first():
            yield f"{start}{row.pk}/change/"


def walk_admin(visitors, ids):
    every = {"/" + re.sub(r"\^|\$|\(.*\)|<\w+>", "1", r) for r in routes() if r.startswith("admin/")}
    opening = set(admin_addresses())
    for path in sorted((every | opening) - {"/admin/login/", "/admin/logout/"}):
        for name, wanted in rules.ADMIN.items():
            if wanted == IN and path not in opening:
                continue
            if problem := fault(visitors[name].visit("GET", path), wanted, name):
                yield f"{path} as {name}: {problem}"


def walk_sockets(visitors, ids):
    for route, rule in rules.SOCKETS.items():
        path = address(route, ids)
        for name, wanted in rule.items():
            if visitors[name].connect(path) != wanted:
                yield f"socket {route} as {name}: not {wanted}"
        # A machine's socket takes a header that no page can send, and no cookie.
        for origin in ("http://elsewhere", "http://hub.example", "http://hub:81", "http://[", "null", None):
            if visitors["owner"].connect(path, origin) != OUT:
                yield f"socket {route} opens from {origin}"


def test_every_route_has_a_rule():
    assert {route for route in routes() if not route.startswith("admin/")} == set(rules.ROUTES)
    assert {model._meta.model_name for model in admin.site._registry} == rules.ADMIN_MODELS
    assert set(routes(sockets)) == set(rules.SOCKETS)


@pytest.mark.parametrize("walk", [walk_routes, walk_admin, walk_sockets])
def test_every_visitor_meets_the_rule(walk, owner, outsider, staff):
    ids, box = fill(owner, staff)
    people = {"outsider": outsider, "owner": owner, "staff": staff}
    for role in ("viewer", "editor"):
        people[role], sharing = Person(role), {"user": role, "role": role, "requests": role == "editor"}
        owner.api("PUT", f"projects/owner/{PROJECT}/members", sharing)
    visitors = {name: Visitor(person.token, person.browser) for name, person in people.items()}
    visitors |= {"anonymous": Visitor(), "machine": Visitor(box.token, attempt=box.attempt)}
    problems = list(walk(visitors, ids | {"secret": "wrong"}))
    assert not problems, "\n".join(problems)
