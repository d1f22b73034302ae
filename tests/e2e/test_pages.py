"""Every page of a filled hub and an empty one, in Chromium: axe finds nothing serious, no script fails,
nothing breaks the content policy, each fits a phone, and nobody's text has become an element."""

import pytest
from django.test import Client
from playwright.sync_api import TimeoutError

from tests.support.axe import serious_faults
from tests.support.filled import TAG, fill
from tests.support.routes import address, routes
from webapp.accounts import invitations

pytestmark = pytest.mark.slow

MORE = [
    "rounds/{running}/",
    "rounds/{failed}/",
    "rounds/{queued}/",
    "datasets/{unmapped}/",
    "datasets/{sample}/",
    "sittings/{sittings}/?against={baseline}",
    "datasets/{edited}/",
    "rounds/compare/?round={rounds}&round={failed}",
    "no/such/page",
]
FOR_STAFF = [
    "invitations/",
    "rounds/{rounds}/promotion/",
    "admin/training/round/",
    "admin/training/round/{rounds}/change/",
    "admin/training/trial/{trials}/change/",
    "admin/accounts/user/{user}/change/",
]


def is_page(response):
    return response.status_code == 200 and "html" in response["Content-Type"] and "<main" in response.text


def pages(browser, ids):
    """Whatever answers a GET with a page, so that a new one is checked without being listed."""
    own = [route for route in routes() if not route.startswith(("admin/", "api/", "v1/"))]
    paths = [address(route, ids | {"secret": "wrong"}) for route in own]
    return [path for path in paths if is_page(browser.get(path))]


@pytest.fixture
def tour(owner, outsider, staff, serve_a_copy):
    """A real hub on a copy of what the stand-in filled, and each visitor with their pages."""
    ids, _ = fill(owner, staff)
    public = pages(Client(), ids)
    seen = [path for path in pages(owner.browser, ids) if path not in public]
    visits = [
        (None, [*public, invitations.mint(staff.user, "Ada")]),
        (owner, seen + [f"/{path.format(**ids)}" for path in MORE]),
        (outsider, ["/", "/machines/", "/datasets/"]),
        (staff, [f"/{path.format(**ids, user=owner.user.pk)}" for path in FOR_STAFF]),
    ]
    return serve_a_copy().url, visits


def overflows(page):
    wide = page.viewport_size
    page.set_viewport_size({"width": 360, "height": 740})
    try:
        page.wait_for_function("() => document.documentElement.scrollWidth <= innerWidth", timeout=20_000)
    except TimeoutError:  # a chart takes a moment to shrink
        return True
    finally:
        page.set_viewport_size(wide)
    return False


def test_every_page_is_accessible_and_keeps_text_as_text(tour, new_page):
    (url, visits), faults = tour, []
    assert sum(len(paths) for _, paths in visits) > 25
    for person, paths in visits:
        page = new_page(person)
        for path in paths:
            assert page.goto(url + path).status == (404 if "such" in path else 200) and page.url == url + path
            if page.locator("#log").count():  # its lines come over the socket
                page.locator("#log span").first.wait_for()
            page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
            faults += serious_faults(page)
            assert not page.locator(TAG[1:]).count(), path
            faults += [f"{path} is wider than a phone"] * overflows(page)
    assert not faults, "\n".join(faults)

    page.goto(url)
    page.evaluate("document.querySelector('h1').style.color = '#222'")  # a control: it fails in the dark
    [fault] = serious_faults(page)
    assert "(dark)" in fault and "contrast" in fault
