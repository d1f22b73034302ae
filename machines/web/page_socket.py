"""Sockets that pages listen on. Each sends only when its page has said that it is ready for more."""

import asyncio
import json
import logging
from contextlib import suppress
from typing import Any

from channels.consumer import get_handler_name
from channels.db import database_sync_to_async
from channels.generic.websocket import AsyncJsonWebsocketConsumer
from django.contrib.auth import get_user
from django.contrib.sessions.backends.db import SessionStore
from django.db import Error as DatabaseError
from django.http import HttpRequest

from machines import wake
from machines.outages import OUTAGES
from webapp.accounts.models import Hub, User

logger = logging.getLogger(__name__)
SIGNED_OUT, TRY_AGAIN = 4401, 4503
RECHECK_SECONDS = 10.0  # a message may be lost, and `manage` cannot send one to an embedded hub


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
    admitted: set[str]
    ready = signed_out = False
    stale = True  # it may have changed since the page was drawn
    timer: asyncio.Task[None] | None = None

    async def __call__(self, *args: Any, **kwargs: Any) -> None:
        try:
            await super().__call__(*args, **kwargs)
        finally:
            if self.timer:
                self.timer.cancel()

    async def connect(self) -> None:
        self.user = self.scope["user"]  # type: ignore[assignment]
        if groups := await database_sync_to_async(self.admit)():
            self.admitted = set(groups)
            await self.listen(*groups, wake.group("user", self.user.pk))
            await self.accept()
            self.timer = asyncio.create_task(self.keep_rechecking())
        else:
            await self.close()

    def admit(self) -> list[str]:
        """The groups to listen to, or none to refuse. Another site's page would bring the cookie too."""
        if not (self.user.is_authenticated and self.from_own_page()):
            return []
        own = wake.STAFF if self.user.is_staff else wake.group("owner", self.user.pk)
        return [own, wake.SHARED] if self.scope.get("query_string") == b"shared" else [own]

    def from_own_page(self) -> bool:
        origin, host = self.header(b"origin"), self.header(b"host")
        return bool(origin) and (
            origin in (f"http://{host}", f"https://{host}") or origin == Hub.get().address
        )

    def is_still_allowed(self) -> bool:
        """As Django would decide it for a new request with the same cookie."""
        request = HttpRequest()
        request.session = SessionStore(self.scope["session"].session_key)
        user = get_user(request)
        return user == self.user and user.is_staff == self.user.is_staff

    async def recheck(self, message: dict[str, Any]) -> None:
        if not await database_sync_to_async(self.is_still_allowed)():
            self.signed_out = True
            await self.close(SIGNED_OUT)

    async def keep_rechecking(self) -> None:
        while not self.signed_out:
            await asyncio.sleep(RECHECK_SECONDS)
            with suppress(DatabaseError):  # it is down, so there is no news to keep from anyone
                await self.recheck({})

    async def receive(self, text_data: str | None = None, bytes_data: bytes | None = None, **_: Any) -> None:
        try:
            content = json.loads(text_data or "")
        except (ValueError, RecursionError):
            await self.close()
        else:
            await self.receive_json(content)

    async def receive_json(self, content: Any, **kwargs: Any) -> None:
        self.ready = True
        await self.flush()

    async def wake(self, message: dict[str, Any]) -> None:
        self.stale = True
        await self.flush()

    async def flush(self) -> None:
        if self.ready and self.stale and not self.signed_out:
            self.ready = self.stale = False
            try:
                await self.send_news()
            except Exception as error:
                # In a task of its own this would end unseen, and leave the page waiting on an open socket.
                logger.warning("A page's socket is closed.", exc_info=not isinstance(error, OUTAGES))
                await self.close(TRY_AGAIN)

    async def send_news(self) -> None:
        await self.send_json({})
