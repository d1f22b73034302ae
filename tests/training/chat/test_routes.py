"""Who answers under each route, with a teacher on loopback and a stand-in for the machine."""

from unittest import mock

import pytest

from machines import chores
from tests.support.chat_service import KEY, Response, completion, error, stream
from tests.support.chatting import Asker, chats, item, promoted, trained, until
from tests.support.stand_in import wrong
from training.models import AllowedService, Endpoint, Notice, Serving
from training.notifications import destinations

TEACHER = "endpoint:big"
TOOL = {"type": "function", "function": {"name": "add"}}


def is_hard(text):
    return int(text.split()[1]) % 10 == 0


def as_examined(question):
    text = question["messages"][-1]["content"]
    return ("pink", 0.52) if is_hard(text) else (text.rpartition(" ")[2], 0.999)


@pytest.fixture
def live(owner, staff, box, project):
    """An adapter that is wrong on every tenth item, and unsure there."""
    project.fill(600)
    box.confidence = lambda row: as_examined(row)[1]
    round = owner.train(datasets=[project.dataset().pk], exam_rows=200)
    box.work(adapter=lambda row: as_examined(row)[0])
    promoted(staff, box, round)
    box.answers = as_examined
    return round


def route(project, box, name, **how):
    project.serve(route=name, **how)
    box.start()


def test_a_request_and_its_answer_pass_through_unchanged_but_for_the_model(project, teacher):
    picture = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]
    odd = {
        "messages": picture,
        "logit_bias": {"7": 1},
        "reasoning_effort": "low",
        "tools": [TOOL],
        "seed": None,
    }
    said = completion(
        None, "tool_calls", tool_calls=[{"id": "c", "function": {"name": "add", "arguments": "{}"}}]
    )
    said.body |= {"model": "large-2027", "system_fingerprint": "fp"}
    teacher.answer = lambda _: said
    with mock.patch.object(teacher, "asked"):
        assert Asker(project.token, "gpt-4o", **odd).json() == said.body | {"model": TEACHER}
    assert teacher.requests == [odd | {"model": "large"}]
    assert teacher.headers[0]["authorization"] == f"Bearer {KEY}" and not (chats() or project.kept())


def test_a_stream_passes_through_and_is_kept_whole(project, teacher):
    parts = [{"name": "add", "arguments": '{"a"'}, {"arguments": ": 2}"}]
    calls = [{"tool_calls": [{"index": 0, "id": "c", "function": part}]} for part in parts]
    teacher.answer = lambda _: stream({"content": "So"}, {"content": "."}, *calls, finish="tool_calls")
    asked = project.ask("sum", stream=True, tools=[TOOL])
    assert asked.text == teacher.answer("").body.decode().replace('"large"', f'"{TEACHER}"')
    [kept] = project.kept()
    assert (kept["completion"], kept["teacher_turn"]["content"]) == ("s1", "So.")
    assert kept["teacher_turn"]["tool_calls"][0]["function"] == {"name": "add", "arguments": {"a": 2}}
    assert project.serving()["spent_today"] > 0  # by an estimate, since the stream gave no count


@pytest.mark.parametrize(
    ("responses", "status", "words"),
    [
        ([error(429, headers={"retry-after-ms": "1"}), error(502), Response(b"<html>")], 200, "red"),
        ([error(503)] * 4, 503, "The teacher answered HTTP 503."),
        ([error(429, headers={"Retry-After": "60"})], 503, "HTTP 429"),
        ([error(401, f"Bad key {KEY}")], 503, "Test endpoint:big"),
        ([Response({}, 307, {"Location": "/v1/elsewhere"})], 503, "HTTP 307"),
        (
            [error(400, f"Too long for {KEY}.", code="context_length_exceeded")],
            400,
            '"Too long for ....", "code": "con',
        ),
    ],
)
def test_a_teachers_trouble_is_tried_again_or_passed_on(project, teacher, responses, status, words):
    left = list(responses)
    teacher.answer = lambda _: left.pop(0) if left else "red"
    asked = project.ask("hi")
    assert (asked.status, words in asked.text, left) == (status, True, []), asked.text
    assert KEY not in asked.text and len(teacher.requests) == len(responses) + (status == 200)


def test_a_teacher_that_never_ends_its_answer_meets_the_deadline(project, teacher, settings):
    settings.CALL_SECONDS, teacher.answer = 0.2, lambda _: Response({}, drips=True)
    assert "within 0.2 seconds" in project.ask("hi").error()["message"]


def test_a_teacher_that_is_removed_or_no_longer_allowed_is_not_called(project, teacher):
    AllowedService.objects.all().delete()
    assert "Staff have not allowed" in project.ask("hi").error()["message"]
    Endpoint.objects.all().delete()
    assert "has been removed" in project.ask("hi").error()["message"]
    assert "has been removed" in project.serving()["standing"] and not teacher.requests


def test_at_its_daily_cap_the_owner_chooses_an_error_or_an_unsure_answer(project, teacher, box, live):
    project.serve(daily_cap=0.002)  # each costs 0.0013
    assert [project.ask(item(1)).status for _ in range(3)] == [200, 200, 503]
    assert project.ask(item(1)).error()["code"] == "teacher_unavailable" and len(teacher.requests) == 2
    route(project, box, "teacher", fallback="unsure")
    answer = project.ask(item(10)).json()
    assert (answer["model"], answer["unsure"]) == (f"colours:{live.pk}", True)
    Serving.objects.update(spent_on="2020-01-01")
    assert project.ask(item(10)).json()["model"] == TEACHER


@pytest.mark.parametrize("streams", [False, True])
def test_under_student_the_teacher_answers_when_no_machine_can(project, teacher, box, live, streams):
    def model():
        asked = project.ask(item(1), stream=streams)
        return {each["model"] for each in asked.chunks()}.pop() if streams else asked.json()["model"]

    teacher.answer = lambda _: stream({"content": "x"}) if streams else "x"
    project.serve(route="student")
    assert model() == TEACHER  # it is still loading
    box.start()
    assert model() == f"colours:{live.pk}"
    box.answers, asker = None, Asker(project.token, "colours", stream=streams)
    box.question()
    box.say(finish="")
    box.hang_up()
    assert TEACHER in asker.wait().text and asker.status == 200 and "colours:" not in asker.text


def test_an_adapter_that_takes_too_long_gives_way_to_the_teacher(project, box, live, settings):
    route(project, box, "student")
    settings.ADAPTER_SECONDS, box.answers = 0.05, None
    assert project.ask(item(1)).json()["model"] == TEACHER
    until(lambda: not box.switchboard.lines)


def test_under_shadow_the_adapter_answers_unseen_and_is_compared(project, box, live):
    route(project, box, "shadow")
    assert [project.ask(item(n), temperature=1).json()["model"] for n in (1001, 1002, 1003, 1010)] == [
        TEACHER
    ] * 4
    hour = project.serving()["last_hour"]
    assert (hour["compared"], hour["agreement"], hour["adapter_share"]) == (4, 0.75, 0)
    first = project.kept("review")[0]
    assert (first["prompt"], first["adapter_turn"]["content"], first["agrees"]) == (item(1010), "pink", False)


def test_under_sure_the_adapter_answers_what_it_is_sure_of_in_the_form_of_its_exam(
    project, teacher, box, live
):
    def answerer(*texts, **fields):
        return project.ask(*texts, **fields).json()["model"]

    route(project, box, "sure", max_error=0.03, check_share=0.001)
    assert project.serving()["threshold"] == 0.55
    asked, box.answers = [], lambda question: asked.append(question) or as_examined(question)
    with mock.patch("random.random", lambda: 0.5):
        assert answerer(item(1001), temperature=1) == f"colours:{live.pk}" and not teacher.requests
        assert (asked[0]["messages"], asked[0]["sampling"]["temperature"]) == (
            [{"role": "user", "content": item(1001)}],
            0,
        )
        assert '"green"' in project.ask(item(1001), stream=True).text
        assert answerer(item(1010)) == TEACHER and len(asked) == 3
        unexamined = [
            {"system": "Another."},
            {"tools": [TOOL]},
            {"response_format": {"type": "json_object"}},
            {"n": 2},
        ]
        assert {answerer(item(1001), **fields) for fields in unexamined} == {TEACHER}
        assert answerer(item(1001), "green", item(1002)) == TEACHER and len(asked) == 3
    assert not any(each["drawn"] for each in project.kept()[:8])
    assert project.serving()["last_hour"]["saved"] > 0


def test_the_threshold_follows_the_error_and_the_live_adapter(owner, staff, project, box, live):
    route(project, box, "sure", max_error=0.01)
    assert (
        "has 200 rows that can be used, and an error of 1.0% needs at least 99 more"
        in project.serving()["standing"]
    )
    assert project.ask(item(1001)).json()["model"] == TEACHER
    assert project.serve(max_error=0.2)["threshold"] == 0.1
    worse = owner.train(datasets=[project.dataset().pk])
    box.confidence = lambda row: 1
    box.work(adapter=wrong)
    promoted(staff, box, worse)
    assert project.ask(item(1001)).json()["model"] == TEACHER  # at once, and before it is worked out again
    chores.find_missed()
    assert "Even its surest answers are wrong" in project.serving()["standing"]


def test_when_random_checks_break_the_bound_it_goes_back_to_shadow(owner, project, box, live, monkeypatch):
    monkeypatch.setattr(destinations, "send", mock.Mock())
    AllowedService.objects.create(address="slack://")
    destinations.add(owner.user, url="slack://T0/B0/YYYY", name="")
    route(project, box, "sure", max_error=0.03, check_share=1)
    assert [project.ask(item(n)).json()["model"] for n in (1001, 1010)] == [f"colours:{live.pk}", TEACHER]
    hour = project.serving()["last_hour"]
    assert (hour["checked"], hour["checked_error"]) == (2, 0) and all(
        each["drawn"] for each in project.kept()[:2]
    )
    box.answers = lambda _: ("pink", 0.999)
    models = [project.ask(item(n)).json()["model"] for n in range(1011, 1019)]
    assert (models[0], models[-1], project.serving()["route"]) == (f"colours:{live.pk}", TEACHER, "shadow")
    chores.find_missed()
    assert "wrong on over 3.0%" in Notice.objects.get(occasion="drifted").body
    assert "wrong on over 3.0%" in owner.page(live.project.get_absolute_url())
    assert "in 0 of 0 random checks" in project.serve(route="sure")["standing"]


def test_settings_that_make_no_sense_are_refused_and_make_no_project(owner, teacher, box):
    for how, words in [
        ({"route": "sure"}, "needs a teacher"),
        ({"teacher": "endpoint:no"}, "There is no endpoint:no"),
    ]:
        assert words in owner.refusal("PUT", "projects/owner/new/serving", how)
    assert not owner.user.projects.exists()
    trained(owner, box, no_exam=False, scorer="chrf")
    sure = {"teacher": TEACHER, "route": "sure"}
    assert "right or wrong" in owner.refusal("PUT", "projects/owner/colours/serving", sure)
