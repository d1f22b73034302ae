"""How a chat's coroutines reach the database."""

from collections.abc import Callable
from typing import Any, TypeVar

from channels.db import database_sync_to_async

T = TypeVar("T")


async def in_thread(function: Callable[..., T], *arguments: Any) -> T:
    """On the shared pool, which gives the database's connection back after each call."""
    return await database_sync_to_async(function, thread_sensitive=False)(*arguments)
