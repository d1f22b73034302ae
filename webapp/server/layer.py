"""The channel layers. Each process keeps its own sockets' groups, and in scaled mode Redis joins them.

channels-redis does not fit wake-ups: while Redis is down no socket can open, a worker connects anew for each
message, and nothing tells a socket that it has missed some.
"""

import asyncio
import atexit
import json
import logging
import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from channels.layers import BaseChannelLayer
from django.utils.crypto import get_random_string

from machines import wake

logger = logging.getLogger(__name__)
Message = dict[str, Any]
LISTENING = json.dumps({"type": "listening"})  # between processes, with the groups that have sockets there


class Inbox:
    """A message that already waits is not added again, so a slow socket neither fills up nor loses any."""

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self.groups: set[str] = set()
        self.messages: list[Message] = []
        self.filled = asyncio.Event()

    def put(self, message: Message) -> None:
        if not self.loop.is_closed():
            self.loop.call_soon_threadsafe(self._add, message)

    def _add(self, message: Message) -> None:
        if message not in self.messages:
            self.messages.append(message)
            self.filled.set()

    async def get(self) -> Message:
        while not self.messages:
            self.filled.clear()
            await self.filled.wait()
        return self.messages.pop(0)


class EmbeddedLayer(BaseChannelLayer):
    """Takes messages from any thread, which Channels' own in-memory layer does not."""

    extensions = ["groups"]

    def __init__(self) -> None:
        super().__init__()
        self.inboxes: dict[str, Inbox] = {}
        self.groups: dict[str, set[str]] = defaultdict(set)

    async def new_channel(self) -> str:
        name = get_random_string(16)
        self.inboxes[name] = Inbox()
        task = asyncio.current_task()
        assert task
        task.add_done_callback(lambda _: self.forget(name))  # Channels leaves no group after an error
        return name

    @contextmanager
    def inbox(self) -> Iterator[tuple[str, Inbox]]:
        """With the name of a group that is its alone."""
        name = get_random_string(16)
        self.inboxes[name] = Inbox()
        self.inboxes[name].groups.add(name)
        self.groups[name].add(name)
        try:
            yield name, self.inboxes[name]
        finally:
            self.forget(name)

    def tell(self, group: str, message: Message) -> None:
        """For a group of one, so that other processes are spared what is delivered here."""
        (self.deliver if group in self.groups else self.announce)([group], message)

    def forget(self, channel: str) -> None:
        for group in self.inboxes.pop(channel).groups:
            self.leave(group, channel)

    async def receive(self, channel: str) -> Message:
        return await self.inboxes[channel].get()

    async def group_add(self, group: str, channel: str) -> None:
        self.inboxes[channel].groups.add(group)
        self.groups[group].add(channel)

    async def group_discard(self, group: str, channel: str) -> None:
        self.leave(group, channel)

    def leave(self, group: str, channel: str) -> None:
        self.groups[group].discard(channel)
        if not self.groups[group]:
            del self.groups[group]

    def has_listeners(self, group: str) -> bool:
        return group in self.groups

    async def group_send(self, group: str, message: Message) -> None:
        self.announce([group], message)

    def announce(self, groups: list[str], message: Message) -> None:
        self.deliver(groups, message)

    def deliver(self, groups: list[str], message: Message) -> None:
        for channel in {channel for group in groups for channel in list(self.groups.get(group, ()))}:
            if inbox := self.inboxes.get(channel):
                inbox.put(message)


class RedisLayer(EmbeddedLayer):
    """Sockets open and work while Redis is down, and all are woken when it is back."""

    SILENCE_SECONDS = 5
    stopped = False  # once set, it no longer connects again

    def __init__(self, url: str) -> None:
        import redis

        super().__init__()
        self.redis = redis.Redis.from_url(url, socket_connect_timeout=2, socket_timeout=2)
        self.outage = (redis.RedisError, OSError)
        # Publishing ignores the database's number, and two hubs may share a server.
        self.topic = f"roundhouse-{self.redis.get_connection_kwargs().get('db', 0)}"
        self.uid = get_random_string(16)
        self.unsent: dict[str, set[str]] = defaultdict(set)  # groups, by their message as JSON
        self.elsewhere: dict[str, float] = {}  # groups with sockets in other processes, and when they said so
        self.has_unsent = threading.Condition()
        self.listener = threading.Thread(target=self.listen, name="wake-listener", daemon=True)
        self.publishing = threading.Lock()
        threading.Thread(target=self.keep_publishing, name="wake-publisher", daemon=True).start()
        atexit.register(self.publish)  # a management command may end at once

    def start_listening(self) -> None:
        if not self.listener.ident:
            self.listener.start()

    async def new_channel(self) -> str:
        self.start_listening()
        return await super().new_channel()

    def inbox(self) -> Any:
        self.start_listening()
        return super().inbox()

    async def group_add(self, group: str, channel: str) -> None:
        await super().group_add(group, channel)
        self.queue(LISTENING, [group])

    def has_listeners(self, group: str) -> bool:
        return group in self.groups or group in self.elsewhere

    def announce(self, groups: list[str], message: Message) -> None:
        self.deliver(groups, message)
        self.queue(json.dumps(message), groups)

    def queue(self, message: str, groups: Iterable[str]) -> None:
        with self.has_unsent:
            self.unsent[message].update(groups)
            self.has_unsent.notify()

    def keep_publishing(self) -> None:
        """A thread of its own, so that nobody waits for Redis."""
        said_at = time.monotonic()
        while True:
            with self.has_unsent:
                self.has_unsent.wait_for(lambda: self.unsent, self.SILENCE_SECONDS)
            if self.groups and time.monotonic() - said_at >= self.SILENCE_SECONDS:
                said_at = time.monotonic()
                self.queue(LISTENING, list(self.groups))
            if not self.publish():
                time.sleep(0.5)

    def publish(self) -> bool:
        """What it cannot send, it keeps."""
        with self.publishing:
            with self.has_unsent:
                batch, self.unsent = self.unsent, defaultdict(set)
            try:
                for message, groups in batch.items():
                    self.redis.publish(self.topic, json.dumps([self.uid, list(groups), message]))
            except self.outage:
                for message, groups in batch.items():
                    self.queue(message, groups)
                return False
            return True

    def listen(self) -> None:
        while not self.stopped:
            try:
                with self.redis.pubsub() as subscription:
                    subscription.subscribe(self.topic)
                    self.relay(subscription)
            except self.outage as error:
                logger.warning("No connection to Redis (%s). Wake-ups wait while it is retried.", error)
                time.sleep(1)

    def relay(self, subscription: Any) -> None:
        pinged = False
        while True:
            heard = subscription.get_message(timeout=self.SILENCE_SECONDS)
            if not heard and pinged:
                raise TimeoutError("it has gone silent")
            if pinged := not heard:
                subscription.ping()
            elif heard["type"] == "subscribe":  # also after redis-py has reconnected by itself
                for group in list(self.groups):
                    self.deliver([group], wake.missed(group))
            elif heard["type"] == "message":
                self.hear(*json.loads(heard["data"]))

    def hear(self, sender: str, groups: list[str], message: str) -> None:
        if message == LISTENING:
            now = time.monotonic()
            recent = {name: at for name, at in self.elsewhere.items() if now - at < 3 * self.SILENCE_SECONDS}
            self.elsewhere = recent | dict.fromkeys(groups, now)
        elif sender != self.uid:
            self.deliver(groups, json.loads(message))
