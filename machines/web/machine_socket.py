"""The socket that each machine keeps open."""

from collections.abc import Callable
from functools import partial
from typing import Any

from channels.db import database_sync_to_async
from django.utils import timezone
from pydantic import BaseModel, ValidationError

from machines import wake
from machines.fleet.presence import Connection, Dismissal
from machines.web.page_socket import Socket
from nodeagent.protocol.messages import FROM_MACHINE, Dismissed, Heartbeat

NOT_UNDERSTOOD = 4400


class MachineSocket(Socket):
    async def connect(self) -> None:
        self.connection = Connection(self.header(b"authorization").removeprefix("Bearer "))
        # Even a stranger is accepted, to be told why: a bare 403 could as well have come from a proxy.
        await self.accept()
        try:
            machine = await database_sync_to_async(self.connection.machine)()
        except Dismissal as dismissal:
            await self.dismiss(dismissal)
        else:
            await self.listen(wake.group("machine", machine.pk))

    async def receive(self, text_data: str | None = None, bytes_data: bytes | None = None, **_: Any) -> None:
        try:
            message = FROM_MACHINE.validate_json(text_data or bytes_data or "")
        except ValidationError:
            await self.close(NOT_UNDERSTOOD)
            return
        if isinstance(message, Heartbeat):
            await self.answer(partial(self.connection.heartbeat, message, timezone.now()))
        else:
            await self.answer(partial(self.connection.events, message, timezone.now()))

    async def wake(self, message: dict[str, Any]) -> None:
        await self.answer(self.connection.orders)

    async def disconnect(self, code: int) -> None:
        await database_sync_to_async(self.connection.close)()

    async def answer(self, work: Callable[[], BaseModel]) -> None:
        try:
            reply = await database_sync_to_async(work)()
        except Dismissal as dismissal:
            await self.dismiss(dismissal)
        else:
            await self.send(reply.model_dump_json())

    async def dismiss(self, dismissal: Dismissal) -> None:
        await self.send(Dismissed(reason=str(dismissal)).model_dump_json(), close=True)
