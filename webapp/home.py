"""The hub's data folder, and the secret key in it."""

import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path

from nodeagent.protocol.folder import sync

KEY_VARIABLE = "ROUNDHOUSE_SECRET_KEY"


def prepare() -> Path:
    home = Path(os.environ.get("ROUNDHOUSE_HOME") or "~/.roundhouse/hub").expanduser().resolve()
    home.mkdir(mode=0o700, parents=True, exist_ok=True)
    return home


def secret_key(home: Path) -> str:
    path = home / "secret-key"
    if not path.exists():
        with tempfile.NamedTemporaryFile("w", dir=home) as file, suppress(FileExistsError):
            file.write(secrets.token_urlsafe(48))
            file.flush()
            os.fsync(file.fileno())
            os.link(file.name, path)  # of two processes that start together, one wins and both read its key
    return path.read_text()


def replace_secret_key(home: Path, key: str) -> None:
    with tempfile.NamedTemporaryFile("w", dir=home, delete=False) as file:
        file.write(key)
    sync(Path(file.name))
    Path(file.name).replace(home / "secret-key")
