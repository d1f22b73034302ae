"""What people type stays text outside pages too, and what no database can hold is refused at the door.
The walk checks the pages."""

import ast
import json
import shlex

import pytest
from django.test import Client, RequestFactory

from machines.files import downloads, store
from machines.fleet import script
from tests.support.stand_in import StandIn

AWKWARD = """a"'\\ b`id`$(id);\n{{ 7 }}\"\"\"%s"""


def test_an_address_and_a_code_stay_text_in_the_node_script_and_the_line(db):
    tree = ast.parse(script.render(AWKWARD, AWKWARD, "shell"))
    [call] = [
        each.value for each in tree.body if isinstance(each, ast.Assign) and each.targets[0].id == "HUB"
    ]
    assert json.loads(call.args[0].value).items() >= {"url": AWKWARD, "code": AWKWARD}.items()
    assert shlex.split(script.line(AWKWARD, "rhj_1", "shell"))[2] == f"{AWKWARD}/join/rhj_1"


def test_no_such_address_gets_that_far(staff):
    for host in ("hub$(id)", "hub'x", "{hub}"):
        assert Client().get("/join/x", headers={"Host": host}).status_code == 400
        assert staff.browser.post("/public-url/", {"url": f"https://{host}"}).status_code == 400


@pytest.mark.parametrize("name", ["a b", "a\n", "../a", "a/b/c", "$(id)", "-a", "a'b", "<a>"])
def test_names_that_go_into_lines_and_file_names_are_plain(owner, name):
    assert "name" in owner.refusal("POST", "join-codes", {"name": name})
    new = {"project": f"{name}x", "student": "/models/tiny", "datasets": [owner.dataset()["id"]]}
    assert owner.refusal("POST", "rounds", new)


def test_a_files_name_reaches_neither_the_disk_nor_a_second_header(owner):
    name = '../../x"; filename="y.html\r\nSet-Cookie: a=b'
    file = store.save(owner.user.pk, name, [b"<script>"])
    assert ".." not in file.path
    response = downloads.respond(RequestFactory().get("/"), file, name)
    assert response["Content-Disposition"].startswith("attachment; filename*=utf-8''")
    assert not set('"\r\n') & set(response["Content-Disposition"])
    assert response["Content-Type"] == "application/octet-stream"


def test_a_machine_cannot_name_an_output_outside_the_jobs_folder(owner):
    box = StandIn(owner)
    owner.train()
    box.take()
    file = box.upload("plain", b"bytes")
    for name in ("../plain", "/plain", "..", "plain\n"):
        report = {"result": {"outcome": "done", "outputs": [name]}, "files": [file | {"name": name}]}
        assert box.request("POST", "node/attempt/report", report).status_code == 422


@pytest.mark.parametrize(
    ("body", "said"),
    [
        (rb'{"name": "a\u0000"}', "NUL"),
        (rb'{"name": "\ud800"}', "surrogate"),
        (b'{"hours": NaN}', "NaN"),
        (b'{"hours": 1e999}', "Infinity"),
        (b'{"a": ' + b"[" * 64 + b"]" * 64 + b"}", "at most 64 levels"),
        (b"[" * 100_000, "at most 64 levels"),
        (b'{"name": "\xff"}', "not JSON"),
        (b'{"hours": ' + b"9" * 5000 + b"}", "not JSON"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_json_that_cannot_be_stored_is_refused(owner, body, said):
    assert said in owner.refusal("POST", "join-codes", body)


def test_json_at_the_nesting_limit_is_taken(owner):
    assert owner.api("POST", "join-codes", b'{"a": ' + b"[" * 63 + b"]" * 63 + b"}")


def test_a_machines_report_is_mended_instead_since_it_would_be_sent_for_ever(owner):
    box, round = StandIn(owner), owner.train()
    box.take()
    box.report("failed", detail="bad \0 byte \ud800", summary={"loss": float("nan")})
    assert "bad \ufffd byte \ufffd" in owner.round(round)["reason"]


def test_nul_is_refused_in_addresses_and_forms(owner):
    for response in (
        owner.browser.get("/api/v1/projects/owner/a%00"),
        owner.browser.get("/rounds/new/?project=%00"),
        owner.browser.post("/rounds/new/", {"project": "\0"}),
    ):
        assert (response.status_code, "NUL" in response.text) == (400, True)
