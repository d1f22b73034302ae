"""What the pages of machines show is what is so."""

import secrets
from datetime import timedelta

import pytest
from asgiref.sync import async_to_sync, sync_to_async
from django.test import Client
from django.utils import timezone

from machines.fleet import joining
from machines.models import Machine
from nodeagent.protocol import units
from tests.support.forms import button, words
from tests.support.sockets import PATIENCE, socket
from tests.support.stand_in import StandIn, gpu


def badges(person):
    return words(person.page("/machines/"), "//*[@id='fleet']//*[contains(@class, 'badge')]")


def test_a_time_limit_shows_in_its_form_and_outlasts_a_save(owner):
    page = StandIn(owner).machine.get_absolute_url()
    assert (
        "goes away in 11 h"
        in button(owner, page, "Save the limit").send(owner.browser, True, amount="11").text
    )
    press = button(owner, page, "Save the limit")
    assert float(press.values["amount"][0]) == pytest.approx(11, abs=0.02)
    press.send(owner.browser)
    assert Machine.objects.get().hours_left == pytest.approx(11, abs=0.02)


def test_a_machine_whose_set_up_failed_says_so_until_it_connects(owner):
    token = f"rhm_{secrets.token_hex(32)}"
    joining.register(token, joining.mint(owner.user)[1], "host")
    assert badges(owner) == "joining"
    said = {"lines": ["No room for torch."], "failed": True}
    Client(headers={"Authorization": f"Bearer {token}"}).post("/api/v1/node/log", said, "application/json")
    assert badges(owner) == "failed" and "Its set-up failed. No room for torch." in owner.page("/machines/")
    assert "host is not set up" in owner.round(owner.train())["reason"]


def test_a_machine_past_its_limit_is_not_idle_and_one_that_is_offline_shows_its_pause(owner):
    box = StandIn(owner)
    Machine.objects.update(leaves_at=timezone.now() - timedelta(seconds=1))
    assert badges(owner) == "expired"
    owner.api("POST", f"machines/{box.machine.pk}/pause")
    box.connection.close()
    assert set(badges(owner).split()) == {"offline", "paused"}


def test_a_guests_open_page_follows_a_shared_machine(owner, outsider):
    pk = StandIn(owner).machine.pk
    owner.api("PATCH", f"machines/{pk}", {"shared": True})

    @async_to_sync
    async def hears(change):
        page = socket("/ws/page/?shared", outsider.browser)
        await page.connect(PATIENCE)
        await page.send_json_to({})
        await page.receive_from(PATIENCE)
        await page.send_json_to({})
        assert await page.receive_nothing()
        await sync_to_async(change)()
        heard = await page.receive_from(PATIENCE)
        await page.disconnect(timeout=PATIENCE)
        return heard

    assert hears(lambda: owner.api("POST", f"machines/{pk}/pause"))
    assert hears(lambda: owner.api("PATCH", f"machines/{pk}", {"shared": False}))


def test_a_waiting_round_says_what_it_really_lacks(owner, outsider):
    owner.api("PATCH", f"machines/{StandIn(owner, gpus=[gpu()]).machine.pk}", {"shared": True})
    assert "needs one of your own machines" in outsider.round(outsider.train())["reason"]
    StandIn(outsider)
    assert "needs 4 GPUs" in outsider.round(outsider.train(gpus=4))["reason"]


def test_one_of_something_is_singular():
    assert [units.many(n, "row") for n in (0, 1, 1000)] == ["0 rows", "1 row", "1,000 rows"]
    assert [units.many(n, "row is", "rows are") for n in (1, 2)] == ["1 row is", "2 rows are"]


def test_prices_and_times_lose_nothing_that_was_typed(owner):
    assert [units.price(each) for each in (0.125, 2, 0.5, 1234.5)] == ["0.125", "2.00", "0.50", "1,234.50"]
    owner.api("PATCH", f"machines/{StandIn(owner).machine.pk}", {"price": 0.125})
    joining.mint(owner.user, lasts=timedelta(hours=47))
    page = words(owner.page("/machines/"))
    assert "0.125 an hour" in page and "in 1 day, 23 hours" in page
