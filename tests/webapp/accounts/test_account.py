"""Invitations, passwords, API tokens and quotas, through their pages."""

from datetime import timedelta

import pytest
from django.test import Client
from django.utils import timezone

from nodeagent.protocol.errors import Refusal
from webapp.accounts import first_account, invitations, secrets
from webapp.accounts.models import ApiToken, Invitation, User

PASSWORD = "turntable and tender"


def new_account(name="ada", password=PASSWORD, **more):
    return {"username": name, "password1": password, "password2": password, **more}


def invite(staff):
    return staff.browser.post("/invitations/", {"note": "Ada"}).context["link"]


def test_the_first_account_is_staff_and_its_link_works_once(hub_db):
    assert "no account yet" in Client().get("/sign-in/").text
    assert Client().post(first_account.path(), new_account(), follow=True).context["user"].is_staff
    assert Client().post(first_account.path(), new_account("eve")).status_code == 404
    assert "no account yet" not in Client().get("/sign-in/").text


def test_an_invitation_makes_one_owner(staff):
    link, browser = invite(staff), Client()
    secret = link.split("/")[-2]
    assert secret not in str(Invitation.objects.values().get()) + staff.page("/invitations/")
    assert secret not in secrets.mask(f"GET {link}")
    assert "too common" in browser.post(link, new_account(password="password")).text
    assert "already exists" in browser.post(link, new_account("Staff")).text
    user = browser.post(link, new_account(is_staff="on"), follow=True).context["user"]
    assert (user.username, user.is_staff, user.check_password(PASSWORD)) == ("ada", False, True)
    assert Client().post(link, new_account("eve")).status_code == 404


def test_of_two_who_open_an_invitation_at_once_one_gets_an_account(staff):
    secret = invite(staff).split("/")[-2]
    first, second = invitations.find(secret), invitations.find(secret)
    invitations.accept(first, User(username="ada"))
    with pytest.raises(Refusal, match="has been used"):
        invitations.accept(second, User(username="eve"))
    assert not User.objects.filter(username="eve")


@pytest.mark.parametrize(
    "end",
    [
        lambda staff: Invitation.objects.update(expires_at=timezone.now()),
        lambda staff: staff.browser.post(f"/invitations/{Invitation.objects.get().pk}/revoke/"),
        lambda staff: User.objects.update(is_active=False),
        lambda staff: User.objects.update(is_staff=False),
    ],
    ids=["expired", "revoked", "maker deactivated", "maker no longer staff"],
)
def test_an_invitation_ends(staff, end):
    link = invite(staff)
    assert Client().get(link).status_code == 200
    end(staff)
    assert "staff for another" in Client().post(link, new_account()).text
    assert User.objects.count() == 1


def change_password(browser, old, new=PASSWORD):
    form = {"old_password": old, "new_password1": new, "new_password2": new}
    return browser.post("/account/password/", form)


def test_a_new_password_needs_the_old_one_and_signs_other_browsers_out(owner, settings):
    settings.SIGN_IN_TRIES = 2
    (other := Client()).force_login(owner.user)
    assert change_password(owner.browser, "").status_code == 302  # there was none
    assert [each.get("/account/").status_code for each in (owner.browser, other)] == [200, 302]
    answers = [change_password(owner.browser, old, "a second long one").text for old in ("a", "b", PASSWORD)]
    assert "entered incorrectly" in answers[1] and "Too many wrong passwords" in answers[2]
    assert Client().login(username="owner", password=PASSWORD)


def test_a_token_is_shown_once_records_its_use_and_can_be_revoked(owner):
    shown = owner.browser.post("/account/", {"name": "laptop"})
    secret, token = shown.context["minted"], ApiToken.objects.get(name="laptop")
    assert secret in shown.text and "no-store" in shown["Cache-Control"] and token.used_at is None
    assert secret not in owner.page("/account/") + str(ApiToken.objects.values())

    def use():
        return Client(headers={"Authorization": f"Bearer {secret}"}).get("/api/v1/me").status_code

    for age, written in ((timedelta(seconds=5), False), (timedelta(hours=1), True)):
        ApiToken.objects.update(used_at=(before := timezone.now() - age))
        assert use() == 200
        assert (ApiToken.objects.get(pk=token.pk).used_at != before) == written
    owner.browser.post(f"/account/tokens/{token.pk}/revoke/")
    assert use() == 401


def edit(staff, user, **fields):
    tokens = {"tokens-TOTAL_FORMS": 0, "tokens-INITIAL_FORMS": 0}
    form = {"username": user.username, "is_active": "on", **tokens, **fields}
    assert staff.browser.post(f"/admin/accounts/user/{user.pk}/change/", form).status_code == 302


def test_owners_see_their_use_of_a_quota_that_staff_change(owner, outsider, staff, settings):
    settings.QUOTA_GIB = 2
    owner.upload(b"x" * 3072)
    assert "3.0 KiB of 2.0 GiB" in owner.page("/account/")
    assert "3.0 KiB of 2.0 GiB" in staff.page("/admin/accounts/user/")
    assert "0 bytes of 2.0 GiB" in outsider.page("/account/")
    edit(staff, owner.user, quota_gib=4096 / 2**30)
    assert owner.api("GET", "me").items() >= {"used_bytes": 3072, "quota_bytes": 4096}.items()
    assert "quota" in owner.refusal("POST", "uploads", {"name": "more", "size": 2048})
    edit(staff, owner.user, quota_gib=0)
    assert "with no quota" in owner.page("/account/")
    owner.upload(b"x" * 2048)


def test_a_deactivated_owner_loses_every_way_in(owner, staff):
    edit(staff, owner.user, is_active="")
    assert owner.request("GET", "me").status_code == 401
    assert owner.browser.get("/").status_code == 302
