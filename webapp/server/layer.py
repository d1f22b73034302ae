"""The channel layer of the embedded hub."""

import asyncio
from typing import Any

from channels.layers import InMemoryChannelLayer


class EmbeddedLayer(InMemoryChannelLayer):
    """Takes messages from any thread, which Channels' own in-memory layer does not."""

    loop: asyncio.AbstractEventLoop | None = None

    async def group_add(self, group: str, channel: str) -> None:
        self.loop = asyncio.get_running_loop()
        await super().group_add(group, channel)

    async def group_send(self, group: str, message: dict[str, Any]) -> None:
        if group in self.groups and self.loop and not self.loop.is_closed():
            asyncio.run_coroutine_threadsafe(super().group_send(group, message), self.loop)

    def _clean_expired(self) -> None:
        """Does nothing. Stock, it visits every channel on every call, and one stale message takes a socket
        out of its groups. Sockets leave their groups when they close."""
