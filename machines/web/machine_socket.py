"""The socket that each machine keeps open."""

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from channels.db import database_sync_to_async
from django.utils import timezone
from pydantic import BaseModel, ValidationError

from machines import wake
from machines.chores import OUTAGES
from machines.fleet.presence import Connection, Dismissal
from machines.web.intake import intake
from machines.web.page_socket import Socket
from nodeagent.protocol.messages import FROM_MACHINE, Dismissed, Heartbeat

logger = logging.getLogger(__name__)
NOT_UNDERSTOOD, TRY_AGAIN = 4400, 4503


class MachineSocket(Socket):
    closing = False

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
        machine = await database_sync_to_async(self.connection.machine)()
        await self.listen(wake.group("machine", machine.pk))

    async def receive(self, text_data: str | None = None, bytes_data: bytes | None = None, **_: Any) -> None:
        try:
            message = FROM_MACHINE.validate_json(text_data or bytes_data or "")
        except ValidationError:
            await self.hang_up(NOT_UNDERSTOOD)
            return
        if reply := await intake.take((self.connection, message)):
            await self.send(reply.model_dump_json())
        elif isinstance(message, Heartbeat):
            await self.answer(partial(self.connection.heartbeat, message, timezone.now()))
        else:
            await self.answer(partial(self.connection.events, message, timezone.now()))

    async def wake(self, message: dict[str, Any]) -> None:
        await self.answer(self.connection.orders)

    async def disconnect(self, code: int) -> None:
        with suppress(*OUTAGES):  # its silence will show that it has gone
            await database_sync_to_async(self.connection.close)()

    async def answer(self, work: Callable[[], BaseModel]) -> None:
        reply = await database_sync_to_async(work)()
        await self.send(reply.model_dump_json())

    async def hang_up(self, code: int) -> None:
        self.closing = True
        await self.close(code)
