"""Real clients against a served project, while its machines train, die and get a new adapter."""

import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import openai
import pytest
from langchain_openai import ChatOpenAI
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from pydantic import BaseModel, ConfigDict

from tests.e2e.test_chat import said, settle, train
from tests.support.processes import wait_for
from tests.support.tiny import make_student

pytestmark = pytest.mark.slow
SERVING = "projects/ada/toy/serving"


class Paint(BaseModel):
    """Paints it."""

    model_config = ConfigDict(extra="forbid")
    colour: Literal["red", "blue"]
    glossy: bool


def ready(hub):
    return {each["machine"] for each in hub.api("GET", SERVING)["replicas"] if each["state"] == "ready"}


def use_every_client(url, token):
    client, how = openai.OpenAI(base_url=url, api_key=token), {"model": "gpt-4o", "messages": said("colour?")}
    chat = client.chat.completions
    assert isinstance(chat.parse(response_format=Paint, **how).choices[0].message.parsed, Paint)
    with chat.stream(response_format=Paint, **how) as stream:
        assert isinstance(stream.get_final_completion().choices[0].message.parsed, Paint)
    tools = {"tools": [openai.pydantic_function_tool(Paint)], "parallel_tool_calls": False}
    [call] = chat.parse(tool_choice="required", **tools, **how).choices[0].message.tool_calls
    assert isinstance(call.function.parsed_arguments, Paint)

    many = {"n": 2, "logprobs": True, "top_logprobs": 3}
    whole = ChatCompletion.model_validate_json(chat.with_raw_response.create(**many, **how).text, strict=True)
    assert [(each.message.content, len(each.logprobs.content)) for each in whole.choices] == [("red", 3)] * 2
    assert 0 < whole.choices[0].confidence < 1
    with chat.with_streaming_response.create(stream=True, **many, **how) as response:
        lines = [line[6:] for line in response.iter_lines() if line.startswith("data: {")]
    assert len([ChatCompletionChunk.model_validate_json(line, strict=True) for line in lines]) > 4

    chain = ChatOpenAI(base_url=url, api_key=token, model="toy")
    assert isinstance(chain.with_structured_output(Paint).invoke("colour?"), Paint)
    assert isinstance(chain.with_structured_output(Paint, method="function_calling").invoke("colour?"), Paint)
    [call] = (
        chain.bind_tools([Paint], tool_choice="any", parallel_tool_calls=False).invoke("colour?").tool_calls
    )
    assert Paint(**call["args"])


def test_no_request_fails_while_a_machine_trains_or_dies_or_the_adapter_changes(start_hub, student_with_room):
    hub = start_hub(empty=True, lease=60)
    hub.sign_up("ada", "--staff")
    nodes = {name: hub.join(name, slow=False) for name in ("one", "two")}
    old = train(hub, student_with_room, [{"messages": said("colour?", "red")}])
    settle(hub)
    hub.api("POST", f"rounds/{old}/promote", {"override": True, "reason": "It has no exam."})
    hub.run("projects", "serve", "toy", "--machine", "one", "--machine", "two")
    token = hub.run("projects", "token", "toy", "app", "--per-minute", 10**6).stdout.strip()
    wait_for(lambda: ready(hub) == set(nodes))
    use_every_client(f"{hub.url}/v1", token)

    client = openai.OpenAI(base_url=f"{hub.url}/v1", api_key=token, max_retries=0)
    heard, over = [], threading.Event()

    def keep_asking():
        while not over.wait(0.1):
            answer = client.chat.completions.create(model="toy", messages=said("colour?"))
            heard.append((answer.model, answer.choices[0].message.content))

    def hear_more():
        enough = len(heard) + 24
        wait_for(lambda: len(heard) > enough or any(each.done() for each in askers))

    with ThreadPoolExecutor(8) as pool:
        askers = [pool.submit(keep_asking) for _ in range(8)]
        try:
            new = train(hub, student_with_room, [{"messages": said("colour?", "blue")}], "--machine", "two")
            settle(hub)
            nodes["one"].kill()
            hear_more()
            hub.api("POST", f"rounds/{new}/promote", {"override": True, "reason": "It has no exam."})
            hear_more()
        finally:
            over.set()
    assert [each.exception() for each in askers] == [None] * 8
    assert set(heard) == {(f"toy:{old}", "red"), (f"toy:{new}", "blue")}
    wait_for(lambda: hub.api("GET", SERVING)["last_hour"]["requests"] == len(heard) + 8)

    hub.restart()
    assert client.chat.completions.create(model="toy", messages=said("colour?")).model == f"toy:{new}"
    assert hub.sql("select count(*) from machines_event where kind = 'piece'") == [(0,)]
    assert all("Traceback" not in log.read_text() for log in hub.folder.glob("hub-*.log"))


@pytest.fixture
def student_with_room(tmp_path):
    """Its tokens are bytes, and a tool's schema takes hundreds."""
    return make_student(tmp_path / "student", max_position_embeddings=2048)
