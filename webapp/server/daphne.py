"""Daphne with bounded memory. Stock, it holds a whole request before any middleware can refuse it, and
queues a whole download for a slow reader. Both cures use its internals, so its version is bounded."""

import asyncio
import json
from typing import Any

from daphne.server import Server  # isort: skip  (it installs Twisted's reactor, so it comes first)
from daphne import http_protocol
from django.conf import settings

from nodeagent.protocol import units


class BoundedRequest(http_protocol.WebRequest):
    received = 0
    refused = False
    writable: asyncio.Event | None = None

    def gotLength(self, length: int | None) -> None:
        super().gotLength(0)  # in memory: the limit is small, and the disk may be full
        if length and length > settings.MAX_BODY_BYTES:
            self.refuse()

    def handleContentChunk(self, data: bytes) -> None:
        self.received += len(data)
        if self.received > settings.MAX_BODY_BYTES:
            self.refuse()
        if not self.refused:
            super().handleContentChunk(data)

    def requestReceived(self, *args: Any) -> None:
        if not self.refused:
            super().requestReceived(*args)

    def refuse(self) -> None:
        if not self.refused:
            self.refused = True
            limit = units.size(settings.MAX_BODY_BYTES)
            body = json.dumps({"detail": f"A request's body may have at most {limit}."})
            head = f"HTTP/1.1 413 Content Too Large\r\nConnection: close\r\nContent-Length: {len(body)}"
            self.channel.transport.write(f"{head}\r\nContent-Type: application/json\r\n\r\n{body}".encode())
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

    async def handle_reply(self, protocol: Any, message: dict[str, Any]) -> None:
        if isinstance(protocol, BoundedRequest) and message.get("more_body"):
            await protocol.wait_until_writable()
        await super().handle_reply(protocol, message)
