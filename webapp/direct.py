"""Serves an app's chat requests without Django's middleware. Each of those hands a request to a thread and
back, which costs more than all the rest, and a request that brings a token needs none of them."""

import asyncio
import io
import logging
from collections.abc import Awaitable, Callable
from typing import Any

from django.core.exceptions import DisallowedHost
from django.core.handlers.asgi import ASGIHandler, ASGIRequest
from django.http import HttpResponseBase, JsonResponse

from nodeagent.protocol.errors import Refusal
from training.web import chat_views

logger = logging.getLogger(__name__)
Channel = Callable[..., Awaitable[Any]]
PATH = "/v1/chat/completions"
HEADERS = {"Cache-Control": "private, no-cache", "X-Content-Type-Options": "nosniff"}


class Direct:
    def __init__(self, django: ASGIHandler) -> None:
        self.django = django

    async def __call__(self, scope: dict[str, Any], receive: Channel, send: Channel) -> None:
        has_token = any(name == b"authorization" for name, _ in scope["headers"])
        if not (scope["path"] == PATH and has_token):
            await self.django(scope, receive, send)
            return
        body, more = io.BytesIO(), True  # the server has bounded its size
        while more:
            if (message := await receive())["type"] == "http.disconnect":
                return
            body.write(message.get("body", b""))
            more = message.get("more_body", False)
        body.seek(0)
        tasks = [
            asyncio.ensure_future(each) for each in (self.respond(ASGIRequest(scope, body), send), receive())
        ]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)  # the second is a hang-up
        finally:
            for task in tasks:
                task.cancel()
        if tasks[0].done() and not tasks[0].cancelled():
            tasks[0].result()

    async def respond(self, request: ASGIRequest, send: Channel) -> None:
        response: HttpResponseBase
        try:
            request.get_host()
            response = await chat_views.complete(request)
        except DisallowedHost:
            response = chat_views.refused(Refusal("The hub does not answer under this host name."))
        except Exception:
            logger.exception("A chat request failed.")
            details = {"message": "The hub failed, and its log says why.", "type": "server_error"}
            response = JsonResponse({"error": details}, status=500)
        for name, value in HEADERS.items():
            response.headers.setdefault(name, value)
        await self.django.send_response(response, send)
