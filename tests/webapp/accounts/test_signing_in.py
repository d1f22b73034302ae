"""Guessing is limited, and nobody is kept out by a stranger's guesses."""

import secrets
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from django.db import connection
from django.test import Client
from django.utils import timezone

from machines.fleet import joining
from tests.support.stand_in import StandIn
from webapp.accounts import tries
from webapp.accounts.models import Hub, Tries, User

PASSWORD = "turntable and tender"
SIGNED_IN, WRONG, REFUSED = 302, 200, 429


@pytest.fixture(autouse=True)
def people(hub_db, settings):
    settings.SIGN_IN_TRIES = settings.JOIN_TRIES = 3
    return [User.objects.create_user(name, password=PASSWORD) for name in ("ada", "zoë")]


def sign_in(name, password=PASSWORD, browser=None, **headers):
    form = {"username": name, "password": password}
    return (browser or Client()).post("/sign-in/", form, headers=headers).status_code


def guess(name, times=4, browser=None):
    return [sign_in(name, "wrong", browser, x_forwarded_for=f"192.0.2.{n}") for n in range(times)]


def test_a_names_tries_run_out_whatever_address_is_claimed_and_come_back_in_time():
    assert guess("ada") == [WRONG, WRONG, WRONG, REFUSED]
    refused = Client().post("/sign-in/", {"username": "ada", "password": PASSWORD})
    assert "Too many wrong passwords. Try again in 15 min." in refused.text
    assert sign_in("ａｄａ") == REFUSED  # Django reads this as the same name
    assert sign_in("zoë") == SIGNED_IN
    Tries.objects.update(until=timezone.now())
    assert sign_in("ada") == SIGNED_IN


def test_the_limit_does_not_tell_which_names_exist():
    assert guess("nobody") == guess("ada")


def test_a_browser_that_has_signed_in_before_is_not_locked_out_by_a_stranger():
    own = Client()
    sign_in("zoë", browser=own)
    own.post("/sign-out/")
    guess("zoë"), guess("ada")
    assert sign_in("ada", browser=own) == REFUSED
    assert sign_in("zoë", browser=own) == SIGNED_IN
    assert guess("zoë", browser=own) == [WRONG, WRONG, WRONG, REFUSED]


def test_the_cookie_cannot_be_made_by_hand():
    guess("ada")
    (forger := Client()).cookies["signed_in_before"] = b"ada".hex()
    assert sign_in("ada", browser=forger) == REFUSED


def test_right_passwords_neither_count_nor_forgive_a_strangers_guesses():
    guess("ada", 2)
    assert [sign_in("ada") for _ in range(4)] == [SIGNED_IN] * 4
    assert guess("ada", 2) == [WRONG, REFUSED]


def test_tries_made_at_once_all_count():
    def attempt(_):
        try:
            return sign_in("ada", "wrong")
        finally:
            connection.close()

    with ThreadPoolExecutor(8) as pool:
        assert sorted(pool.map(attempt, range(8))) == [WRONG] * 3 + [REFUSED] * 5


def test_old_tries_are_forgotten():
    tries.take("old", 1, "tries", timezone.now() - tries.WINDOW - timedelta(seconds=1))
    tries.take("new", 1, "tries", timezone.now())
    assert Tries.objects.count() == 1


def test_the_admin_takes_no_passwords_of_its_own(owner, staff):
    staff.user.set_password(PASSWORD)
    staff.user.save()
    browser, form = Client(), {"username": "staff", "password": PASSWORD}
    assert browser.post("/admin/login/", form)["Location"] == "/sign-in/?next=/admin/"
    assert "sessionid" not in browser.cookies
    assert browser.post("/sign-in/?next=/admin/", form, follow=True).redirect_chain == [("/admin/", 302)]
    assert owner.browser.get("/admin/", follow=True).status_code == 403


def test_staff_can_let_in_an_owner_whose_tries_a_stranger_uses_up(people, staff):
    guess("ada")
    chosen = {"action": "sign_in_link", "_selected_action": people[0].pk}
    [link] = staff.browser.post("/admin/accounts/user/", chosen).context["links"].values()
    browser = Client()
    assert browser.get(link, follow=True).context["user"] == people[0]
    assert Client().get(link).status_code == 403
    browser.post("/sign-out/")
    assert sign_in("ada", browser=browser) == SIGNED_IN


def register(code, token=None):
    new = {"hub": Hub.get().uid.hex, "token": token or f"rhm_{secrets.token_hex(32)}", "code": code}
    return Client().post("/api/v1/node/register", new, "application/json")


def test_unknown_join_codes_are_limited_while_good_codes_and_tokens_get_in(owner):
    box, (revoked, secret) = StandIn(owner), joining.mint(owner.user)
    joining.revoke_code(revoked)
    assert [register(f"rhj_{n:032}").status_code for n in range(4)] == [403, 403, 403, 429]
    assert register("", box.token).json()["name"] == "box"
    assert register(joining.mint(owner.user, name="new")[1]).json()["name"] == "new"
    assert "has been revoked" in register(secret).json()["detail"]
