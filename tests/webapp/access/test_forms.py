"""Presses every button of every page three times: once, again at once, and again later."""

import copy
import re
from datetime import timedelta
from unittest import mock

from django.conf import settings
from django.db import connection
from django.db.models import F
from django.test import Client
from django.urls import resolve

from machines import chores
from machines.launchers import credentials
from tests.support.filled import MARKUP, PROJECT, fill
from tests.support.forms import presses
from tests.support.people import STUDENT
from tests.support.platforms import PUBLIC_URL
from tests.support.routes import address, routes, undone
from tests.support.stand_in import StandIn
from training.asking import endpoints
from training.models import AllowedService, Dataset, Destination, KeptRequest
from training.notifications import destinations
from webapp.accounts import first_account, invitations
from webapp.accounts.models import Hub, Submission

PASSWORD = "a long walk to the yard"
# What a person types, by the field's name. A new form that needs more is refused, which fails the walk.
TYPED = {
    **dict.fromkeys(("password", "password1", "password2", "old_password"), PASSWORD),
    **dict.fromkeys(("new_password1", "new_password2"), f"{PASSWORD} and back"),
    **dict.fromkeys(("token", "token_id", "token_secret", "key", "note", "reason", "name"), "abc"),
    "project": PROJECT,
    "student": STUDENT,
    "students": STUDENT,
    "amount": "5",
    "username": "newcomer",
    "address": "tgram://",
    "judge": STUDENT,
    "correction": "red",
    "user": "staff",
    "repository": "acme/y",
}
TYPED_AT = {
    "/sign-in/": {"username": "owner"},
    "/notifications/": {"url": "slack://T0/B0/XXXX"},
    "/endpoints/": {"url": "http://127.0.0.1:1/v1", "model": "large"},
    "/public-url/": {"url": "https://hub.example.org"},
}
COLUMNS = (f"a {MARKUP}", f"b {MARKUP}")
SELF_EVIDENT = {"Sign in", "Sign out", "Log out logout", "Create the account"}
ADMIN = ["/admin/accounts/user/add/", "/admin/training/allowedservice/add/"]


def everything():
    with connection.cursor() as cursor:
        tables = set(connection.introspection.table_names()) - {Submission._meta.db_table}
        rows = {table: cursor.execute(f"SELECT * FROM {table}") and cursor.fetchall() for table in tables}
    return {table: sorted(map(str, own)) for table, own in rows.items()}, destinations.send.call_count


def faults_of(press, cookies):
    """Each press has the cookies that the page had, as when the first answer never reached the browser."""
    typed = {name: TYPED[name] for name in press.fields & TYPED.keys()} | TYPED_AT.get(press.action, {})
    if press.action.endswith("/exams/"):
        typed |= {"guard": "newer", "dataset": Dataset.objects.filter(report__kept=40).get().pk}
    if press.action.endswith("/label/"):
        typed["teacher"] = STUDENT
    if "/requests/change/" in press.action:
        typed["ticked"] = KeptRequest.objects.first().pk
    if "prompt_column" in press.fields:
        typed |= dict(zip(("prompt_column", "answer_column"), COLUMNS, strict=True))

    def send():
        browser = Client(enforce_csrf_checks=True)
        browser.cookies = copy.deepcopy(cookies)
        return press.send(browser, **typed)

    with undone():
        first, after = send(), everything()
        if not Submission.objects.exclude(location="").exists():
            said = [str(each) for each in first.wsgi_request._messages] or re.findall(
                r'role="alert">([^<]*)', first.text
            )
            yield f"it was refused: {first.status_code} {said}"
            return
        if not ("messages" in first.cookies or first.status_code == 200 or press.label in SELF_EVIDENT):
            yield "it confirms nothing"
        second = send()
        if (second.content, second.get("Location"), str(second.cookies)) != (
            first.content,
            first.get("Location"),
            str(first.cookies),
        ):
            yield "a double click got another answer"
        Submission.objects.update(at=F("at") - timedelta(minutes=1))
        later = send()
        if "sent already" not in str(list(later.wsgi_request._messages)):
            yield "a later repeat was not called one"
        if everything() != after:
            yield "it acted again"


def walk(browser, paths, seen):
    for path in paths:
        if (response := browser.get(path)).status_code != 200 or "html" not in response["Content-Type"]:
            continue
        seen |= {template.name for template in response.templates}
        for press in presses(path, response.text):
            if (press.action, press.label) not in seen:
                seen |= {(press.action, press.label), resolve(press.action.partition("?")[0]).url_name}
                yield from (
                    f"{press.label} on {path}: {fault}" for fault in faults_of(press, browser.cookies)
                )


def more_states(owner, ids):
    """What `fill` lacks for every button to show."""
    for round in ("running", "queued"):
        owner.api("POST", f"rounds/{ids[round]}/stop")
    asked, unasked = (owner.train("other") for _ in range(2))
    (spare := StandIn(owner, "spare")).work()
    owner.api("POST", f"machines/{spare.machine.pk}/check", {"student": STUDENT})
    owner.api("POST", f"rounds/{asked.pk}/request")
    waiting = owner.train("other", machine="spare")
    with mock.patch.object(chores, "ask_for"):  # so the platform is never asked
        owner.api("POST", "launches", {"platform": "modal"})
    labelling = owner.api("POST", f"datasets/{ids['prompts']}/label", {"teacher": "/models/large"})
    rounds = [ids["running"], ids["failed"], asked.pk, unasked.pk, waiting.pk]
    return [
        *(f"/datasets/{pk}/" for pk in (ids["unmapped"], ids["sample"], labelling["id"])),
        f"/datasets/{ids['prompts']}/label/",
        spare.machine.get_absolute_url(),
        f"/projects/{ids['projects']}/requests/?show=waiting",
        *(f"/rounds/{pk}/{page}" for pk in rounds for page in ("", "promotion/")),
    ]


def test_every_form_acts_once_and_says_so(hub_db, monkeypatch, request):
    monkeypatch.setattr(destinations, "send", mock.Mock())
    seen = set()
    faults = list(walk(Client(), [first_account.path()], seen))

    owner, staff = map(request.getfixturevalue, ("owner", "staff"))
    owner.user.set_password(PASSWORD), owner.user.save(), owner.browser.force_login(owner.user)
    ids, _ = fill(owner, staff)
    Hub.set(public_url=PUBLIC_URL)
    AllowedService.objects.bulk_create(
        AllowedService(address=each) for each in ("slack://", "http://127.0.0.1:1")
    )
    credentials.store(owner.user.pk, "huggingface", {"token": "hf_x"})
    monkeypatch.setattr(endpoints, "greet", mock.AsyncMock())
    Destination.objects.all().delete()
    ids["notifications"] = destinations.add(owner.user, url="slack://T0/B0/YYYY", name="").pk
    faults += walk(owner.browser, ["/platforms/"], seen)  # before a launch needs its credentials
    own = [route for route in routes() if not route.startswith(("admin/", "api/", "v1/"))]
    paths = [address(route, ids | {"secret": "wrong"}) for route in own if not route.endswith("/label/")]
    paths += more_states(owner, ids)
    faults += walk(Client(), ["/sign-in/", invitations.mint(staff.user, "Ada")], seen)
    faults += walk(owner.browser, paths, seen)
    faults += walk(staff.browser, [path for path in paths if "/new/" not in path] + ADMIN, seen)
    assert not faults, "\n".join(faults)

    for file in (folder := settings.TEMPLATES[0]["DIRS"][0]).rglob("*.html"):
        posted_to = re.findall(
            r"""(?:formaction=|method="post".*? action=)"{% url '([\w-]+)'""", text := file.read_text()
        )
        assert set(posted_to) <= seen, file
        assert 'method="post"' not in text or str(file.relative_to(folder)) in seen, file
