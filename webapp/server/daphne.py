"""Daphne with bounded memory. Stock, it holds a whole request before any middleware can refuse it, and
queues a whole download for a slow reader. Both cures use its internals, so its version is bounded."""

import asyncio
import json
from http import HTTPStatus
from typing import IO, Any

from daphne.server import Server  # isort: skip  (it installs Twisted's reactor, so it comes first)
from daphne import http_protocol
from django.conf import settings

from machines.files import store
from nodeagent.protocol import units
from nodeagent.protocol.errors import Refusal
from training.chat import completions
from training.chat.threads import in_thread
from training.web import tuning_views

LARGE = b"POST", b"/v1/files"  # OpenAI's clients send a file in one request
DRAINING_SECONDS = 30


class BoundedRequest(http_protocol.WebRequest):
    received = 0
    refused = False
    writable: asyncio.Event | None = None
    spool: IO[bytes] | None = None  # a large body, which the view reads from here
    admitting: "asyncio.Future[None] | None" = None

    def gotLength(self, length: int | None) -> None:
        super().gotLength(0)  # in memory: the limit is small, and the disk may be full
        if not length or length <= settings.MAX_BODY_BYTES:
            return
        if (self.channel._command, self.channel._path.partition(b"?")[0]) != LARGE:
            self.refuse()
            return
        self.spool = store.unnamed()
        self.channel.transport.pauseProducing()  # nothing more is read until the sender is known
        self.admitting = asyncio.ensure_future(self.admit(length))

    async def admit(self, length: int) -> None:
        try:
            await in_thread(tuning_views.admit, self.getHeader("authorization") or "", length)
        except Refusal as refusal:
            self.refuse(refusal)
        except Exception:
            self.refuse(Refusal("The hub cannot take the file just now. Try again shortly.", 503))
            raise
        else:
            if self.channel:
                self.channel.transport.resumeProducing()

    def handleContentChunk(self, data: bytes) -> None:
        if self.spool:
            try:
                self.spool.write(data * (not self.refused))
            except OSError:
                self.refuse(store.DiskFull())
            return
        self.received += len(data)
        if self.received > settings.MAX_BODY_BYTES:
            self.refuse()
        if not self.refused:
            super().handleContentChunk(data)

    def requestReceived(self, *args: Any) -> None:
        if not self.refused:
            super().requestReceived(*args)

    def refuse(self, refusal: Refusal | None = None) -> None:
        if self.channel and not self.refused:
            self.refused = True
            too_large = f"A request's body may have at most {units.size(settings.MAX_BODY_BYTES)}."
            body = json.dumps(completions.error(refusal) if refusal else {"detail": too_large})
            status = HTTPStatus(refusal.status if refusal else 413)
            head = (
                f"HTTP/1.1 {status.value} {status.phrase}\r\nConnection: close\r\nContent-Length: {len(body)}"
            )
            self.channel.transport.write(f"{head}\r\nContent-Type: application/json\r\n\r\n{body}".encode())
            if self.spool:  # OpenAI's clients read no answer until they have sent all, so the rest is dropped
                self.channel.transport.resumeProducing()
                asyncio.get_running_loop().call_later(DRAINING_SECONDS, self.channel.loseConnection)
            else:
                self.channel.loseConnection()

    async def wait_until_writable(self) -> None:
        if self.writable is None and self.channel is not None:
            self.writable = asyncio.Event()
            self.writable.set()
            self.registerProducer(self, True)
        if self.writable:
            await self.writable.wait()

    def finish(self) -> None:
        if self.producer and self.channel is not None:
            self.unregisterProducer()
        super().finish()

    def connectionLost(self, reason: Any) -> None:
        self.resumeProducing()
        super().connectionLost(reason)

    # Twisted calls these as its write buffer fills and drains.

    def pauseProducing(self) -> None:
        if self.writable:
            self.writable.clear()

    def resumeProducing(self) -> None:
        if self.writable:
            self.writable.set()

    stopProducing = resumeProducing


class BoundedServer(Server):
    def run(self) -> None:
        http_protocol.WebRequest = BoundedRequest
        self.request_buffer_size = 2**20
        self.websocket_max_message_size = self.websocket_max_frame_size = settings.MAX_SOCKET_MESSAGE_BYTES
        super().run()

    def create_application(self, protocol: Any, scope: dict[str, Any]) -> Any:
        return super().create_application(protocol, scope | {"spool": getattr(protocol, "spool", None)})

    async def handle_reply(self, protocol: Any, message: dict[str, Any]) -> None:
        if isinstance(protocol, BoundedRequest) and message.get("more_body"):
            await protocol.wait_until_writable()
        await super().handle_reply(protocol, message)
