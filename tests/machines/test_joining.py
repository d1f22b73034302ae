import ast
import json
import re
from datetime import timedelta

import pytest
from django.test import Client
from django.utils import timezone

from machines.fleet import joining, script
from machines.fleet.presence import Connection, Dismissal
from machines.models import JoinCode, Machine
from nodeagent.protocol.errors import Refusal
from tests.support.stand_in import StandIn, gpu


def token(letter):
    return "rhm_" + letter * 64


def values(text):
    return json.loads(ast.literal_eval(re.search(r'HUB = json.loads\((".*")\)', text)[1]))


def test_a_code_has_128_bits_and_is_stored_hashed(owner):
    secret = re.search(r"rhj_([0-9a-f]+)", owner.api("POST", "join-codes", {})["line"])[1]
    assert len(secret) == 32
    assert secret not in str(list(JoinCode.objects.values())) + str(owner.api("GET", "join-codes"))


def test_a_shell_code_is_for_one_machine_which_may_repeat_itself(owner):
    _, secret = joining.mint(owner.user)
    assert (
        values(Client().get(f"/join/{secret}").content.decode())["code"] == secret
    )  # which does not spend it
    assert joining.register(token("a"), secret, "desk.local") == joining.register(token("a"), secret, "other")
    assert Machine.objects.get().name == "desk"
    with pytest.raises(Refusal, match="used already, by desk"):
        joining.register(token("b"), secret, "desk")


def test_a_notebook_rejoins_as_the_same_machine_and_ends_its_earlier_self(owner):
    code, secret = joining.mint(owner.user, "colab")
    assert code.expires_at - timezone.now() > timedelta(days=6.9)
    first = joining.register(token("a"), secret, "4f1c")
    assert (first.name, joining.register(token("b"), secret, "9e2d")) == ("colab-1", first)
    with pytest.raises(Dismissal):
        Connection(token("a")).machine()


def test_a_machine_that_rejoins_gives_its_job_back_at_once(owner):
    round, box = owner.train(), StandIn(owner)
    box.take()
    JoinCode.objects.update(reusable=True, digest=joining.secrets.digest("again"))
    joining.register(token("b"), "again", "host")
    assert owner.round(round)["state"] == "queued"


def test_expired_revoked_and_unknown_codes_say_so(owner):
    expired = joining.mint(owner.user, lasts=timedelta(seconds=-1))[1]
    code, revoked = joining.mint(owner.user)
    owner.api("DELETE", f"join-codes/{code.pk}")
    for secret, word in [(expired, "has expired"), (revoked, "been revoked"), ("rhj_0", "does not know")]:
        with pytest.raises(Refusal, match=word):
            joining.register(token("a"), secret, "host")
    assert owner.api("GET", "join-codes") == []


def test_revoking_a_machine_ends_its_token_its_code_and_its_attempt(owner):
    round, box = owner.train(), StandIn(owner)
    box.take()
    owner.api("POST", f"machines/{box.machine.pk}/revoke")
    assert owner.round(round)["state"] == "queued"
    assert box.request("GET", "node/attempt").status_code == 401
    assert JoinCode.objects.get().revoked_at


def test_a_second_agent_with_the_same_token_displaces_the_first(owner):
    box = StandIn(owner)
    first, box.connection = box.connection, Connection(box.token)
    box.beat(instance="two")
    with pytest.raises(Dismissal, match="Another agent"):
        first.orders()


def test_names_that_clash_are_numbered(owner):
    assert [StandIn(owner, "box").machine.name for _ in range(3)] == ["box", "box-2", "box-3"]
    assert "letters, digits" in owner.refusal("POST", "join-codes", {"name": "a; rm -rf"})


def test_nothing_in_the_script_becomes_code(hub_db):
    nasty = "http://x/\"); print('owned') #\\\n{{ 1 }}"
    assert values(script.render(nasty, "code", "shell"))["url"] == nasty


def test_only_the_notebooks_line_replaces_its_shell_and_only_rented_machines_leave(owner):
    shell, colab = (owner.api("POST", "join-codes", {"kind": kind})["line"] for kind in ("shell", "colab"))
    assert shell.startswith("curl -fsS") and "exec" not in shell
    assert colab.startswith("!curl -fsS") and "&& exec python3" in colab
    scripts = [Client().get(re.search(r"/join/\w+", line)[0]).content.decode() for line in (shell, colab)]
    assert [values(text)["idle_minutes"] for text in scripts] == [0, 15]


def test_staff_set_the_public_url_and_lines_follow_at_once(owner, staff):
    def page():
        return owner.browser.post(
            "/machines/", {"kind": "colab"}, HTTP_HOST="127.0.0.1:8000"
        ).content.decode()

    assert "Other computers cannot reach this hub" in page()
    assert owner.browser.post("/public-url/", {"url": "https://mine.example.org"}).status_code == 403
    assert staff.browser.post("/public-url/", {"url": "https://hub.example.org/$(x)"}).status_code == 400
    staff.browser.post("/public-url/", {"url": "https://Hub.example.org/"})
    assert "!curl -fsS https://hub.example.org/join/rhj_" in page()
    assert "cannot reach" not in page()


def test_the_pages_show_a_machines_cards_and_log_as_text(owner):
    box = StandIn(owner, gpus=[gpu(free=4096)])
    box.beat(log=[f"<script>{n}</script>" for n in range(400)])
    assert "4.0 GiB free of 15.6 GiB" in owner.page("/machines/")
    page = owner.page(box.machine.get_absolute_url())
    assert "&lt;script&gt;399" in page and "&lt;script&gt;99&lt;" not in page
