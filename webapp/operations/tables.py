"""Copies a hub's rows between its database and a SQLite file, which is how a backup holds them."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from django.apps import apps
from django.core.management import call_command
from django.core.management.color import no_style
from django.db import DEFAULT_DB_ALIAS, connection, connections, transaction
from django.db.backends.sqlite3.base import DatabaseWrapper
from django.db.migrations.loader import MigrationLoader

from machines import bulk
from nodeagent.protocol.errors import Refusal

FILE = "backup"  # the alias of the SQLite file, while it is open


@contextmanager
def opened(path: Path) -> Iterator[str]:
    """Gives the file's alias, with its tables as this version has them."""
    with connected(path) as database:
        loader = MigrationLoader(database)
        if unknown := [key for key in loader.applied_migrations if key not in loader.disk_migrations]:
            raise Refusal(f"A newer Roundhouse made this backup ({'.'.join(unknown[0])}). Upgrade first.")
        if set(loader.disk_migrations) - set(loader.applied_migrations):
            call_command("migrate", database=FILE, verbosity=0, skip_checks=True)
        yield FILE


@contextmanager
def connected(path: Path) -> Iterator[DatabaseWrapper]:
    file = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": path}}
    connections[FILE] = database = DatabaseWrapper(connections.configure_settings(file)["default"], FILE)
    try:
        yield database
    finally:
        database.close()
        del connections[FILE]


def snapshot(path: Path) -> None:
    """The rows as they are at one moment. Writers go on meanwhile."""
    if connection.vendor == "sqlite":
        connection.ensure_connection()
        with closing(sqlite3.connect(path)) as file:
            connection.connection.backup(file)
            file.execute("PRAGMA journal_mode=DELETE")  # one file, with nothing beside it
        return
    with opened(path) as alias, transaction.atomic(), connection.cursor() as cursor:
        cursor.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY")
        copy(DEFAULT_DB_ALIAS, alias)


def copy(source: str, target: str) -> None:
    """Replaces all of the target's rows, or none. Both databases check foreign keys only at the commit."""
    database = connections[target]
    models = [model for model in apps.get_models(include_auto_created=True) if not model._meta.proxy]
    with transaction.atomic(target), database.cursor() as cursor:
        for model in models:
            cursor.execute(f"DELETE FROM {database.ops.quote_name(model._meta.db_table)}")
        for model in models:
            names = [field.name for field in model._meta.local_concrete_fields]
            rows = model._base_manager.using(source).order_by().values_list(*names).iterator()
            bulk.insert(model, names, rows, using=target)
        for statement in database.ops.sequence_reset_sql(no_style(), models):
            cursor.execute(statement)
