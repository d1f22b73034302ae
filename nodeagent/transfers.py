"""Uploads and downloads that go on from where a cut left them, and are checked by hash."""

import hashlib
import os
from collections.abc import Callable
from io import BufferedIOBase
from pathlib import Path

from nodeagent.client import Client, Unreachable, backoff, checked
from nodeagent.protocol.errors import Refusal
from nodeagent.protocol.messages import PIECE_BYTES, FileRef, UploadState

OnProgress = Callable[[int, int], None]  # bytes done and in all; it may raise, to abandon the transfer
SMALLEST_PIECE = 64 * 1024


class Damaged(Refusal):
    """What arrived does not have the hash that it should."""


def sha256(file: BufferedIOBase) -> str:
    file.seek(0)
    return hashlib.file_digest(file, "sha256").hexdigest()


def upload(client: Client, file: BufferedIOBase, name: str, on_progress: OnProgress) -> tuple[int, int, str]:
    """Returns the stored file's id, size and hash."""
    size, digest = os.fstat(file.fileno()).st_size, sha256(file)
    piece_bytes = 2 * PIECE_BYTES

    def send() -> UploadState:
        nonlocal piece_bytes
        piece_bytes = max(piece_bytes // 2, SMALLEST_PIECE)  # a line that keeps dropping needs small pieces
        # Beginning again finds the same upload, and tells how much of it the hub has.
        state = UploadState(
            **client.once("POST", "uploads", json={"name": name, "size": size, "sha256": digest})
        )
        pauses = backoff(1)
        while state.state != "stored":
            on_progress(state.received, size)
            path = f"uploads/{state.id}"
            if state.state == "damaged":
                raise Unreachable(f"{name} was damaged on its way to the hub.")
            if state.state == "receiving":
                piece = os.pread(file.fileno(), piece_bytes, state.received)
                params = {"offset": state.received, "sha256": hashlib.sha256(piece).hexdigest()}
                state = UploadState(**client.once("PUT", path, params=params, content=piece))
            else:
                client.sleep(next(pauses) / 4)
                state = UploadState(**client.once("GET", path))
        return state

    return client.retry(send).id, size, digest


def download(client: Client, path: str, wanted: FileRef, target: Path, on_progress: OnProgress) -> None:
    """`target` is untouched unless the whole file arrives. What did arrive is kept for the next try."""
    part = target.with_name(f".{target.name}.{wanted.sha256[:12]}.part")

    def fetch() -> None:
        if (have := file.seek(0, os.SEEK_END)) >= wanted.size:
            return
        with client.http.stream("GET", path, headers={"Range": f"bytes={have}-"}) as response:
            if response.status_code == 416:  # the hub's copy is too short, which the hash will show
                return
            if checked(response).status_code != 206:
                file.truncate(0)
            for chunk in response.iter_bytes():
                file.write(chunk)
                on_progress(file.tell(), wanted.size)

    try:
        with part.open("a+b") as file:
            client.retry(fetch)
            whole = sha256(file) == wanted.sha256
    except BaseException:
        if part.exists() and not part.stat().st_size:
            part.unlink()
        raise
    if not whole:
        part.unlink()
        raise Damaged(f"The hub's copy of {wanted.name} is damaged: its SHA-256 does not match.")
    part.replace(target)
