"""Fills an empty hub, embedded or scaled, from a backup. The rows come last, so a failure leaves it empty."""

import os
import shutil
import sqlite3
import tarfile
import zlib
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import IO

from django.conf import settings
from django.core.files.storage import default_storage
from django.db import DEFAULT_DB_ALIAS
from pydantic import ValidationError

from machines.files import store
from machines.files.storage import PATH
from machines.models import Claim, Machine, StoredFile
from nodeagent.protocol.errors import Refusal
from webapp import home
from webapp.accounts.models import Hub, User
from webapp.operations import tables
from webapp.operations.backup import DATABASE, FILES, KEY, SUMMARY, Summary

Members = Iterator[tuple[str, IO[bytes]]]


class Restored(Summary):
    damaged: list[str] = []  # files that do not have the hash that the database gives them


def read(source: Path) -> Restored:
    if User.objects.exists():
        raise Refusal(
            "This hub has accounts already. Restore into a new ROUNDHOUSE_HOME, or an empty database."
        )
    try:
        with tarfile.open(source, "r:*") as tar, store.scratch() as folder:
            return unpack(members(tar), folder)
    except (tarfile.TarError, EOFError, zlib.error, UnicodeDecodeError, ValidationError) as error:
        raise Refusal(f"{source} is not a whole backup of a hub.") from error
    except OSError as error:
        raise Refusal(f"{source} cannot be restored: {error.strerror or error}.") from error


def members(tar: tarfile.TarFile) -> Members:
    """Nothing is extracted by its own name, and a name that a backup would not have is refused."""
    for member in tar:
        is_stored_file = member.name.startswith(FILES) and PATH.fullmatch(member.name.removeprefix(FILES))
        known = member.isreg() and (is_stored_file or member.name in (KEY, DATABASE, SUMMARY))
        if not (known and (file := tar.extractfile(member))):
            raise Refusal(f"This is not a backup of a hub: it holds {member.name!r}.")
        yield member.name, file


def unpack(found: Members, folder: Path) -> Restored:
    key = expect(found, KEY).read(4096).decode()
    if os.environ.get(home.KEY_VARIABLE) and key != settings.SECRET_KEY:
        raise Refusal(
            f"{home.KEY_VARIABLE} is not the backup's, and stored credentials are encrypted with that. "
            f"Set it to what `tar -xOf BACKUP {KEY}` prints."
        )
    with (folder / DATABASE).open("wb") as copy:
        shutil.copyfileobj(expect(found, DATABASE), copy)
    require_sound(folder / DATABASE)
    with tables.opened(folder / DATABASE) as alias:
        restored = put_files(found, dict(StoredFile.objects.using(alias).values_list("path", "sha256")))
        Claim.objects.using(alias).all().delete()
        Machine.objects.using(alias).update(connection="")
        Hub.objects.using(alias).update(tunnel_url="")
        if not os.environ.get(home.KEY_VARIABLE):
            home.replace_secret_key(settings.HOME, key)
        tables.copy(alias, DEFAULT_DB_ALIAS)
    return restored


def expect(found: Members, wanted: str) -> IO[bytes]:
    name, file = next(found, ("", None))
    if name != wanted or not file:
        raise tarfile.ReadError
    return file


def require_sound(database: Path) -> None:
    try:
        with closing(sqlite3.connect(database)) as file:
            sound = file.execute("PRAGMA quick_check(1)").fetchone() == ("ok",)
            file.execute("SELECT 1 FROM django_migrations")
    except sqlite3.DatabaseError:
        sound = False
    if not sound:
        raise Refusal("The database in this backup is damaged.")


def put_files(found: Members, hashes: dict[str, str]) -> Restored:
    damaged: list[str] = []
    for name, file in found:
        if name == SUMMARY:
            restored = Restored.model_validate_json(file.read())
            if restored.format != Summary().format:
                raise Refusal("A newer Roundhouse made this backup. Upgrade first.")
            return restored.model_copy(update={"damaged": damaged})
        if not name.startswith(FILES):
            break
        path, stream = (
            name.removeprefix(FILES),
            store.Stream(iter(partial(file.read, store.CHUNK_BYTES), b"")),
        )
        default_storage.delete(path)  # of an earlier try
        default_storage.save(path, stream)
        if path in hashes and hashes[path] != stream.digest.hexdigest():
            damaged.append(path)
    raise tarfile.ReadError
