"""The hub's side of a chat, with a stand-in for the machine."""

import json
from datetime import timedelta

import pytest
from django.test import Client
from django.utils import timezone
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from machines import chores, lines
from machines.jobs import attempts
from machines.models import Job, Machine, StoredFile
from nodeagent.protocol.chat import GONE, QUESTION, WINDOW
from nodeagent.protocol.events import Loaded, Phase, Piece
from tests.support.chatting import HELLO, PATH, Asker, Box, chats, trained, until
from tests.support.stand_in import gpu
from training.chat import finding, jobs

TOOL = {"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}
CALL = '<tool_call>\n{"name": "add", "arguments": {"a": "é"}}\n</tool_call>'
ADDED = [{"name": "add", "arguments": {"a": "é"}}]


@pytest.fixture
def round(owner, box):
    return trained(owner, box, system="Name the colour.")


@pytest.fixture
def name(round):
    return f"colours:{round.pk}"


def formatted(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "it", "schema": schema}}}


def inputs(box, start):
    return [
        each["name"] for each in box.api("GET", "node/attempt")["inputs"] if each["name"].startswith(start)
    ]


def test_one_job_serves_every_adapter_and_the_bare_student(owner, box, round, name):
    other = trained(owner, box, system="Another.")
    parts = [{"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]}]
    asked = []
    for model, fields in [
        (
            name,
            {"messages": parts, "stop": "x", "max_completion_tokens": 5, "seed": None, "n": 1, "user": "u"},
        ),
        (f"colours:{other.pk}", {"messages": [{"role": "developer", "content": "Mine."}, *HELLO]}),
        (f"owner/{name}-bare", {}),
    ]:
        asker = Asker(owner, model, **fields)
        asked.append(box.answer("re", "d"))
        assert asker.json()["model"] == model.removeprefix("owner/")
    hashes = [f"adapter-{each.adapter.sha256}" for each in (round, other)]
    assert [each["adapter"] for each in asked] == [*hashes, ""] and inputs(box, "") == hashes
    assert [[turn["content"] for turn in each["messages"]] for each in asked] == [
        ["Name the colour.", "ab"],
        ["Mine.", "hello"],
        ["Name the colour.", "hello"],
    ]
    assert (asked[0]["sampling"]["stop"], asked[0]["sampling"]["max_tokens"]) == (["x"], 5)
    assert chats().get().needs.own_machine and not StoredFile.objects.filter(name__startswith=QUESTION)


def test_a_stream_says_what_it_waits_for_and_then_equals_the_whole_answer(owner, box, name):
    how = {"tools": [TOOL], "tool_choice": {"type": "function", "function": {"name": "add"}}}
    streamed = Asker(owner, name, stream=True, stream_options={"include_usage": True}, **how)
    assert box.question()["must_call"] == "add"
    box.send(Phase(name="Fetching\ndata: the student", done=2**20, total=2**22, unit="bytes"))
    box.send(Phase(name="Fetching the data", done=90, total=90, unit="bytes"))
    until(lambda: "\n: Fetching data: the student on box: 1.0 MiB of 4.0 MiB\n" in streamed.text)
    box.say("So", finish="")
    until(lambda: '"So"' in streamed.text)
    box.say(".", calls=ADDED)
    whole = Asker(owner, name, **how)
    box.answer("So.", calls=ADDED)

    *chunks, last = streamed.chunks()
    deltas, choice = [chunk["choices"][0]["delta"] for chunk in chunks], whole.json()["choices"][0]
    assert "".join(delta.get("content", "") for delta in deltas) == choice["message"]["content"] == "So."
    calls = [
        *choice["message"]["tool_calls"],
        *(call for delta in deltas for call in delta.get("tool_calls", [])),
    ]
    assert [call["function"] for call in calls] == [{"name": "add", "arguments": '{"a": "é"}'}] * 2
    assert chunks[-1]["choices"][0]["finish_reason"] == choice["finish_reason"] == "tool_calls"
    assert last["usage"] == whole.json()["usage"] and last["usage"]["total_tokens"] == 10
    assert streamed.text.endswith("data: [DONE]\n\n")
    assert ChatCompletion.model_validate(whole.json(), strict=True)
    assert all(ChatCompletionChunk.model_validate(each, strict=True) for each in streamed.chunks())


def test_the_reasoning_and_the_calls_that_a_machine_has_read_are_passed_on(owner, box):
    asker = Asker(owner, f"colours:{trained(owner, box, thinking=True).pk}-bare", tools=[TOOL])
    assert box.question()["thinking"]
    parts = [{"reasoning": "H"}, {"reasoning": "m."}, {"content": CALL}]
    box.pieces(*parts, {"finish": "stop", "calls": [{"name": "now", "arguments": {}}]})
    message = asker.json()["choices"][0]["message"]
    assert (message["reasoning_content"], message["content"]) == ("Hm.", CALL)
    assert [call["function"] for call in message["tool_calls"]] == [{"name": "now", "arguments": "{}"}]


def test_a_refused_question_has_its_status_even_when_streamed(owner, box, name):
    first = Asker(owner, name)
    box.question()
    box.send(Loaded(revision="r", parameters=1))
    box.say("red")
    first.wait()
    asker = Asker(owner, name, stream=True)
    box.question()
    box.pieces({"finish": "too_long", "error": "Too long."})
    assert (asker.error()["code"], asker.status) == ("context_length_exceeded", 400)


def test_bad_requests_are_refused_in_openais_shape_and_start_nothing(owner, outsider, round, name):
    def calling(arguments):
        call = {"id": "1", "function": {"name": "f", "arguments": arguments}}
        return {"messages": [*HELLO, {"role": "assistant", "content": None, "tool_calls": [call]}]}

    picture = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]
    for change, status, words in [
        ({"model": "colours"}, 404, "no live adapter"),
        ({"model": "colours:999"}, 404, "no round 999"),
        ({"model": "colours:²"}, 404, "round's number"),
        ({"model": "gpt-4"}, 404, "no project gpt-4"),
        ({"model": "a\0"}, 400, "model:"),
        ({"messages": []}, 400, "messages:"),
        ({"messages": picture}, 400, "text only"),
        ({"messages": [{"role": "wizard", "content": ""}]}, 400, "role"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, 400, "JSON"),
        ({"messages": [{"role": "user", "content": "x" * 2**20}]}, 413, "at most 1.0 MiB"),
        (calling("{"), 400, "arguments"),
        (calling('{"a": "\\ud800"}'), 400, ""),
        ({"tools": [{}]}, 400, "tools:"),
        ({"tool_choice": "required"}, 400, "tool_choice:"),
        ({"temperature": float("nan")}, 400, "temperature:"),
        ({"stop": [""]}, 400, "stop:"),
        ({"n": 17}, 400, "n:"),
        ({"logit_bias": {"1": 1}}, 400, "logit_bias: The hub does not support"),
        ({"top_logprobs": 2}, 400, "needs `logprobs`"),
        ({"response_format": {"type": "json_schema"}}, 400, "needs the field json_schema"),
        (formatted({"not": {"const": 1}}), 400, 'Unimplemented keys: ["not"]'),
        (formatted({"type": "integer", "minimum": 3, "maximum": 2}), 400, "Unsatisfiable"),
        (formatted({"enum": list(range(30_000))}), 400, "over 100 kB"),
        (
            {"tools": [{"function": {"name": "f", "strict": True, "parameters": {"not": {}}}}]},
            400,
            "tools: Answers",
        ),
    ]:
        body = json.dumps({"model": name, "messages": HELLO} | change)
        response = owner.client.post(PATH, body, "application/json")
        assert (response.status_code, words in response.json()["error"]["message"]) == (status, True), change
    assert [owner.client.post(PATH, body, "application/json").status_code for body in ("", "[]")] == [
        400,
        400,
    ]
    assert Asker(outsider, f"owner/{name}").error()["code"] == "model_not_found"
    assert Client().post(PATH).json()["error"]["code"] == "invalid_api_key"
    page = Client(enforce_csrf_checks=True)
    page.force_login(owner.user)
    assert page.post(PATH, {"model": name, "messages": HELLO}, "application/json").status_code == 403
    assert not chats() and not StoredFile.objects.filter(name__startswith=QUESTION)


def test_models_and_the_playground_offer_what_is_live_each_round_and_the_student(
    owner, staff, outsider, box, round
):
    def listed(person):
        return [model["id"] for model in person.client.get("/v1/models").json()["data"]]

    def chosen(query=""):
        return owner.browser.get(f"/projects/{round.project_id}/playground/{query}").context["chosen"]

    newer = trained(owner, box)
    old, new = (f"colours:{each.pk}" for each in (round, newer))
    assert chosen() == chosen("?round=²") == [new, f"{new}-bare"]
    staff.api("POST", f"rounds/{round.pk}/promote", {"override": True, "reason": "To try."})
    assert chosen() == ["colours", new] and chosen(f"?round={round.pk}") == ["colours", f"{old}-bare"]
    assert listed(owner) == ["colours", "colours:bare", new, old] and listed(outsider) == []
    assert listed(staff) == [f"owner/{name}" for name in listed(owner)]
    assert all(staff.client.get(f"/v1/models/{name}").json()["id"] == name for name in listed(staff))


def test_with_no_machine_free_it_says_so_at_once(owner, box, name):
    owner.train()
    box.take()
    asker = Asker(owner, name, stream=True)
    assert asker.error()["message"] == "No machine is free to chat: box is busy."
    assert asker.status == 503 and not chats() and not StoredFile.objects.filter(name__startswith=QUESTION)


def test_a_question_waits_for_the_export_that_a_promotion_queues(owner, staff, box, name):
    staff.api("POST", f"rounds/{name.rpartition(':')[2]}/promote", {"override": True, "reason": "To chat."})
    assert box.take().job.kind == "export"
    asker = Asker(owner, "colours", stream=True)
    until(lambda: "a short job" in asker.text)
    box.finish_export()
    box.answer("red")
    assert '"red"' in asker.wait().text


def test_it_gives_way_to_a_round_and_the_question_that_it_had_not_taken_up_hears_why(owner, box, name):
    asker = Asker(owner, name)
    box.question()
    queued = owner.train(no_exam=True)
    until(lambda: box.beat().assignments[0].snapshot == "displaced")
    box.report("snapshot", cause="displaced")
    until(lambda: chats().count() == 2)
    assert until(box.take).job == queued.job
    assert asker.error()["message"] == "No machine is free to chat: box is busy."
    assert not jobs.unfinished()


def test_a_question_that_comes_as_the_job_idles_out_goes_to_a_new_one(owner, box, name):
    asker = Asker(owner, name)
    box.question()
    box.report("done")
    box.answer("red")
    assert asker.json()["choices"][0]["message"]["content"] == "red" and chats().count() == 2


def test_a_chat_makes_room_for_another_student_once_it_is_idle(owner, box, name):
    other = trained(owner, box, student="/models/other")
    first = Asker(owner, name)
    box.question()
    second = Asker(owner, f"colours:{other.pk}", stream=True)
    until(lambda: "Waiting for a chat with another student" in second.text)
    assert not box.beat().assignments[0].snapshot
    box.say("red")
    until(lambda: box.beat().assignments[0].snapshot == "displaced")
    box.report("snapshot", cause="displaced")
    box.answer("blue")
    assert box.attempt.job.spec["student"]["id"] == "/models/other"
    assert '"red"' in first.wait().text and '"blue"' in second.wait().text


def test_a_lost_machine_ends_the_answer_and_the_job_is_not_tried_again(owner, box, name):
    asker = Asker(owner, name, stream=True)
    box.question()
    box.say("re", finish="")
    until(lambda: '"re"' in asker.text)
    box.go_silent()
    assert asker.chunks()[-1]["error"]["message"] == "box went silent, so the answer is lost."
    attempts.lapse(box.attempt, timezone.now() + timedelta(minutes=5))
    chores.find_missed()
    assert chats().get().state == "cancelled"


def test_the_next_question_leaves_a_silent_machine_for_another(owner, box, name):
    first = Asker(owner, name)
    box.answer("red")
    first.wait()
    box.go_silent()
    spare, second = Box(owner, "spare", [gpu()]), Asker(owner, name)
    spare.answer("blue")
    assert '"blue"' in second.wait().text and [job.state for job in chats()] == ["cancelled", "running"]


@pytest.mark.parametrize("outcome, status", [("failed", 400), ("crashed", 503)])
def test_a_job_that_goes_wrong_gives_its_reason(owner, box, name, outcome, status):
    asker = Asker(owner, name)
    box.question()
    box.report(outcome, detail="No tokenizer.")
    assert (asker.error()["message"], asker.status) == ("No tokenizer.", status)


@pytest.mark.parametrize("price", [None, 2])
def test_the_machine_hears_of_an_asker_who_has_gone_and_an_ended_job_leaves_only_its_cost(
    owner, box, name, price, monkeypatch
):
    Machine.objects.update(price=price)
    monkeypatch.setattr(finding, "MOST_OPEN", 1)
    files, asker = set(StoredFile.objects.all()), Asker(owner, name)
    box.question()
    assert Asker(owner, name).wait().status == 429
    asker.leave()
    assert (box.told[-1].key, box.told[-1].gone) == (box.key, True) and not jobs.OPEN
    box.report("done")
    chores.find_missed()
    assert chats().update(ended_at=timezone.now() - jobs.ENDED_LASTS) == 1
    chores.find_missed()
    assert set(StoredFile.objects.all()) == files and not jobs.ended()
    left = [(job.cost() > 0, job.latest.model_dump(exclude_none=True), job.events.count()) for job in chats()]
    assert left == ([(True, {}, 0)] if price else [])


def test_questions_that_come_together_share_one_job_and_get_their_own_answers(owner, box, name):
    askers = [Asker(owner, name, messages=[{"role": "user", "content": str(n)}]) for n in range(4)]
    for _ in askers:
        box.say(box.question()["messages"][-1]["content"])
    assert [asker.json()["choices"][0]["message"]["content"] for asker in askers] == ["0", "1", "2", "3"]
    assert chats().count() == 1


def test_several_answers_come_with_their_tokens_and_confidences(owner, box, name):
    asker = Asker(owner, name, n=2, logprobs=True, top_logprobs=1, **formatted({"type": "object"}))
    question, chance = box.question(), {"token": "a", "bytes": [97], "logprob": -0.5}
    assert (question["n"], question["logprobs"], question["shape"]["json_schema"]) == (
        2,
        1,
        '{"type": "object"}',
    )
    ending = {"finish": "stop", "prompt_tokens": 7, "tokens": 3}
    noted = {"content": "a", "logprobs": [chance | {"top_logprobs": [chance]}]}
    box.pieces(
        noted | {"index": 1}, noted | ending | {"index": 1, "confidence": 0.25}, ending | {"confidence": 1}
    )
    whole = ChatCompletion.model_validate(asker.json(), strict=True)
    assert [(each.index, each.message.content, each.confidence) for each in whole.choices] == [
        (0, "", 1),
        (1, "aa", 0.25),
    ]
    assert [each.top_logprobs[0].logprob for each in whole.choices[1].logprobs.content] == [-0.5, -0.5]
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (7, 6)


def test_a_long_question_goes_in_parts_and_the_machine_hears_how_much_has_been_read(owner, box, name):
    text = 'é"' * lines.PART
    asker = Asker(owner, name, stream=True, messages=[{"role": "user", "content": text}])
    assert box.question()["messages"][-1]["content"] == text and len(box.told) > 2
    box.say(*"x" * WINDOW, finish="")
    until(lambda: box.told[-1].read == WINDOW)
    box.say()
    assert asker.chunks()[-1]["choices"][0]["finish_reason"] == "stop"


@pytest.mark.parametrize("stream", [False, True])
def test_a_line_that_loses_a_piece_is_asked_again_unless_words_have_gone_out(owner, box, name, stream):
    asker = Asker(owner, name, stream=stream)
    box.question()
    box.say("a", finish="")
    box.switchboard.lines[box.key].number += 1
    box.say("c")
    if stream:
        assert "lost its connection" in asker.chunks()[-1]["error"]["message"] and '"c"' not in asker.text
    else:
        box.answer("abc")
        assert asker.content() == "abc"


def test_a_question_whose_last_piece_was_lost_is_asked_again(owner, box, name, monkeypatch):
    monkeypatch.setattr(lines, "CHECK_SECONDS", 0)
    asker = Asker(owner, name)
    box.question()
    box.switchboard.lines.clear()
    box.answer("red")
    assert asker.content() == "red"


def test_a_job_from_before_an_upgrade_gets_its_questions_as_inputs(owner, box, name):
    def question():
        return until(lambda: inputs(box, QUESTION))[-1].removeprefix(QUESTION)

    first = Asker(owner, name)
    box.answer("red")
    first.wait()
    Job.objects.filter(kind="chat").update(
        spec={k: v for k, v in chats().get().spec.items() if k != "direct"}
    )
    asker = Asker(owner, name, tools=[TOOL])
    key = question()
    box.send(
        *(Piece(question=key, content=each) for each in f"So.\n{CALL}"), Piece(question=key, finish="stop")
    )
    message = asker.json()["choices"][0]["message"]
    assert (message["content"], message["tool_calls"][0]["function"]["arguments"]) == ("So.", '{"a": "é"}')
    assert not StoredFile.objects.filter(name__startswith=QUESTION)

    leaving = Asker(owner, name)
    key = question()
    leaving.leave()
    assert until(lambda: inputs(box, GONE)) == [GONE + key]
    assert "update its agent" in Asker(owner, name, n=2).error()["message"]
    assert box.beat().assignments[0].snapshot == "displaced"
