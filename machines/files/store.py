"""Puts whole files into storage, and deletes those that nothing refers to."""

import hashlib
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime, timedelta
from pathlib import Path

from django.conf import settings
from django.core.files import File
from django.core.files.storage import default_storage
from django.db import models, transaction

from machines.models import StoredFile
from nodeagent.protocol import units
from nodeagent.protocol.errors import DISK_FULL, Refusal

CHUNK_BYTES = 2**20
UNREFERENCED_LASTS = timedelta(days=1)


class DiskFull(Refusal):
    status = 507

    def __init__(self) -> None:
        super().__init__("The hub's disk is full. Make room on it, or remove old rounds.")


class Stream(File):
    """Gives storage a file chunk by chunk, and hashes it on the way."""

    def __init__(self, chunks: Iterable[bytes]) -> None:
        super().__init__(None)
        self._chunks, self.digest, self.count = chunks, hashlib.sha256(), 0

    def chunks(self, chunk_size: int | None = None) -> Iterator[bytes]:
        for chunk in self._chunks:
            self.digest.update(chunk)
            self.count += len(chunk)
            yield chunk


def require_room(size: int) -> None:
    """Refuses a file while the database still has room, since a hub without that can do nothing at all."""
    if shutil.disk_usage(settings.HOME).free - size < settings.MIN_FREE_DISK_BYTES:
        raise DiskFull


def require_within(size: int, limit: int, what: str) -> None:
    if size > limit:
        raise Refusal(f"{what} may have at most {units.size(limit)}, and this has {units.size(size)}.", 413)


def write(chunks: Iterable[bytes]) -> tuple[str, int, str]:
    """Returns the path in storage, the size and the hash."""
    name, stream = uuid.uuid4().hex, Stream(chunks)
    try:
        path = default_storage.save(f"{name[:2]}/{name}", stream)
    except OSError as error:
        if error.errno in DISK_FULL:
            raise DiskFull from error
        raise
    return path, stream.count, stream.digest.hexdigest()


def read(path: str) -> Iterator[bytes]:
    with default_storage.open(path) as file:
        yield from file.chunks(CHUNK_BYTES)


def save(owner_id: int, name: str, chunks: Iterable[bytes]) -> StoredFile:
    path, size, sha256 = write(chunks)
    return StoredFile.objects.create(
        owner_id=owner_id, name=name, size=size, received=size, sha256=sha256, path=path, state="stored"
    )


@contextmanager
def scratch() -> Iterator[Path]:
    # Not the system's temporary folder, which is often held in memory.
    (parent := settings.HOME / "scratch").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        yield Path(folder)


@contextmanager
def on_disk(file: StoredFile) -> Iterator[Path]:
    """For libraries that need a path."""
    yield Path(default_storage.path(file.path))


def is_whole(file: StoredFile) -> bool:
    try:
        stream = Stream(read(file.path))
        return sum(map(len, stream.chunks())) == file.size and stream.digest.hexdigest() == file.sha256
    except FileNotFoundError:
        return False


def erase(paths: Iterable[str]) -> None:
    for path in filter(None, paths):
        default_storage.delete(path)


def release(files: Iterable[StoredFile | None]) -> None:
    """Deletes those of `files` that nothing refers to any longer."""
    for file in filter(None, files):
        paths = [file.path, *file.pieces]
        with suppress(models.RestrictedError), transaction.atomic():
            StoredFile.objects.filter(pk=file.pk).delete()
            transaction.on_commit(lambda paths=paths: erase(paths), robust=True)  # type: ignore[misc]


def prune(now: datetime) -> None:
    files = StoredFile.objects.filter(created_at__lt=now - UNREFERENCED_LASTS)
    for relation in StoredFile._meta.get_fields(include_hidden=True):
        if isinstance(relation, models.ManyToOneRel):
            used = relation.related_model._base_manager.filter(**{relation.field.name: models.OuterRef("pk")})  # type: ignore[union-attr]
            files = files.exclude(models.Exists(used))
    release(files.exclude(attempt__state__in=["live", "lapsed"]))
    for folder in (settings.HOME / "scratch").glob("*"):  # left by a worker that was killed
        if folder.stat().st_mtime < (now - UNREFERENCED_LASTS).timestamp():
            shutil.rmtree(folder, ignore_errors=True)
