"""An app's traffic teaches a tiny student, which takes it over, and is corrected in a browser."""

from contextlib import closing

import pytest
from playwright.sync_api import expect

from tests.support.chat_service import ChatService
from tests.support.loop import Loop
from tests.support.processes import wait_for
from tests.support.tiny import make_student

pytestmark = pytest.mark.slow


def texts(numbers):
    return [f"{n:03} {('red', 'blue')[n % 2]}" for n in numbers]


def test_an_adapter_takes_over_from_its_teacher_and_gives_back_when_it_is_wrong(
    start_hub, new_page, tmp_path
):
    # An answer is one token, and the head is wide enough for LoRA to make it sure of that.
    student = make_student(tmp_path / "student", texts=["red", "blue", *texts(range(2))], hidden_size=128)
    hub = start_hub(empty=True, lease=60).sign_up("ada", "--staff")
    with closing(ChatService()) as service:
        loop = Loop(hub, service)
        assert loop.replay(texts(n for n in range(450) if n % 9)) == [None] * 400
        hub.join("box", slow=False)
        loop.learn("--student", student, "--max-steps", 60, "--lr", 0.005)
        assert loop.take_over("--max-error", 0.1, "--check-share", 1)["threshold"]
        unseen = texts(range(0, 450, 9))
        right = [text.endswith(said) for text, said in zip(unseen, loop.replay(unseen), strict=True) if said]
        assert len(right) >= 0.75 * len(unseen) and right.count(False) <= 0.1 * len(unseen)

        service.answer = lambda _: "green"
        loop.replay(texts(range(500, 540)))
        wait_for(lambda: loop.serving()["route"] == "shadow")

        page = new_page()
        name, value = hub.cookie().split("=")
        page.context.add_cookies([{"name": name, "value": value, "url": hub.url}])
        # A redraw that is cut off, as by leaving the page, must be no error.
        page.route(
            "**/*",
            lambda route: route.abort() if route.request.resource_type == "fetch" else route.continue_(),
        )
        with page.expect_event("requestfailed", lambda request: request.url.endswith("/projects/1/")):
            page.goto(f"{hub.url}/projects/1/")
        page.unroute_all(behavior="ignoreErrors")
        expect(page.locator("#takeover")).to_contain_text("the teacher answers again")
        page.get_by_role("link", name="Requests").click()
        page.get_by_role("link", name="Review one by one").click()
        for keys, confirmed in (("b", "marked as bad"), ("c", "corrected")):
            page.wait_for_load_state()
            page.keyboard.press(keys)
            if keys == "c":
                page.keyboard.type("teal")
                page.keyboard.press("Control+Enter")
            expect(page.locator(".notice.success")).to_contain_text(confirmed)

        page.goto(f"{hub.url}/projects/1/playground/")
        page.locator("[data-model]").last.select_option("")
        page.get_by_label("Message").fill("600 red")
        page.keyboard.press("Enter")
        page.get_by_label("The right answer").fill("jade")
        page.get_by_role("button", name="Correct").click()
        expect(page.locator(".reply form small")).to_have_text("Corrected.")

    reviewed = hub.json("requests", "list", "app", "--show", "accepted")
    assert sorted((each["corrected_turn"] or {}).get("content", "") for each in reviewed) == [
        "",
        "jade",
        "teal",
    ]
    round = hub.json("train", "app", "--data", "requests", "--max-steps", 1)
    assert hub.json("requests", "rm", "app", "--all")["datasets"] == [2, 1] and round["state"] != "failed"
    assert "Traceback" not in hub.server.output
