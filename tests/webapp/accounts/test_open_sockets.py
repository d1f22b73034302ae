"""A socket ends with the right that opened it."""

import pytest
from asgiref.sync import async_to_sync, sync_to_async
from django.test import Client

from machines.fleet import joining
from machines.web import page_socket
from tests.support.sockets import PATIENCE, closed_by, socket
from tests.support.stand_in import StandIn
from webapp.accounts.models import User

pytestmark = pytest.mark.usefixtures("no_timer")


@pytest.fixture
def no_timer(monkeypatch):
    monkeypatch.setattr(page_socket, "RECHECK_SECONDS", 3600)


def save(user, **fields):
    vars(user).update(fields)
    user.save()


ENDINGS = {
    "deactivated": lambda person: save(person.user, is_active=False),
    "no longer staff": lambda person: save(person.user, is_staff=False),
    "signed out": lambda person: person.browser.post("/sign-out/"),
    "new password": lambda person: person.browser.post(
        "/account/password/", {"new_password1": "a long new one", "new_password2": "a long new one"}
    ),
}


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("path", ["/ws/page/", "/ws/rounds/{}/"])
def test_a_pages_socket_closes_at_once(staff, path, ending):
    path = path.format(staff.train().pk) if "{" in path else path
    assert closed_by(lambda: ENDINGS[ending](staff), path, staff.browser) == page_socket.SIGNED_OUT


def test_it_closes_soon_even_if_no_message_says_so(owner, monkeypatch):
    monkeypatch.setattr(page_socket, "RECHECK_SECONDS", 0.05)
    code = closed_by(lambda: User.objects.update(is_active=False), "/ws/page/", owner.browser)
    assert code == page_socket.SIGNED_OUT


def test_signing_out_of_one_browser_leaves_anothers_socket_open(owner):
    (other := Client()).force_login(owner.user)

    @async_to_sync
    async def answers():
        communicator = socket("/ws/page/", owner.browser)
        await communicator.connect(PATIENCE)
        await sync_to_async(other.post)("/sign-out/")
        assert await communicator.receive_nothing(0.3)
        await communicator.send_json_to("")
        answer = await communicator.receive_json_from(PATIENCE)
        await communicator.disconnect()
        return answer

    assert answers() == {}


@pytest.mark.parametrize("ending", ["deactivated", "revoked"])
def test_a_machine_that_says_nothing_is_dismissed_at_once(owner, ending):
    box = StandIn(owner)
    end = {"deactivated": lambda: ENDINGS[ending](owner), "revoked": lambda: joining.revoke(box.machine)}
    assert closed_by(end[ending], "/ws/machine/", token=box.token) in (None, 1000)
