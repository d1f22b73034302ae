"""Puts whole files into storage, reads them, and deletes those that their users have let go."""

import hashlib
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from django.conf import settings
from django.core.files import File
from django.core.files.storage import default_storage
from django.db import models, transaction
from django.utils import timezone

from machines.files.storage import backend
from machines.models import Claim, StoredFile
from nodeagent.protocol import units
from nodeagent.protocol.errors import DISK_FULL, Refusal
from webapp.accounts.models import Hub

CHUNK_BYTES = 2**20


class DiskFull(Refusal):
    status = 507

    def __init__(self) -> None:
        super().__init__("The hub's disk is full. Make room on it, or remove old rounds.")


class Stream(File):
    """Gives storage a file of unknown length chunk by chunk, and hashes it on the way."""

    def __init__(self, chunks: Iterable[bytes]) -> None:
        super().__init__(None)
        self._chunks, self.digest, self.count = iter(chunks), hashlib.sha256(), 0
        self._unread = bytearray()

    def chunks(self, chunk_size: int | None = None) -> Iterator[bytes]:
        for chunk in self._chunks:
            self.digest.update(chunk)
            self.count += len(chunk)
            yield chunk

    def read(self, size: int = -1) -> bytes:
        """Never less than `size` before the end, since S3 refuses a short part."""
        chunks = self.chunks()
        while not 0 <= size <= len(self._unread) and (chunk := next(chunks, None)) is not None:
            self._unread += chunk
        data = bytes(memoryview(self._unread)[: size if size >= 0 else None])
        del self._unread[: len(data)]
        return data

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return False


def require_room(size: int) -> None:
    """Refuses a file while the database still has room, since a hub without that can do nothing at all."""
    if backend().free_bytes() - size < settings.MIN_FREE_DISK_BYTES:
        raise DiskFull


def require_within(size: int, limit: int, what: str) -> None:
    if size > limit:
        raise Refusal(f"{what} may have at most {units.size(limit)}, and this has {units.size(size)}.", 413)


def hub_suffix() -> str:
    """Ends the paths that this hub writes. A folder or bucket may hold another's, which are no orphans."""
    return f".{Hub.get().uid.hex[:8]}"


def write(chunks: Iterable[bytes]) -> tuple[str, int, str]:
    """Returns the path in storage, the size and the hash."""
    name, stream = uuid.uuid4().hex, Stream(chunks)
    with refusing_when_full():
        path = default_storage.save(f"{name[:2]}/{name}{hub_suffix()}", stream)
    return path, stream.count, stream.digest.hexdigest()


@contextmanager
def refusing_when_full() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in DISK_FULL:
            raise DiskFull from error
        raise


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


def unnamed() -> IO[bytes]:
    """A file that goes when it is closed, or when the hub dies."""
    return tempfile.TemporaryFile(dir=settings.HOME)


@contextmanager
def on_disk(file: StoredFile) -> Iterator[Path]:
    """For libraries that need a path. From S3 it fetches a copy."""
    if path := backend().local_path(file.path):
        yield path
        return
    with scratch() as folder:
        with refusing_when_full(), (folder / "copy").open("wb") as copy:
            copy.writelines(read(file.path))
        yield folder / "copy"


def is_whole(file: StoredFile) -> bool:
    try:
        stream = Stream(read(file.path))
        return sum(map(len, stream.chunks())) == file.size and stream.digest.hexdigest() == file.sha256
    except FileNotFoundError:
        return False


def erase(paths: Iterable[str]) -> None:
    """A backup may still need them. Then they stay, and are found later as orphans."""
    if Claim.objects.filter(key__startswith=Claim.BACKUP, until__gt=timezone.now()).exists():
        return
    for path in filter(None, paths):
        default_storage.delete(path)


def release(files: Iterable[StoredFile | None]) -> None:
    """Deletes those of `files` that nothing refers to any longer."""
    for file in filter(None, files):
        paths = [file.path, *file.pieces]
        with suppress(models.RestrictedError), transaction.atomic():
            StoredFile.objects.filter(pk=file.pk).delete()
            transaction.on_commit(lambda paths=paths: erase(paths), robust=True)  # type: ignore[misc]
