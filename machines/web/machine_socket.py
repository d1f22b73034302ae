"""The socket that each machine keeps open."""

import asyncio
import logging
import random
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from channels.db import database_sync_to_async
from channels.layers import get_channel_layer
from django.conf import settings
from django.utils import timezone
from pydantic import BaseModel, ValidationError

from machines import lines, wake
from machines.files import reserve
from machines.fleet.presence import Connection, Dismissal
from machines.outages import OUTAGES
from machines.web.intake import intake
from machines.web.page_socket import TRY_AGAIN, Socket
from nodeagent.protocol.messages import FROM_MACHINE, Ask, Dismissed, Events, Heartbeat, Said

logger = logging.getLogger(__name__)
NOT_UNDERSTOOD = 4400
UNWATCHED_BATCHES = 250  # a second, from all of a process's machines together
T = TypeVar("T")
# Not the thread that pages' sockets share, which hundreds of machines that come back at once would fill.
THREADS = ThreadPoolExecutor(4 if settings.DATABASE_URL else 1, "machines")


async def in_thread(work: Callable[[], T]) -> T:
    return await database_sync_to_async(work, thread_sensitive=False, executor=THREADS)()


def ack_delay(batch: Events, job: int, machines: int) -> float:
    """A message costs the hub many times what an event in it does, and a machine sends its next batch only
    after the acknowledgement. So in a crowd, that waits a little, unless somebody watches the job or the
    machine is catching up. The events themselves are committed at once."""
    if reserve.is_low():  # they were not taken, and would be sent again without a pause
        return 1
    if machines < 50 or len(batch.events) >= 100 or wake.is_watched(job):
        return 0
    return min(2, machines / UNWATCHED_BATCHES)


class MachineSocket(Socket):
    open = 0  # in this process
    closing = False

    async def __call__(self, *args: Any, **kwargs: Any) -> None:
        self.delayed: set[asyncio.Task[None]] = set()
        self.switchboard = lines.Switchboard(get_channel_layer())
        MachineSocket.open += 1
        try:
            await super().__call__(*args, **kwargs)
        finally:
            MachineSocket.open -= 1
            self.closing = True
            self.switchboard.close()

    async def dispatch(self, message: dict[str, Any]) -> None:
        if self.closing and message["type"] != "websocket.disconnect":
            return
        try:
            await super().dispatch(message)
        except Dismissal as dismissal:
            self.closing = True
            await self.send(Dismissed(reason=str(dismissal)).model_dump_json(), close=True)
        except OUTAGES as error:  # the machine connects again, and repeats what was not acknowledged
            logger.warning("A machine's socket is closed, since the database does not answer: %s", error)
            await self.hang_up(TRY_AGAIN)

    async def connect(self) -> None:
        self.connection = Connection(self.header(b"authorization").removeprefix("Bearer "))
        # Even a stranger is accepted, to be told why: a bare 403 could as well have come from a proxy.
        await self.accept()
        machine = await in_thread(self.connection.machine)
        await self.listen(wake.group("machine", machine.pk), lines.group(self.connection.uid))

    async def receive(self, text_data: str | None = None, bytes_data: bytes | None = None, **_: Any) -> None:
        try:
            message = FROM_MACHINE.validate_json(text_data or bytes_data or "")
        except ValidationError:
            await self.hang_up(NOT_UNDERSTOOD)
            return
        if isinstance(message, Said):
            self.switchboard.from_machine(message.piece)
            return
        await self.tell(self.switchboard.abandoned(time.monotonic()))
        watched = isinstance(message, Events) and wake.is_watched(self.connection.job)
        if reply := await intake.take((self.connection, message), watched):
            if isinstance(message, Events) and (delay := ack_delay(message, self.connection.job, self.open)):
                self.delayed.add(task := asyncio.create_task(self.send_after(delay, reply)))
                task.add_done_callback(self.delayed.discard)
            else:
                await self.send(reply.model_dump_json())
        elif isinstance(message, Heartbeat):
            await self.answer(partial(self.connection.heartbeat, message, timezone.now()))
        else:
            await self.answer(partial(self.connection.events, message, timezone.now()))

    async def wake(self, message: dict[str, Any]) -> None:
        await self.answer(self.connection.orders)

    async def line(self, message: dict[str, Any]) -> None:
        await self.tell(self.switchboard.from_asker(message))

    async def tell(self, asks: Iterable[Ask]) -> None:
        for ask in asks:
            await self.send(ask.model_dump_json())

    async def disconnect(self, code: int) -> None:
        with suppress(*OUTAGES):  # its silence will show that it has gone
            await in_thread(self.connection.close)

    async def answer(self, work: Callable[[], BaseModel]) -> None:
        reply = await in_thread(work)
        await self.send(reply.model_dump_json())

    async def send_after(self, seconds: float, reply: BaseModel) -> None:
        await asyncio.sleep(seconds * random.uniform(0.5, 1.5))  # or those that came together stay together
        if not self.closing:
            await self.send(reply.model_dump_json())

    async def hang_up(self, code: int) -> None:
        self.closing = True
        await self.close(code)
