"""Replicas, apps' tokens, shapes and the count of traffic, with stand-ins for the machines."""

from datetime import timedelta

import pytest
import time_machine
from django.test import Client
from django.utils import timezone

from machines import chores
from machines.jobs import attempts, transitions
from machines.models import Machine
from tests.support.chatting import Asker, Box, chats, promoted, trained, until
from tests.support.people import COLOURS
from training.chat import app_tokens, jobs
from training.models import AppToken, Project, Replica, Serving

COLOURS_API = "projects/owner/colours"


@pytest.fixture
def live(owner, staff, box):
    return promoted(staff, box, trained(owner, box, system="Name the colour."))


def serve(owner, project="colours", **how):
    return owner.api("PUT", f"projects/owner/{project}/serving", how)


def replicas(owner):
    return [
        (each["machine"], each["state"]) for each in owner.api("GET", f"{COLOURS_API}/serving")["replicas"]
    ]


def look():
    Replica.objects.update(rests_until=None)
    Serving.objects.filter(on=True).update(look_at=timezone.now())
    chores.find_missed()


def app(owner, **how):
    return owner.api("POST", f"{COLOURS_API}/tokens", {"name": "app"} | how)["token"]


def test_replicas_go_to_different_machines_and_share_the_load(owner, box, live):
    serve(owner, replicas=2)
    assert replicas(owner) == [("box", "running"), ("", "queued")]
    assert "box serves it already" in chats().last().reason
    spare = Box(owner, "spare").start()
    box.start()
    assert replicas(owner) == [("box", "ready"), ("spare", "ready")]
    assert chats().first().spec["warm"]["messages"][0]["content"] == "Name the colour."
    first = Asker(owner, "colours")
    until(lambda: jobs.OPEN)
    second = Asker(owner, "colours")
    box.answer("box")
    spare.answer("spare")
    assert {first.content(), second.content()} == {"box", "spare"}
    serve(owner, on=False)
    assert {job.stop_cause for job in chats()} == {"requested"} and not replicas(owner)


@pytest.mark.parametrize("stream", [False, True])
def test_a_question_that_is_cut_before_its_first_word_goes_to_another_replica(owner, box, live, stream):
    spare = Box(owner, "spare")
    serve(owner, machines=["box", "spare"])
    box.start()
    asker = Asker(owner, "colours", stream=stream)
    box.question()
    box.say(*["half"] * (not stream), finish="")
    spare.start()
    box.hang_up()
    spare.answer("red")
    assert '"red"' in asker.wait().text and "half" not in asker.text


def test_a_lost_replica_comes_back_on_another_machine(owner, box, live):
    serve(owner)
    box.start().hang_up()
    spare = Box(owner, "spare")
    attempts.lapse(box.attempt, timezone.now() + timedelta(minutes=5))
    chores.find_missed()
    spare.start()
    assert replicas(owner) == [("spare", "ready")]


def test_a_replica_that_keeps_crashing_rests_for_longer_and_says_why(owner, box, live):
    serve(owner)
    rests = []
    for _ in range(2):
        look()
        box.start().report("crashed", detail="No driver.")
        chores.find_missed()
        rests.append(Replica.objects.get().rests_until - timezone.now())
    assert rests[1] > 1.5 * rests[0] and replicas(owner) == [("", "failed")]
    assert Asker(owner, "colours").error()["message"] == "No replica of colours is running. No driver."


def test_it_answers_while_its_machine_trains_and_a_promotion_loads_nothing_anew(owner, staff, box, live):
    serve(owner)
    box.start()
    newer = owner.train(no_exam=True)
    assert box.take().job == newer.job
    assert sorted(each.beside for each in box.beat().assignments) == [False, True]
    asker = Asker(owner, "colours")
    box.answer("red")
    assert asker.json()["model"] == f"colours:{live.pk}"
    box.work()
    promoted(staff, box, newer).refresh_from_db()
    asker = Asker(owner, "colours")
    assert box.answer("blue")["adapter"] == f"adapter-{newer.adapter.sha256}"
    assert asker.json()["model"] == f"colours:{newer.pk}" and chats().count() == 1


def test_a_question_follows_a_promotion_to_another_student(owner, staff, box, live):
    other = trained(owner, box, student="/models/other", system="Another.")
    serve(owner)
    asker = Asker(owner, "colours")
    box.question()
    promoted(staff, box, other)
    look()
    box.pieces({"finish": "elsewhere", "error": "It was stopped."})
    assert box.answer("blue")["messages"][0]["content"] == "Another."
    assert asker.json()["model"] == f"colours:{other.pk}"
    assert [job.stop_cause for job in chats()] == ["requested", ""]


@pytest.mark.parametrize("gives_way", [False, True])
def test_without_memory_for_both_the_owner_chooses(owner, box, live, gives_way):
    serve(owner, gives_way=gives_way)
    box.start()
    with transitions.locked(chats().get().pk) as job:
        job.needs.cpu_mib = 16_000
        job.save()
    round = owner.train(no_exam=True)
    assert [each.snapshot for each in box.beat().assignments] == ["displaced" if gives_way else None]
    if gives_way:
        box.report("snapshot", cause="displaced")
        assert box.take().job == round.job
    else:
        assert "free beside what it serves" in owner.round(round)["reason"]


def test_projects_of_one_student_share_a_job(owner, staff, box, live):
    promoted(staff, box, trained(owner, box, project="shades"))
    serve(owner)
    serve(owner, "shades")
    serve(owner, on=False)
    assert (chats().get().stop_cause, chats().get().files.count()) == ("", 2)


def test_a_machine_that_waits_to_update_is_given_up_for_that(owner, box, live):
    serve(owner)
    box.start().beat(agent="older")
    look()
    assert chats().get().stop_cause == "requested"


def test_an_apps_traffic_reaches_a_shared_machine_only_if_it_is_named(owner, staff, box, live):
    Machine.objects.update(paused=True)
    theirs = Box(staff, "theirs")
    Machine.objects.filter(name="theirs").update(shared=True)
    type(live).objects.update(student="Org/model")
    own = Asker(owner, "colours")
    theirs.answer("red")
    assert own.content() == "red" and Asker(app(owner), "colours").error()["code"] == "no_machine"
    serve(owner)
    assert Asker(owner, "colours").error()["code"] == "no_machine"
    named = {"machines": ["staff/theirs"]}
    assert "can read every request" in owner.refusal("PUT", f"{COLOURS_API}/serving", named)
    serve(owner, accept_shared=True, **named)
    asker = Asker(app(owner), "colours")
    theirs.answer("blue")
    assert asker.content() == "blue"


def test_an_apps_token_can_only_chat_with_what_is_live_in_its_project(owner, box, live):
    trained(owner, box, project="shades")
    token = app(owner)
    asker = Asker(token, "gpt-4o")
    box.answer("red")
    assert asker.json()["model"] == f"colours:{live.pk}"
    assert [Asker(token, name).wait().status for name in ("shades", "shades:bare", "colours:bare")] == [
        404,
        404,
        403,
    ]
    client = Client(headers={"Authorization": f"Bearer {token}"})
    assert [each["id"] for each in client.get("/v1/models").json()["data"]] == ["colours"]
    assert client.get(f"/api/v1/{COLOURS_API}").status_code == 401
    owner.api("DELETE", f"app-tokens/{AppToken.objects.get().pk}")
    assert Asker(token, "colours").wait().status == 401


def test_an_apps_token_has_a_rate_limit(owner, box, live):
    token = app(owner, per_minute=2)
    with time_machine.travel(timezone.now().replace(second=15, microsecond=0), tick=False):
        client = Client(headers={"Authorization": f"Bearer {token}"})
        *allowed, refused = (client.get("/v1/models") for _ in range(3))
    assert [each.status_code for each in allowed] == [200, 200]
    assert (refused.status_code, refused["Retry-After"]) == (429, "45")
    app_tokens.count(AppToken.objects.get(), timezone.now().timestamp() + 120)


def test_traffic_is_counted(owner, box, live):
    serve(owner)
    for last in ({}, {}, {"finish": "failed", "error": "No memory."}):
        asker = Asker(owner, "colours")
        box.answer("red", **last)
        asker.wait()
    Asker(owner, "colours", tool_choice="required").wait()
    hour = owner.api("GET", f"{COLOURS_API}/serving")["last_hour"]
    assert (hour["requests"], hour["errors"], hour["refused"]) == (4, 1, 1)
    assert 0 < hour["median_ms"] <= hour["p95_ms"]
    for period in ("hour", "day", "month"):
        page = owner.browser.get(f"/projects/{live.project_id}/serving/?period={period}")
        assert sum(point["requests"] for point in page.context["points"]) == 4


def test_a_held_project_holds_its_sittings_and_answers_and_learns_new_classes(owner, staff, box):
    promoted(staff, box, trained(owner, box, no_exam=False))
    assert sorted(owner.api("PUT", f"{COLOURS_API}/shape", {})["choices"]) == sorted(COLOURS)
    assert sorted(box.take().job.spec["shape"]["choices"]) == sorted(COLOURS)
    box.work()
    more = "prompt,completion\n" + "".join(f"thing {n},{['Red', 'pink'][n % 2]}\n" for n in range(20))
    trained(owner, box, content=more.encode(), no_exam=False)
    asker = Asker(owner, "colours")
    assert sorted(box.answer("red")["shape"]["choices"]) == sorted([*COLOURS, "pink"])
    asker.wait()
    unusable = {"json_schema": {"type": "object", "not": {}}}
    assert "cannot be held" in owner.refusal("PUT", f"{COLOURS_API}/shape", unusable)
    owner.api("PUT", f"{COLOURS_API}/shape", {"off": True})
    assert not Project.objects.get().shape
