"""How large and how deep a dataset may be, and the refusal that names each limit."""

import os
from dataclasses import dataclass, fields

from nodeagent.protocol.errors import Refusal


@dataclass(frozen=True)
class Limits:
    dataset_bytes: int = 1 << 30
    row_bytes: int = 4 << 20
    nesting: int = 64

    @classmethod
    def from_env(cls) -> "Limits":
        values = {}
        for field in fields(cls):
            variable = f"ROUNDHOUSE_MAX_{field.name.upper()}"
            if text := os.environ.get(variable, "").strip():
                if not text.isdecimal() or int(text) == 0:
                    raise Refusal(f"{variable} must be a whole number above zero, not {text!r}.")
                values[field.name] = int(text)
        return cls(**values)

    def check_dataset(self, size: int, unpacked: bool = False) -> None:
        if size > self.dataset_bytes:
            raise Refusal(
                f"The dataset{', once decompressed,' if unpacked else ''} is larger than the limit of "
                f"{_size(self.dataset_bytes)} (ROUNDHOUSE_MAX_DATASET_BYTES). Use a part of it.",
                413,
            )

    def check_row(self, text: str, line: int) -> None:
        # A character is at most four bytes, so nearly every row passes without being encoded.
        if len(text) * 4 > self.row_bytes and len(text.encode(errors="replace")) > self.row_bytes:
            raise self.row_too_large(line)

    def row_too_large(self, line: int) -> Refusal:
        return Refusal(
            f"The row on line {line} is larger than the limit of {_size(self.row_bytes)} "
            "(ROUNDHOUSE_MAX_ROW_BYTES). Shorten it, split it or remove it.",
            413,
        )

    def too_deep(self, line: int) -> Refusal:
        return Refusal(
            f"The JSON on line {line} is nested deeper than the limit of {self.nesting} levels "
            "(ROUNDHOUSE_MAX_NESTING). Flatten that row or remove it."
        )


def _size(size: int) -> str:
    for unit, scale in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if size % scale == 0:
            return f"{size // scale} {unit}"
    return f"{size:,} bytes"
