"""The hub's own copy of `nodeagent`: a zip file for machines, and a wheel for owners' own scripts."""

import hashlib
import io
import zipfile
from base64 import urlsafe_b64encode
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import nodeagent

# The version never moves, so that a line in a notebook outlasts an upgrade of the hub.
WHEEL_NAME = "roundhouse_nodeagent-1-py3-none-any.whl"
INFO = "roundhouse_nodeagent-1.dist-info"
METADATA = b"""\
Metadata-Version: 2.1
Name: roundhouse-nodeagent
Version: 1
Summary: Makes a transformers training script a round on a Roundhouse hub
Requires-Python: >=3.11
Requires-Dist: httpx>=0.27
Requires-Dist: pydantic>=2.7
"""
WHEEL = b"Wheel-Version: 1.0\nGenerator: roundhouse\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


@dataclass(frozen=True)
class Bundle:
    data: bytes
    sha256: str


@cache
def current() -> Bundle:
    data = zipped(sources(), zipfile.ZIP_STORED)  # so that the hash changes only when the code does
    return Bundle(data, hashlib.sha256(data).hexdigest())


@cache
def wheel() -> bytes:
    files = sources() | {f"{INFO}/METADATA": METADATA, f"{INFO}/WHEEL": WHEEL}
    record = "".join(f"{name},sha256={checksum(data)},{len(data)}\n" for name, data in files.items())
    return zipped(files | {f"{INFO}/RECORD": f"{record}{INFO}/RECORD,,\n".encode()}, zipfile.ZIP_DEFLATED)


def sources() -> dict[str, bytes]:
    package = Path(nodeagent.__file__).parent
    paths = sorted([*package.rglob("*.py"), package / "requirements.txt"])
    return {path.relative_to(package.parent).as_posix(): path.read_bytes() for path in paths}


def checksum(data: bytes) -> str:
    return urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")


def zipped(files: dict[str, bytes], compression: int) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, data in files.items():
            archive.writestr(zipfile.ZipInfo(name), data, compression)  # with a fixed date
    return buffer.getvalue()
