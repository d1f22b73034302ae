"""Tokens and join codes: how they are made, stored and kept out of logs."""

import hashlib
import logging
import re
import secrets

# By prefix: rht an API token, rha an app's, rhm a machine's, rhj a join code, rhi an invitation.
SECRET = re.compile(r"\b(rh[tamji]_|sesame=|setup/)[\w:.-]{16,}")


def make(prefix: str, bits: int = 256) -> str:
    return f"{prefix}_{secrets.token_hex(bits // 8)}"


def digest(secret: str) -> str:
    """A fast hash is enough: these are random, so there is nothing to guess from."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def mask(text: str) -> str:
    return SECRET.sub(r"\1…", text)


class MaskingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return mask(super().format(record))
