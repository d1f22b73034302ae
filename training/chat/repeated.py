"""Runs the queries that every chat request repeats. Django takes far longer to write their SQL and to make
their objects than the database takes to answer, so both are kept. Nothing is ever stale: the SQL runs each
time, and the objects are used again only if its rows are the very same."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from django.db import connection
from django.db.models import QuerySet

MOST = 2000


class Known(NamedTuple):
    sql: tuple[str, Any]
    rows: list[Any]
    found: list[Any]


KNOWN: dict[Hashable, Known] = {}


def fetch(key: Hashable, query: Callable[[], QuerySet[Any, Any]]) -> list[Any]:
    """`key` must settle the query. Other threads get the same objects, so nobody may change them."""
    known = KNOWN.get(key)
    sql = known.sql if known else query().query.sql_with_params()
    with connection.cursor() as cursor:
        cursor.execute(*sql)
        rows = cursor.fetchall()
    if known and known.rows == rows:
        return known.found
    if len(KNOWN) >= MOST:
        KNOWN.clear()
    KNOWN[key] = known = Known(sql, rows, list(query()) if rows else [])
    return known.found
