"""Keeps tokenised data on the machine's disk, so that a later attempt or round need not tokenise it again."""

import fcntl
import hashlib
import json
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import tokenizers
import transformers

from nodeagent.engine.job import Job
from nodeagent.engine.tokens import rendering, token_file
from nodeagent.engine.tokens.examples import Encoder
from nodeagent.engine.tokens.token_file import Examples
from nodeagent.protocol import calls, rows
from nodeagent.protocol.errors import DISK_FULL, Refusal
from nodeagent.protocol.units import many

LIMIT_MIB = 4096
DISK_SHARE = 0.25  # of the room that the disk would have without the cache
KEEP_SECONDS = 7 * 86_400


def tokenised(job: Job, path: Path, encoder: Encoder) -> Examples:
    """The examples of the rows in `path`. Afterwards `encoder` has their counts, whoever tokenised them."""
    job.phase("Tokenising")
    # An engine that runs with no machine around it has only its job's folder.
    folder = Path(os.environ.get("ROUNDHOUSE_NODE_HOME") or job.folder.root).expanduser() / "tokens"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    kept = folder / f"{key(path, encoder)}.tokens"
    passing = job.folder.root / kept.name  # too large to keep: it serves this job's ranks, and goes with it
    with locked(kept, lambda: job.phase("Waiting for the token cache")):
        found = first_whole(kept, passing)
        if found is None:
            part = kept.with_suffix(".part")
            try:
                write_with_room(job, path, encoder, part)
                found = Examples(part)
                shutil.move(part, kept if part.stat().st_size <= allowance(folder) else passing)
            finally:
                part.unlink(missing_ok=True)
        elif len(found):
            job.log(f"Read {many(len(found), 'example')} from this machine's token cache.")
    prune(folder, allowance(folder))
    encoder.restore(found.counts)
    return found


def key(path: Path, encoder: Encoder) -> str:
    """Covers the code too, since the cache outlives an update of the agent or of its libraries."""
    code = [
        *sorted(Path(str(rendering.__file__)).parent.glob("*.py")),
        *(Path(str(each.__file__)) for each in (calls, rows)),
    ]
    parts = [
        *map(digest, [path, *code]),
        *encoder.renderer.fingerprint(),
        *(encoder.system, encoder.max_length, encoder.vocabulary, encoder.last_only),
        *(tokenizers.__version__, transformers.__version__),
    ]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def first_whole(*paths: Path) -> Examples | None:
    for path in paths:
        try:
            os.utime(path)
            return Examples(path)
        except FileNotFoundError:
            continue
        except token_file.Damaged:
            path.unlink(missing_ok=True)
    return None


def write_with_room(job: Job, path: Path, encoder: Encoder, part: Path) -> None:
    """On a full disk, the rest of the cache gives way."""
    size, blank = path.stat().st_size, json.dumps(encoder.counts())

    def write() -> None:
        encoder.restore(json.loads(blank))
        with path.open("rb") as file:
            made = encoder.examples(
                rows.load_lines(file), lambda: job.phase("Tokenising", file.tell(), size, "bytes")
            )
            token_file.write(part, made, encoder.counts)

    try:
        write()
    except OSError as error:
        if error.errno not in DISK_FULL or not prune(part.parent, 0):
            raise
        write()


@contextmanager
def locked(entry: Path, on_wait: Callable[[], None] | None = None) -> Iterator[None]:
    """Without `on_wait`, a lock that is taken raises BlockingIOError. Deleting a lock's file would race with
    taking it, so entries share 256 that stay."""
    with entry.with_name(f"{entry.name[:2]}.lock").open("a") as file:
        while True:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if not on_wait:
                    raise
                on_wait()
                time.sleep(0.05)
        yield


def entries(folder: Path) -> list[tuple[Path, os.stat_result]]:
    """The last used comes first."""
    found = []
    for path in folder.glob("*.tokens"):
        with suppress(FileNotFoundError):  # another engine has just pruned it
            found.append((path, path.stat()))
    return sorted(found, key=lambda entry: entry[1].st_mtime_ns, reverse=True)


def allowance(folder: Path) -> float:
    setting = os.environ.get("ROUNDHOUSE_TOKEN_CACHE_MIB") or str(LIMIT_MIB)
    if not setting.isdecimal():
        raise Refusal(f"This machine's ROUNDHOUSE_TOKEN_CACHE_MIB must be a whole number, not {setting!r}.")
    room = shutil.disk_usage(folder).free + sum(status.st_size for _, status in entries(folder))
    return min(int(setting) * 2**20, DISK_SHARE * room)


def prune(folder: Path, allowed: float) -> bool:
    """Deletes what a killed engine left, what is old, and the least recently used. Says whether it did."""
    deleted = False
    for part in folder.glob("*.part"):
        with suppress(BlockingIOError, FileNotFoundError), locked(part):
            part.unlink()
            deleted = True
    for path, status in entries(folder):
        allowed -= status.st_size
        if allowed < 0 or time.time() - status.st_mtime > KEEP_SECONDS:
            path.unlink(missing_ok=True)
            deleted = True
    return deleted
