import json
import threading
from unittest import mock

import pytest
from django.db import connection

from machines import chores
from machines.models import Job
from nodeagent.protocol.specs import ANSWERS, EXAM_ROWS, Answer
from tests.support.chat_service import Response, colour, completion, error
from tests.support.people import COLOURS, STUDENT, colours_csv
from tests.support.stand_in import REVISION, StandIn, body
from tests.support.teaching import BY, CALL, TEACHER, add_endpoint, label, prompts_csv
from training.asking import on_endpoint
from training.models import Dataset, Reply


def rows_of(owner, dataset):
    lines = body(owner.request("GET", f"datasets/{dataset['id']}/download")).splitlines()
    return [[turn["content"] for turn in json.loads(line)["messages"]] for line in lines]


def left_out(dataset):
    return {each["reason"]: each["lines"] for each in dataset["report"]["left_out"]}


def number(prompt):
    """Of an item. A greeting counts as a late one."""
    return int(prompt.split()[1]) if prompt.startswith("item") else 1000


def meanwhile(act):
    """From the service's thread, as another request would."""

    def run():
        act()
        connection.close()

    (thread := threading.Thread(target=run)).start()
    thread.join()


def test_the_student_gets_the_answers_and_never_the_instruction(owner, teacher):
    teacher.answer = lambda prompt: f' "{colour(prompt).upper()}".'
    made = label(owner, instruction="Name the colour.", choices="red\r\ngreen\n\nblue\namber\nRed")
    assert (made["state"], made["teacher"], made["cost"]) == ("ready", TEACHER, pytest.approx(20 * CALL))
    assert rows_of(owner, made) == [[f"item {n} is {COLOURS[n % 4]}", COLOURS[n % 4]] for n in range(20)]
    assert {row["by"] for row in Dataset.objects.get(pk=made["id"]).rows()} == {BY}
    system = teacher.requests[0]["messages"][0]["content"]
    assert system.startswith("Name the colour.") and system.endswith("\nred\ngreen\nblue\namber")


def test_a_file_of_prompts_waits_and_a_lone_text_column_stays_raw_until_it_is_labelled(owner, teacher):
    waiting, raw = (owner.dataset(prompts_csv(header=name)) for name in ("Question", "text"))
    assert (waiting["state"], raw["state"], raw["report"]["kind"]) == ("unlabelled", "ready", "text")
    assert "A teacher can" in owner.refusal("POST", "rounds", {"project": "p", "datasets": [waiting["id"]]})
    assert "Train on this" in (page := owner.page(raw["url"])) and "Label with a teacher" in page
    made = [
        owner.api("POST", f"datasets/{each['id']}/label", {"teacher": TEACHER}) for each in (waiting, raw)
    ]
    assert rows_of(owner, made[0]) == rows_of(owner, made[1]) and len(teacher.requests) == 20
    assert "has an answer already" in owner.refusal(
        "POST", f"datasets/{made[0]['id']}/label", {"teacher": TEACHER}
    )


def test_the_files_own_answers_are_kept_and_a_repeated_prompt_is_asked_once(owner, teacher):
    made = label(owner, b"prompt,answer\na is red,\nb is red,mine\na is red,\n")
    assert rows_of(owner, made) == [["a is red", "red"], ["b is red", "mine"], ["a is red", "red"]]
    assert [row.get("by") for row in Dataset.objects.get(pk=made["id"]).rows()] == [BY, None, BY]
    assert teacher.asked == {"a is red": 1}


def test_nothing_is_paid_for_twice_and_nothing_is_shared_with_another_owner(owner, outsider, teacher):
    first = label(owner)
    assert label(owner)["id"] == first["id"]
    assert label(owner, prompts_csv(25))["cost"] == pytest.approx(5 * CALL)
    assert label(owner, instruction="Otherwise.")["cost"] == pytest.approx(20 * CALL)
    add_endpoint(outsider, teacher)
    assert label(outsider)["cost"] == pytest.approx(20 * CALL)


def test_a_sample_from_all_over_the_file_gives_the_cost_of_all(owner, teacher):
    draft = label(owner, prompts_csv(100), preview=True)
    assert (draft["state"], draft["labelling"]["expected_cost"]) == ("stopped", pytest.approx(100 * CALL))
    assert sorted(int(prompt.split()[1]) for prompt in teacher.asked) == list(range(0, 100, 10))
    assert "item 90 is blue" in (page := owner.page(draft["url"])) and "Label all 100 prompts" in page
    assert owner.api("POST", f"datasets/{draft['id']}/resume")["report"]["kept"] == 100
    assert len(teacher.requests) == 100


def test_bad_answers_are_tried_again_and_then_left_out_and_counted(owner, teacher, settings):
    settings.CALL_SECONDS = 2
    always = {
        0: completion("re", "length"),
        1: completion(None, refusal="No."),
        2: "mauve",
        3: "",
        4: error(400, "Too long."),
        5: error(500),
    }
    once = {6: "mauve", 7: Response(b"junk"), 8: Response({}, drips=True), 9: error(429), 10: always[0]}

    def answer(prompt):
        n = number(prompt)
        return always[n] if n in always else once.pop(n, colour(prompt))

    teacher.answer = answer
    made = label(owner, choices=COLOURS)
    assert left_out(made) == {Reply.Problem(name).label: [line] for line, name in enumerate(
        ["cut", "refused", "no_class", "empty", "rejected", "failed"], 2
    )}  # fmt: skip
    assert made["report"]["kept"] == 14 and made["cost"] == pytest.approx((14 + 4 * 3 + 2 + 3) * CALL)
    cut = [
        each["max_tokens"] for each in teacher.requests if each["messages"][-1]["content"] == "item 0 is red"
    ]
    assert cut == [2048, 8192, 16_384]
    retry = [each for each in teacher.requests if each["messages"][-1]["content"] == "item 6 is blue"][-1]
    assert "none of the classes" in retry["messages"][0]["content"]


def test_answers_must_fit_the_schema_whose_order_is_kept(owner, teacher):
    properties = {"zeta_first": {"enum": COLOURS}, "n": {"type": "integer"}}
    schema = {"type": "object", "properties": properties, "required": ["n"]}
    said = ['```json\n{"zeta_first":"red","n":1}\n```', '{"n": "one"}', '{"n": 1, "x": NaN}', "[1]"]
    teacher.answer = lambda prompt: said[int(prompt.split()[1])]
    made = label(owner, prompts_csv(4), json_schema={"json_schema": {"name": "x", "schema": schema}})
    assert rows_of(owner, made) == [["item 0 is red", '{"zeta_first": "red", "n": 1}']]
    assert json.dumps(teacher.requests[0]["response_format"]["json_schema"]["schema"]) == json.dumps(schema)


@pytest.mark.parametrize(
    ("told", "words"),
    [
        ({"choices": "red"}, "from 2 to"),
        ({"choices": '["red", "green"'}, "look like JSON"),
        ({"choices": "a,b", "json_schema": "{}"}, "not both"),
        ({"json_schema": "{"}, "not JSON"),
        ({"json_schema": {"colour": "string"}}, "of an object"),
        ({"json_schema": {"type": "object", "required": 5}}, "cannot be used"),
        ({"json_schema": {"type": "object", "$ref": "http://127.0.0.1:1/schema"}}, "within the schema"),
        ({"teacher": "big"}, "write endpoint:big"),
        ({"teacher": "endpoint:small"}, "stored: endpoint:big"),
        ({"teacher": "live"}, "no live adapter"),
    ],
)
def test_a_bad_request_is_refused_before_anything_is_asked(owner, teacher, told, words):
    prompts = owner.dataset(prompts_csv())["id"]
    assert words in owner.refusal("POST", f"datasets/{prompts}/label", {"teacher": TEACHER} | told)
    assert not (teacher.requests or Job.objects.exists())


def test_a_cap_holds_even_if_every_answer_is_as_long_as_it_may_be(owner, teacher):
    def longest(prompt):
        tokens = teacher.local.request["max_tokens"] if int(prompt.split()[1]) > 30 else 10
        return completion(colour(prompt), usage={"prompt_tokens": 12, "completion_tokens": tokens})

    teacher.answer = longest
    stopped = label(owner, prompts_csv(60), max_cost=0.5)
    assert (stopped["state"], stopped["reason"]) == ("stopped", "Stopped at its cost cap.")
    assert 0.4 < stopped["cost"] <= 0.5
    path = f"datasets/{stopped['id']}/resume"
    assert "higher cap" in owner.refusal("POST", path)
    assert owner.api("POST", path, {"max_cost": 10})["report"]["kept"] == len(teacher.requests) == 60


def test_a_small_cap_is_used_and_its_answers_can_be_kept(owner, teacher):
    stopped = label(owner, max_cost=10 * CALL)
    assert 7 <= (done := stopped["labelling"]["done"]) <= 10 and done == len(teacher.requests)
    kept = owner.api("POST", f"datasets/{stopped['id']}/confirm")
    assert (kept["report"]["kept"], list(left_out(kept))) == (done, ["the teacher was not asked"])
    assert label(owner)["report"]["kept"] == len(teacher.requests) == 20


def test_a_cap_needs_prices(owner, teacher):
    add_endpoint(owner, teacher, price_in=None, price_out=None)
    prompts = owner.dataset(prompts_csv())["id"]
    assert "needs the prices" in owner.refusal(
        "POST", f"datasets/{prompts}/label", {"teacher": TEACHER, "max_cost": 1}
    )
    assert label(owner)["cost"] is None


def test_a_stop_keeps_the_calls_that_are_out(owner, teacher):
    def answer(prompt):
        if prompt == "item 5 is green":
            meanwhile(lambda: owner.api("POST", f"datasets/{Dataset.objects.first().pk}/stop"))
        return colour(prompt)

    teacher.answer, teacher.seconds = answer, 0.05
    stopped = label(owner, prompts_csv(400))
    assert stopped["state"] == "stopped" and stopped["labelling"]["done"] == len(teacher.requests) < 400
    teacher.seconds = 0
    assert owner.api("POST", f"datasets/{stopped['id']}/resume")["state"] == "ready"
    assert len(teacher.requests) == 400


def test_an_answer_that_arrives_after_the_removal_is_not_stored(owner, teacher):
    """The purge may be between finding a job's rows and deleting it."""

    def answer(prompt):
        if prompt == "item 0 is red":
            meanwhile(lambda: Job.objects.update(removed=True, state="cancelled"))
        return colour(prompt)

    teacher.answer = answer
    owner.request("POST", f"datasets/{owner.dataset(prompts_csv(60))['id']}/label", {"teacher": TEACHER})
    assert teacher.asked["item 0 is red"] and Reply.objects.count() < len(teacher.requests)


def test_deleting_it_ends_the_calls(owner, teacher):
    def answer(prompt):
        if prompt == "item 5 is green":
            meanwhile(lambda: owner.api("DELETE", f"datasets/{Dataset.objects.first().pk}"))
        return colour(prompt)

    teacher.answer, teacher.seconds = answer, 0.05
    prompts = owner.dataset(prompts_csv(2000))["id"]
    owner.request("POST", f"datasets/{prompts}/label", {"teacher": TEACHER})
    chores.find_missed()
    assert len(teacher.requests) < 1000 and not (Reply.objects.exists() or Job.objects.exists())


@pytest.mark.parametrize(
    ("response", "words"),
    [
        (error(429, type="insufficient_quota"), "quota or credit is spent"),
        (error(429, headers={"Retry-After": "7200"}), "a wait of 2 h"),
        (error(503), "HTTP 503"),
        (error(400, "Your credit balance is too low."), "30 prompts in a row"),
    ],
)
def test_a_service_that_stops_serving_fails_it_and_no_row_is_lost(
    owner, teacher, monkeypatch, response, words
):
    monkeypatch.setattr(on_endpoint, "PATIENCE", 0.1)
    teacher.answer = lambda prompt: colour(prompt) if number(prompt) < 8 else response
    failed = label(owner, prompts_csv(150))
    assert failed["state"] == "failed" and words in failed["reason"]
    teacher.answer = colour
    made = label(owner, prompts_csv(150))
    assert (made["id"], made["report"]["kept"], made["cost"]) == (
        failed["id"],
        150,
        pytest.approx(150 * CALL),
    )


def test_rows_that_always_fail_are_left_out_however_many_and_slow(owner, teacher, monkeypatch, settings):
    settings.CALL_SECONDS = 1
    monkeypatch.setattr(on_endpoint, "PATIENCE", 2.5)
    bad = {0: Response({}, drips=True), 1: error(429, "Request too large")} | dict.fromkeys(
        range(4, 200, 5), error(500)
    )
    teacher.answer = lambda prompt: bad.get(number(prompt), "red")
    assert label(owner, prompts_csv(200))["report"]["kept"] == 200 - len(bad)


def test_an_outage_at_the_last_row_does_not_lose_it(owner, teacher):
    teacher.answer = lambda _: error(502) if 20 <= len(teacher.requests) < 34 else "red"
    assert label(owner)["report"]["kept"] == 20


def test_another_key_for_the_same_model_goes_on_from_the_answers_so_far(owner, teacher):
    label(owner, preview=True)
    add_endpoint(owner, teacher, "spare", key="sk-the-spare-key")
    assert label(owner, teacher="endpoint:spare")["state"] == "ready"
    assert [each["authorization"] for each in teacher.headers[10:]] == ["Bearer sk-the-spare-key"] * 10


def test_a_prompt_may_hold_a_nul(owner, teacher):
    assert label(owner, b'{"prompt": "a\\u0000 is red"}', name="data.jsonl")["state"] == "ready"


def test_a_removed_endpoint_says_how_to_go_on(owner, teacher):
    path = f"datasets/{label(owner, preview=True)['id']}/resume"
    owner.api("DELETE", "endpoints/big")
    assert f"store it again with the URL {teacher.url}" in owner.api("POST", path)["reason"]
    add_endpoint(owner, teacher)
    assert owner.api("POST", path)["state"] == "ready" and len(teacher.requests) == 20


def test_a_hub_that_keeps_dying_still_gets_to_the_end(owner, teacher):
    store, stores = on_endpoint.Run.store, []

    def dying(*arguments):
        store(*arguments)
        stores.append(1)
        if len(stores) <= 5:
            raise RuntimeError

    prompts = owner.dataset(prompts_csv(40))["id"]
    with mock.patch.object(chores, "ask_for"):
        made = owner.api("POST", f"datasets/{prompts}/label", {"teacher": TEACHER})
    with mock.patch.object(on_endpoint.Run, "store", dying), mock.patch("machines.claims.CLAIM_SECONDS", 0.3):
        for _ in range(5):
            with pytest.raises(RuntimeError):
                chores.find_missed()
            chores.Claim.objects.update(until="2000-01-01T00:00Z")
    chores.find_missed()
    assert owner.api("GET", f"datasets/{made['id']}")["report"]["kept"] == 40


def answer_pass(box, answer):
    assert box.take().job.spec["kind"] == "exam"
    rows = box.rows(EXAM_ROWS)
    lines = (
        Answer(row=n, text=answer(row["messages"])).model_dump_json() + "\n" for n, row in enumerate(rows)
    )
    box.report(
        "done", {ANSWERS: "".join(lines).encode()}, summary={"revision": REVISION, "rows_per_second": 4}
    )
    chores.find_missed()
    return rows


def test_a_model_on_a_machine_labels_in_passes(owner):
    made, box = label(owner, teacher=STUDENT, choices=COLOURS), StandIn(owner)

    def unsure(turns):
        return "dunno" if "red" in turns[-1]["content"] else colour(turns[-1]["content"])

    assert len(answer_pass(box, unsure)) == 20
    again = answer_pass(box, lambda turns: "dunno" if "item 0" in turns[-1]["content"] else "Red.")
    assert len(again) == 5 and "try 2" in again[0]["messages"][0]["content"]
    assert len(answer_pass(box, unsure)) == 1 and not box.take()
    made = owner.api("GET", f"datasets/{made['id']}")
    assert left_out(made) == {"the answer is none of the classes": [2]}
    assert rows_of(owner, made)[3] == ["item 4 is red", "red"]


def test_a_machines_answers_so_far_can_be_kept(owner):
    made, box = label(owner, teacher=STUDENT), StandIn(owner)
    assert label(owner, teacher=STUDENT)["id"] == made["id"]
    box.take()
    answers = "".join(Answer(row=n, text="red").model_dump_json() + "\n" for n in range(12))
    box.api("POST", "node/attempt/checkpoints", box.upload("step-12", answers.encode()) | {"step": 12})
    owner.api("POST", f"datasets/{made['id']}/stop")
    box.report("snapshot", cause="requested")
    assert owner.api("POST", f"datasets/{made['id']}/confirm")["report"]["kept"] == 12


def test_a_file_with_its_own_columns_is_not_taken_for_prompts(owner):
    assert owner.dataset(colours_csv().replace(b"completion", b"colour"))["state"] == "unclear"
