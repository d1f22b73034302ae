"""The hub's own copy of `nodeagent`, as the zip file that machines download."""

import hashlib
import io
import zipfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import nodeagent


@dataclass(frozen=True)
class Bundle:
    data: bytes
    sha256: str


@cache
def current() -> Bundle:
    package, buffer = Path(nodeagent.__file__).parent, io.BytesIO()
    # Stored, with fixed dates, so that the hash changes only when the code does.
    with zipfile.ZipFile(buffer, "w") as archive:
        for path in sorted([*package.rglob("*.py"), package / "requirements.txt"]):
            archive.writestr(zipfile.ZipInfo(path.relative_to(package.parent).as_posix()), path.read_bytes())
    return Bundle(buffer.getvalue(), hashlib.sha256(buffer.getvalue()).hexdigest())
