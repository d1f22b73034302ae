"""Schemathesis makes requests from the API's own schema, valid and invalid, and none gets a 500.
ROUNDHOUSE_TEST_EXAMPLES asks for a longer run."""

import json
import os
import socket
from contextlib import suppress
from itertools import count
from types import SimpleNamespace
from urllib.parse import urlencode

import pytest
import schemathesis
from django.test import Client
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis.errors import Unsatisfiable
from schemathesis import GenerationMode
from schemathesis.core.control import SkipTest

from nodeagent.protocol.messages import ATTEMPT_HEADER
from tests.support.filled import PROJECT, fill
from tests.support.people import STUDENT
from tests.support.routes import address, undone
from training.chat.requests import Request
from webapp.accounts.models import Hub
from webapp.api import api

pytestmark = pytest.mark.slow

EXAMPLES = int(os.environ.get("ROUNDHOUSE_TEST_EXAMPLES", 3))
QUICK = settings(
    database=None, deadline=None, phases=[Phase.generate], suppress_health_check=list(HealthCheck)
)


@pytest.fixture
def no_network(monkeypatch):
    """Launches, downloads and notifications start after a commit, and every request here is rolled back."""

    def refuse(host, *_, **__):
        pytest.fail(f"A request made the hub look for {host}.")

    weights = [SimpleNamespace(rfilename="model.safetensors")]
    info = SimpleNamespace(siblings=weights, safetensors=None, sha="a" * 40, config={})
    monkeypatch.setattr("huggingface_hub.model_info", lambda *_, **__: info)
    monkeypatch.setattr(socket, "getaddrinfo", refuse)


def fields_of(operation, components):
    content = operation.definition.raw.get("requestBody", {}).get("content", {})
    name = content.get("application/json", {}).get("schema", {}).get("$ref", "").rpartition("/")[2]
    return components.get(name, {}).get("properties", {})


def as_json(body):
    return json.dumps(body) if isinstance(body, dict | list | str | int | float | None) else ""


def failure(client, method, path, body):
    with undone():
        response = client.generic(method, path, content := as_json(body), "application/json")
    if response.status_code >= 500 and response.status_code != 507:  # which says that a file does not fit
        error = response.exc_info[1] if response.exc_info else response.content
        return f"{error!r:.200} from {path:.200} with {content:.600}"
    return None


def cases(operation, mode, examples=EXAMPLES):
    found = []

    @seed(EXAMPLES)
    @settings(QUICK, max_examples=examples)
    @given(operation.as_strategy(mode))
    def collect(case):
        found.append(case)

    with suppress(Unsatisfiable, SkipTest):  # a route that takes nothing cannot be given anything wrong
        collect()
    return found


def test_no_request_gets_a_500(owner, staff, no_network):
    ids, box = fill(owner, staff)
    owner.user.is_staff = True  # who gets furthest on every route
    owner.user.save()
    document = json.loads(json.dumps(api.get_openapi_schema()))
    real = {"project": PROJECT, "datasets": [ids["datasets"]], "student": STUDENT, "hub": Hub.get().uid.hex}
    rounds, failures, turns = [ids[each] for each in ("rounds", "running", "failed")], {}, count()
    for result in schemathesis.openapi.from_dict(document).get_all_operations():
        operation = result.ok()
        token = box.token if "/node/" in operation.path else owner.token
        headers = {"Authorization": f"Bearer {token}", ATTEMPT_HEADER: str(box.attempt.pk)}
        client, method = Client(headers=headers, raise_request_exception=False), operation.method.upper()
        fields = {
            k: v for k, v in real.items() if k in fields_of(operation, document["components"]["schemas"])
        }
        valid = cases(operation, GenerationMode.POSITIVE)
        assert valid, operation.label
        for case in valid + cases(operation, GenerationMode.NEGATIVE):
            path, body = case.formatted_path, case.body
            if (turn := next(turns)) % 4:  # made-up ids seldom get further than a 404
                route = case.path[1:].replace("{", "<").replace("}", ">")
                path = address(route, ids | {"rounds": rounds[turn % 4 - 1]})
                body = body | fields if isinstance(body, dict) else body
            query = urlencode(case.query or {}, doseq=True, errors="replace")
            if problem := failure(client, method, f"{path}?{query}", body):
                failures.setdefault(f"{operation.label}: {problem[:40]}", f"{operation.label}: {problem}")
    assert not failures, "\n".join(failures.values())


def test_no_chat_request_gets_a_500(owner, staff, no_network):
    """Its route is OpenAI's, and so not in the API's schema. The owner's one machine is busy."""
    fill(owner, staff)
    owner.api("PUT", f"projects/owner/{PROJECT}/serving", {"on": False})
    schema = Request.model_json_schema(ref_template="#/components/schemas/{model}")
    post = {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}
    document = {"openapi": "3.1.0", "info": {"title": "", "version": ""}, "paths": {"/": {"post": post}}}
    document["components"] = {"schemas": schema.pop("$defs")}
    operation, statuses = schemathesis.openapi.from_dict(document)["/"]["POST"], set()
    real = [{"model": PROJECT}, {"model": PROJECT, "messages": [{"role": "user", "content": "a"}]}]
    for case in [each for mode in GenerationMode for each in cases(operation, mode, 5 * EXAMPLES)]:
        for body in [case.body | each for each in real] if isinstance(case.body, dict) else [case.body]:
            response = owner.client.post("/v1/chat/completions", as_json(body), "application/json")
            assert response.status_code == 400 or response.json()["error"]["code"] == "no_machine", body
            statuses.add(response.status_code)
    assert statuses == {400, 503}
