"""An uploaded file as bytes or text: decompressed, decoded and held to the limits."""

import codecs
import gzip
import io
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from functools import cached_property, partial
from pathlib import Path, PurePath
from typing import IO, cast

from .limits import Limits
from .records import Notes

BLOCK = 1 << 16
# Left open to every code page, a short Western file is taken for Icelandic or Hebrew.
ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")


def encoding_of(sample: bytes) -> str:
    import chardet

    found = chardet.detect(sample, include_encodings=ENCODINGS, compat_names=False)
    return codecs.lookup(found["encoding"] or "utf-8").name


class Source(ExitStack):
    def __init__(self, path: Path, name: str, limits: Limits, notes: Notes) -> None:
        super().__init__()
        self.limits, self.notes = limits, notes
        self.suffix = PurePath(name.lower().removesuffix(".gz")).suffix
        self._size = path.stat().st_size
        limits.check_dataset(self._size)
        self._file = self.enter_context(path.open("rb"))
        self.gzipped = self._file.peek(2).startswith(b"\x1f\x8b")
        self._bytes = cast(IO[bytes], gzip.GzipFile(fileobj=self._file) if self.gzipped else self._file)
        self.counted: float | None = None  # progress, from a container that does not read front to back

    @property
    def fraction(self) -> float:
        return self._file.tell() / max(self._size, 1) if self.counted is None else self.counted

    def magic(self) -> bytes:
        self._bytes.seek(0)
        return self._bytes.read(8)

    def check_unpacked_size(self) -> None:
        """Gzip's own record of the size wraps at 4 GiB and covers one member, so this measures it."""
        if self.gzipped:
            self.limits.check_dataset(self._bytes.seek(self.limits.dataset_bytes + 1), unpacked=True)

    def seekable(self) -> IO[bytes]:
        self._bytes.seek(0)
        self.counted = 0.0
        if not self.gzipped:
            return self._bytes
        unpacked = self.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        shutil.copyfileobj(self._bytes, unpacked)
        return unpacked

    def _telling_sample(self) -> bytes:
        """Plain ASCII says nothing of the encoding, and the first accent may come megabytes in.

        The sample ends with that line, so that one damaged byte after it cannot garble a whole UTF-8 file.
        """
        self._bytes.seek(0)
        while block := self._bytes.read(BLOCK) + self._bytes.readline(BLOCK):
            if block.startswith((codecs.BOM_LE, codecs.BOM_BE)) or b"\0" in block[:4]:
                return block
            if not block.isascii():
                return next(line for line in block.splitlines() if not line.isascii()) + b"\n"
        return b""

    @cached_property
    def _text(self) -> io.TextIOWrapper:
        encoding = encoding_of(self._telling_sample())
        if encoding == "cp1252":
            self.notes.add(
                "The file is not UTF-8, and was read as Windows-1252. "
                "If any letters look wrong, save it as UTF-8 and import it again."
            )
        elif not encoding.startswith("utf-8"):
            self.notes.add(f"The file was read as {encoding.upper()}.")
        # Undecodable bytes become lone surrogates, so that only the rows that hold them are left out.
        return self.enter_context(io.TextIOWrapper(self._bytes, encoding, errors="surrogateescape"))

    def text(self) -> io.TextIOWrapper:
        self._text.seek(0)
        return self._text

    @cached_property
    def head(self) -> str:
        return self.text().read(BLOCK)

    def lines(self) -> Iterator[tuple[int, str]]:
        for number, line in enumerate(iter(partial(self.text().readline, self.limits.row_bytes + 2), ""), 1):
            if len(line) * 4 > self.limits.row_bytes:
                self.limits.check_row(line.removesuffix("\n"), number)
            yield number, line.removeprefix("\ufeff")  # files joined by `cat` keep their byte-order marks
