"""Every route that the hub serves, and an address for each that names a filled owner's things."""

import re
from contextlib import contextmanager

from django.db import transaction
from django.urls import URLResolver, get_resolver

from tests.support.filled import PROJECT


def routes(patterns=None, prefix=""):
    for each in get_resolver().url_patterns if patterns is None else patterns:
        route = prefix + re.sub(r"<\w+:", "<", str(each.pattern))
        yield from routes(each.url_patterns, route) if isinstance(each, URLResolver) else [route]


def address(route, ids):
    """`rounds/<pk>` takes the id of a round, and so on."""
    named = {"owner": "owner", "name": PROJECT, "key": "cpu", "step": 20, "kind": "peft", "action": "widen"}
    named |= {"service": "modal", "row": 0, "version": 1, "guard": "old"}
    route = re.sub(r"([\w-]+)/<pk>", lambda found: f"{found[1]}/{ids[found[1]]}", route)
    return "/" + re.sub(r"<(\w+)>", lambda found: str((named | ids)[found[1]]), route)


@contextmanager
def undone():
    """Leaves the hub as it was, and so starts nothing that waits for a commit."""
    with transaction.atomic():
        yield
        transaction.set_rollback(True)
