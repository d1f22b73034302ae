"""Django's PostgreSQL backend, made to hold whatever SQLite holds.

So no input works on an embedded hub and fails on a scaled one, and any backup can be restored into either:
text has no length, integers have 64 bits, and NUL, which PostgreSQL cannot store, becomes U+FFFD.
"""

import json
import re
from typing import Any

import psycopg
from django.db.backends.postgresql import base, operations
from psycopg.abc import Buffer
from psycopg.types.json import Jsonb
from psycopg.types.numeric import Int8
from psycopg.types.string import StrDumperUnknown
from psycopg_pool import ConnectionPool

INTEGERS = ("SmallIntegerField", "IntegerField", "PositiveSmallIntegerField", "PositiveIntegerField")
# In JSON a backslash may itself be escaped, so those are matched too, and kept.
UNSTORABLE_IN_JSON = re.compile(r"(\\\\)|\\u0000|[\ud800-\udfff]")


class TextDumper(StrDumperUnknown):
    def dump(self, obj: str) -> Buffer | None:
        return super().dump(obj.replace("\0", "\ufffd"))


class DatabaseOperations(operations.DatabaseOperations):
    integerfield_type_map = dict.fromkeys([*INTEGERS, "BigIntegerField", "PositiveBigIntegerField"], Int8)

    def integer_field_range(self, internal_type: str) -> tuple[int, int]:
        return 0 if internal_type.startswith("Positive") else -(2**63), 2**63 - 1

    def adapt_json_value(self, value: Any, encoder: type[json.JSONEncoder] | None) -> Jsonb:  # type: ignore[override]
        def dumps(value: Any) -> str:
            text = json.dumps(value, cls=encoder, ensure_ascii=False)
            return UNSTORABLE_IN_JSON.sub(lambda found: found[1] or "\ufffd", text)

        return Jsonb(value, dumps=dumps)


class DatabaseWrapper(base.DatabaseWrapper):
    ops_class = DatabaseOperations
    data_types = base.DatabaseWrapper.data_types | dict.fromkeys(INTEGERS, "bigint")
    data_types |= {"CharField": "varchar", "SlugField": "varchar"}

    def get_new_connection(self, conn_params: dict[str, Any]) -> psycopg.Connection:
        connection = super().get_new_connection(conn_params)
        if pool := self.pool:  # type: ignore[attr-defined]
            try:
                ConnectionPool.check_connection(connection)
            except psycopg.OperationalError:
                # After a restart all are dead. The pool's own check would find that out for each in turn,
                # with a pause that doubles.
                pool.drain()
                pool.putconn(connection)
                connection = super().get_new_connection(conn_params)
        connection.adapters.register_dumper(str, TextDumper)
        return connection
