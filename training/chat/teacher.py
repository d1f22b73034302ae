"""Passes a request on to a project's teacher, and its answer back, unchanged but for `model`."""

import asyncio
import json
import random
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import httpx2
from django.conf import settings
from pydantic_core import from_json

from nodeagent.protocol import units
from nodeagent.protocol.errors import Refusal
from training.asking import calling, endpoints
from training.models import Endpoint, Serving

Json = dict[str, Any]
HOPS = "Roundhouse-Hops"  # so that a teacher which is this same project ends in an error, and soon
MOST_HOPS = 3
TRIES, FIRST_PAUSE, PATIENCE = 4, 0.25, 20  # the last two in seconds
MOST_BYTES = 64 * 2**20
BYTES_FOR_A_TOKEN = 4
MOST_IDLE = 256
# Each has one connection. A single client looks through all of its own for every request.
IDLE: "WeakKeyDictionary[asyncio.AbstractEventLoop, list[httpx2.AsyncClient]]" = WeakKeyDictionary()


class Away(Refusal):
    """The teacher cannot answer now, whatever is asked."""

    status = 503


class Rejected(Refusal):
    """It will not take this request, and the app gets its very words."""

    document: Any


class Passing(Exception):
    def __init__(self, sentence: str, wait: float | None = None) -> None:
        super().__init__(sentence)
        self.wait = wait


@cache
def certificates() -> Any:
    return httpx2.create_ssl_context()


def estimate(endpoint: Endpoint, body: Json, said: object) -> float:
    sizes = calling.size_of([body.get("messages"), body.get("tools")]), calling.size_of(said)
    return endpoint.cost(*(size / BYTES_FOR_A_TOKEN for size in sizes))


class Teacher:
    def __init__(self, serving: Serving, hops: int) -> None:
        """It uses the database, which its other methods do not."""
        assert serving.teacher
        self.endpoint, self.hops, self.key, self.objection = serving.teacher, hops, "", ""
        self.name, self.title = str(self.endpoint), f"{self.endpoint} ({self.endpoint.model})"
        try:
            endpoints.require_allowed(serving.project.owner, self.endpoint.url)
            self.key = endpoints.key_of(self.endpoint)
        except Refusal as refusal:
            self.objection = str(refusal)
        if serving.is_capped:
            self.objection = f"The teacher has reached its daily cap of {units.money(serving.daily_cap)}."
        elif serving.daily_cap and not self.endpoint.is_priced:
            self.objection = endpoints.NO_PRICES.format(self.endpoint)

    async def answer(self, body: Json) -> AsyncGenerator[Json | str]:
        """The completion, or each chunk of a stream. A text is a line of the stream that is no chunk."""
        if self.objection:
            raise Away(self.objection)
        if self.hops >= MOST_HOPS:
            raise Refusal("The teacher leads back to this hub, in a circle.")
        began, idle = time.monotonic(), IDLE.setdefault(asyncio.get_running_loop(), [])
        client = idle.pop() if idle else httpx2.AsyncClient(verify=certificates(), timeout=None)
        until, begun = asyncio.get_running_loop().time() + settings.CALL_SECONDS, False
        try:
            for left in reversed(range(TRIES)):
                try:
                    async with aclosing(self._call(client, body, until)) as parts:
                        async for part in parts:
                            begun = True
                            yield part
                    return
                except Passing as trouble:
                    pause = trouble.wait or FIRST_PAUSE * 2 ** (TRIES - 1 - left) * random.uniform(0.5, 1.5)
                    if begun or not left or time.monotonic() + pause - began > PATIENCE:
                        raise Away(f"The teacher {trouble}") from None
                await asyncio.sleep(pause)
        finally:
            idle.append(client)
            if len(idle) > MOST_IDLE:
                await idle.pop(0).aclose()

    async def _call(self, client: httpx2.AsyncClient, body: Json, until: float) -> AsyncGenerator[Json | str]:
        headers = calling.HEADERS | {HOPS: str(self.hops + 1), "accept-encoding": "identity"}
        headers |= {"authorization": f"Bearer {self.key}"} if self.key else {}
        content, response = json.dumps(body | {"model": self.endpoint.model}), None
        # Not the client's own way to make one, which would add the cookies of whoever had it before.
        request = httpx2.Request(
            "POST", f"{self.endpoint.url}/chat/completions", content=content, headers=headers
        )
        try:
            async with asyncio.timeout_at(until):
                response = await client.send(request, stream=True)
                await calling.bound(response, MOST_BYTES)
                streams = response.is_success and "event-stream" in response.headers.get("content-type", "")
                whole = None if streams else self._document(await response.aread())
            if not streams:
                yield self._checked(response, whole)
                return
            lines = response.aiter_lines()
            while True:
                async with asyncio.timeout_at(until):
                    line = await anext(lines, None)
                if line is None:
                    return
                if line:
                    chunk = (
                        self._document(line.removeprefix("data:").encode())
                        if line.startswith("data:")
                        else None
                    )
                    yield self._renamed(chunk) if isinstance(chunk, dict) else line
        except TimeoutError:
            raise Away(f"The teacher did not answer within {settings.CALL_SECONDS:g} seconds.") from None
        except httpx2.HTTPError:
            raise Passing("could not be reached, or broke off its answer.") from None
        finally:
            if response:
                await response.aclose()

    def _document(self, content: bytes) -> Any:
        with suppress(ValueError):
            return from_json(content.replace(self.key.encode(), b"...") if len(self.key) >= 8 else content)
        return None

    def _checked(self, response: httpx2.Response, document: Any) -> Json:
        status = response.status_code
        if response.is_success:
            if not (isinstance(document, dict) and isinstance(document.get("choices"), list)):
                raise Passing("gave an answer that is not a chat completion.")
            return self._renamed(document)
        if status in (408, 409, 429) or status >= 500:
            raise Passing(f"answered HTTP {status}.", calling.retry_after(response.headers))
        if status not in (400, 413, 422):  # the fault is the endpoint's, and its words may quote the key
            raise Away(f"The teacher answered HTTP {status}. Test {self.name} on the Endpoints page.")
        rejected = Rejected(f"The teacher answered HTTP {status}.", status)
        rejected.document = document
        raise rejected

    def _renamed(self, document: Json) -> Json:
        return document | {"model": self.name} if "error" not in document else document

    def cost(self, body: Json, usage: Any, said: object) -> float:
        with suppress(ValueError):
            counted = calling.Usage.model_validate(usage)
            if tokens_in := counted.prompt_tokens:
                tokens_out = max(counted.completion_tokens or 0, (counted.total_tokens or 0) - tokens_in)
                return self.endpoint.cost(tokens_in, tokens_out)
        return estimate(self.endpoint, body, said)
