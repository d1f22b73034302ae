"""Sockets that pages listen on. Each sends only when its page has said that it is ready for more."""

from typing import Any
from urllib.parse import urlsplit

from channels.consumer import get_handler_name
from channels.db import database_sync_to_async
from channels.generic.websocket import AsyncJsonWebsocketConsumer

from machines import wake
from webapp.accounts.models import Hub, User


class Socket(AsyncJsonWebsocketConsumer):
    async def dispatch(self, message: dict[str, Any]) -> None:
        # Channels' own first waits for the database thread, which every socket shares.
        await getattr(self, get_handler_name(message))(message)

    async def listen(self, *groups: str) -> None:
        """Channels leaves the groups in `self.groups` when the socket closes."""
        known = list(self.groups or [])
        self.groups = known + [group for group in groups if group not in known]
        for group in self.groups[len(known) :]:
            await self.channel_layer.group_add(group, self.channel_name)

    def header(self, name: bytes) -> str:
        return dict(self.scope["headers"]).get(name, b"").decode("latin-1")


class NoSocket(Socket):
    async def connect(self) -> None:
        await self.close()


class PageSocket(Socket):
    """Tells a page that something of its owner's has changed."""

    user: User
    ready = False
    stale = True  # it may have changed since the page was drawn

    async def connect(self) -> None:
        self.user = self.scope["user"]  # type: ignore[assignment]
        if groups := await database_sync_to_async(self.admit)():
            await self.listen(*groups)
            await self.accept()
        else:
            await self.close()

    def admit(self) -> list[str]:
        """The groups to listen to, or none to refuse. Another site's page would bring the cookie too."""
        origin = self.header(b"origin")
        own_page = urlsplit(origin).netloc == self.header(b"host") or (origin and origin == Hub.get().address)
        if not (own_page and self.user.is_authenticated):
            return []
        return [wake.STAFF if self.user.is_staff else wake.group("owner", self.user.pk)]

    async def receive_json(self, content: Any, **kwargs: Any) -> None:
        self.ready = True
        await self.flush()

    async def wake(self, message: dict[str, Any]) -> None:
        self.stale = True
        await self.flush()

    async def flush(self) -> None:
        if self.ready and self.stale:
            self.ready = self.stale = False
            await self.send_news()

    async def send_news(self) -> None:
        await self.send_json({})
