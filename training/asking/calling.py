"""One call to a service that speaks OpenAI's chat API: what is sent, and what its answer or error means."""

import asyncio
import json
import re
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from enum import Enum, auto
from typing import Any

import httpx2
from pydantic import BaseModel, Field, ValidationError

from nodeagent.protocol import calls
from nodeagent.protocol.rows import Message, split_reasoning
from training.models import Reply

MOST_BYTES = 2**21
BYTES_FOR_A_TOKEN = 3  # where a service does not count. English has about four, so this errs high
HEADERS = {"accept": "application/json", "content-type": "application/json", "user-agent": "Roundhouse"}
GREETING_TOKENS = 64
Tools = list[dict[str, Any]] | None


class Kind(Enum):
    BUSY = auto()  # it asks for fewer calls
    PASSING = auto()  # the same call may work the next time
    REJECTED = auto()  # it will not take this prompt
    LASTING = auto()  # no call will work until someone has mended it


class Trouble(Exception):
    def __init__(self, kind: Kind, sentence: str, wait: float | None = None) -> None:
        super().__init__(sentence)
        self.kind, self.wait = kind, wait
        self.greeting: Completion | None = None  # the answer to another prompt, right after it


@dataclass
class Completion:
    text: str
    calls: list[calls.Call]
    problem: str
    tokens_in: int
    tokens_out: int
    estimated: bool


class Said(BaseModel):
    content: str | list[dict[str, Any]] | None = None
    refusal: str | None = None
    tool_calls: list[dict[str, Any]] | None = None


class Choice(BaseModel):
    message: Said
    finish_reason: str | None = None


class Usage(BaseModel):
    prompt_tokens: int | None = Field(None, ge=0, le=10**8)
    completion_tokens: int | None = Field(None, ge=0, le=10**8)
    total_tokens: int | None = Field(None, ge=0, le=10**9)


class Body(BaseModel):
    choices: list[Choice] = []
    usage: Usage | None = None
    error: Any = None  # OpenRouter has sent its status by the time that a provider fails


class Bounded(httpx2.AsyncByteStream):
    def __init__(self, stream: Any, most: int) -> None:
        self.stream, self.most = stream, most

    async def __aiter__(self) -> AsyncIterator[bytes]:
        size = 0
        async for chunk in self.stream:
            if (size := size + len(chunk)) > self.most:
                raise httpx2.ReadError("The answer is too long.")
            yield chunk

    async def aclose(self) -> None:
        await self.stream.aclose()


async def bound(response: httpx2.Response, most: int = MOST_BYTES) -> None:
    response.headers.pop("content-encoding", None)  # none was asked for, and it could unpack to any size
    response.stream = Bounded(response.stream, most)


class Caller:
    def __init__(self, url: str, model: str, key: str) -> None:
        from openai import AsyncOpenAI

        self.model, self.key = model, key
        self.refused: set[str] = set()  # parameters that this model does not take
        hooks: dict[str, list[Any]] = {"request": [self.sign], "response": [bound]}
        limits = httpx2.Limits(max_connections=None, max_keepalive_connections=None)
        http = httpx2.AsyncClient(follow_redirects=False, event_hooks=hooks, limits=limits)
        self.client = AsyncOpenAI(base_url=url, api_key="-", max_retries=0, timeout=None, http_client=http)

    async def sign(self, request: httpx2.Request) -> None:
        """The client adds headers from the hub's OPENAI_* variables, which are no owner's to use."""
        own = {"host": request.url.netloc.decode(), "content-length": str(len(request.content))}
        request.headers = httpx2.Headers(own | HEADERS)
        if self.key:
            request.headers["authorization"] = f"Bearer {self.key}"

    async def close(self) -> None:
        await self.client.close()

    async def ask(
        self,
        messages: list[Message],
        limit: int,
        seconds: float,
        tools: Tools = None,
        schema: str = "",
    ) -> Completion:
        """`limit` is in tokens, and `seconds` are for the whole call."""
        import openai

        try:
            async with asyncio.timeout(seconds):
                while True:
                    asked = self.request(messages, limit, tools, schema)
                    try:
                        answer = await self.client.post(
                            "/chat/completions", body=asked, cast_to=httpx2.Response
                        )
                        return self.read(answer.content, asked)
                    except openai.APIStatusError as error:
                        if not (name := refused_parameter(error, asked)):
                            raise self.trouble_of(error) from None
                        self.refused.add(name)
        except TimeoutError:
            raise Trouble(Kind.PASSING, f"The service did not answer within {seconds:g} seconds.") from None
        except (openai.APIConnectionError, httpx2.HTTPError):
            raise Trouble(
                Kind.PASSING, "The service could not be reached, or broke off its answer."
            ) from None

    async def greet(self, seconds: float) -> Completion:
        return await self.ask([{"role": "user", "content": "Say OK."}], GREETING_TOKENS, seconds)

    def request(self, messages: list[Message], limit: int, tools: Tools, schema: str) -> dict[str, Any]:
        # The older name goes first: OpenAI refuses it aloud, while Ollama ignores the newer one in silence.
        limit_name = "max_completion_tokens" if "max_tokens" in self.refused else "max_tokens"
        shape = schema and {
            "type": "json_schema",
            "json_schema": {"name": "answer", "schema": json.loads(schema)},
        }
        asked = {"model": self.model, "messages": as_sent(messages), limit_name: limit, "temperature": 0}
        asked |= {name: value for name, value in (("tools", tools), ("response_format", shape)) if value}
        return {name: value for name, value in asked.items() if name not in self.refused}

    def read(self, content: bytes, asked: dict[str, Any]) -> Completion:
        try:
            body = Body.model_validate_json(content)
        except ValidationError:
            body = Body()
        if not body.choices or body.choices[0].finish_reason == "error":
            detail = self.quoted(body.error) or " Check that the URL is the API's, which often ends in /v1."
            raise Trouble(Kind.PASSING, f"The service's answer is not a chat completion.{detail}")
        said, finish = body.choices[0].message, body.choices[0].finish_reason
        parts = said.content if isinstance(said.content, list) else [{"text": said.content or ""}]
        whole = self.masked("".join(str(part.get("text", "")) for part in parts))
        functions = [call.get("function") for call in said.tool_calls or []]
        found = [calls.checked(f.get("name"), f.get("arguments")) for f in functions if isinstance(f, dict)]
        problem = ""
        if said.refusal or finish == "content_filter":
            problem = Reply.Problem.REFUSED
        elif finish == "length" or None in found:
            problem = Reply.Problem.CUT
        usage = body.usage or Usage()
        tokens_in = usage.prompt_tokens or size_of(asked) // BYTES_FOR_A_TOKEN
        # Some services leave reasoning out of the completion's count, and charge for it all the same.
        counted = max(usage.completion_tokens or 0, (usage.total_tokens or 0) - tokens_in)
        tokens_out = counted or size_of([whole, functions]) // BYTES_FOR_A_TOKEN
        text, estimated = split_reasoning(whole)[1].strip(), not (usage.prompt_tokens and counted)
        return Completion(text, list(filter(None, found)), problem, tokens_in, tokens_out, estimated)

    def trouble_of(self, error: Any) -> Trouble:
        status, wait = error.status_code, retry_after(error.response.headers)
        opening = f"The service answered HTTP {status}"
        said = self.quoted(error.body)
        if status == 401:  # its message may repeat a part of the key
            return Trouble(Kind.LASTING, f"{opening}: it does not accept the key. Store the right one.")
        if status == 402 or "insufficient_quota" in (error.code, error.type):
            return Trouble(Kind.LASTING, f"{opening}: the account's quota or credit is spent.{said}")
        if status < 400:
            return Trouble(Kind.LASTING, f"{opening}, and the hub follows no redirect. Store the final URL.")
        if status in (404, 405, 407, 410):
            return Trouble(Kind.LASTING, f"{opening}. Check the model's name, and the URL's /v1.{said}")
        if (
            status == 429 and "too large" in said
        ):  # for OpenAI's limit on tokens a minute, however long it waits
            return Trouble(Kind.REJECTED, f"{opening}.{said}")
        if status == 429 or (status == 503 and wait is not None):
            return Trouble(Kind.BUSY, f"{opening}: it is busy.{said}", wait)
        passing = status >= 500 or status in (408, 409)
        return Trouble(Kind.PASSING if passing else Kind.REJECTED, f"{opening}.{said}")

    def quoted(self, error: Any) -> str:
        message = error.get("message") if isinstance(error, dict) else error
        if not isinstance(message, str) or message.lstrip().startswith("<") or not message.strip():
            return ""
        return f" It said: “{' '.join(self.masked(message).split())[:300]}”"

    def masked(self, text: str) -> str:
        """Fit to be stored and shown. A key as short as a word is a placeholder, such as Ollama's."""
        text = text.replace("\0", "").encode(errors="replace").decode()
        return text.replace(self.key, "…") if len(self.key) >= 8 else text


def size_of(value: object) -> int:
    return len(json.dumps(value, ensure_ascii=False).encode())


def refused_parameter(error: Any, asked: dict[str, Any]) -> str:
    """Only OpenAI names it in `param`. Others do so in their message."""
    said = f"{error.param} {error.body}".lower()
    signs = {
        "max_tokens": "max_completion_tokens|unsupported_parameter.*max_tokens|max_tokens.*unsupported",
        "temperature": "temperature",
        "response_format": "response_format|json.schema|grammar",
    }
    found = (name for name, sign in signs.items() if name in asked and re.search(sign, said[:2000]))
    return next(found, "") if error.status_code in (400, 422) else ""


def retry_after(headers: httpx2.Headers) -> float | None:
    """In seconds. The header may also give a date."""
    for name, per_second in (("retry-after-ms", 1000), ("retry-after", 1)):
        if re.fullmatch(r"[0-9]{1,12}(\.[0-9]+)?", value := headers.get(name, "")):
            return float(value) / per_second
    with suppress(ValueError, OverflowError):
        return max(0, parsedate_to_datetime(value).timestamp() - time.time())
    return None


def as_sent(messages: list[Message]) -> list[dict[str, Any]]:
    """A stored call may have no id, and has its arguments as an object. The API wants both as strings."""
    sent: list[dict[str, Any]] = []
    open_ids: list[str] = []
    for position, message in enumerate(messages):
        turn: dict[str, Any] = {"role": message["role"], "content": message["content"]}
        if made := message.get("tool_calls"):
            open_ids = [call.get("id") or f"c{position:04}{n:04}" for n, call in enumerate(made)]
            written = (
                call["function"] | {"arguments": json.dumps(call["function"]["arguments"])} for call in made
            )
            turn["tool_calls"] = [
                {"id": id, "type": "function", "function": function}
                for id, function in zip(open_ids, written, strict=True)
            ]
        elif message["role"] == "tool":
            in_order = open_ids.pop(0) if open_ids else ""
            turn["tool_call_id"] = message.get("tool_call_id") or in_order
        sent.append(turn)
    return sent
