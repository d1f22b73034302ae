"""Brings the database up to date, in whichever of the hub's processes comes first."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from django.apps import apps
from django.conf import settings
from django.core.management import call_command
from django.core.management.sql import emit_post_migrate_signal
from django.db import OperationalError, connection
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.migrations.executor import MigrationExecutor

from nodeagent.protocol.errors import Refusal

MIGRATING = 0x526F756E64  # the number of an advisory lock


def migrate() -> None:
    try:
        if is_behind():
            with one_at_a_time():
                if connection.introspection.table_names():
                    call_command("migrate", verbosity=0, skip_checks=True)
                else:
                    create(connection)
    except OperationalError as error:
        if not settings.DATABASE_URL:
            raise Refusal(f"The database in {settings.HOME} cannot be used: {error}.") from error
        raise Refusal(f"The database that DATABASE_URL names does not answer: {error}") from error
    connection.close()


def create(database: BaseDatabaseWrapper) -> None:
    """Makes an empty database's tables straight from the models. Replaying migrations takes a second."""
    executor = MigrationExecutor(database)
    models: list[Any] = [executor.recorder.Migration, *apps.get_models()]
    with database.schema_editor() as editor:
        for model in models:
            if not model._meta.proxy:
                editor.create_model(model)
        applied = [
            executor.recorder.Migration(app=app, name=name) for app, name in executor.loader.disk_migrations
        ]
        executor.recorder.migration_qs.bulk_create(applied)
    emit_post_migrate_signal(verbosity=0, interactive=False, db=database.alias)


def is_behind() -> bool:
    executor = MigrationExecutor(connection)
    return bool(executor.migration_plan(executor.loader.graph.leaf_nodes()))


@contextmanager
def one_at_a_time() -> Iterator[None]:
    if connection.vendor == "sqlite":
        with (settings.HOME / "migrate.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield
        return
    with connection.cursor() as cursor:  # they may be on several computers
        cursor.execute("SELECT pg_advisory_lock(%s)", [MIGRATING])
        try:
            yield
        finally:
            cursor.execute("SELECT pg_advisory_unlock(%s)", [MIGRATING])


def hold_home() -> IO[str]:
    """Keeps a second embedded hub, or a restore, out of this folder until the result is closed."""
    lock = (settings.HOME / "serve.lock").open("w")
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        lock.close()
        raise Refusal(f"Another hub is already running on {settings.HOME}.") from None
    return lock
