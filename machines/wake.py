"""Tells sockets that something changed. A wake-up carries nothing and may be lost: they read the database."""

from functools import partial

from asgiref.sync import async_to_sync
from channels.layers import get_channel_layer
from django.db import transaction

STAFF = "staff"


def group(kind: str, pk: int) -> str:
    return f"{kind}-{pk}"


def owner(pk: int) -> None:
    _after_commit(group("owner", pk))
    _after_commit(STAFF)


def machine(pk: int) -> None:
    _after_commit(group("machine", pk))


def job(pk: int) -> None:
    _after_commit(group("job", pk))


def _after_commit(name: str) -> None:
    if layer := get_channel_layer():
        send = partial(async_to_sync(layer.group_send), name, {"type": "wake"})
        transaction.on_commit(lambda: send(), robust=True)
