"""Unicode's compatibility form of a text, in linear time."""

import unicodedata
from itertools import pairwise

STRIDE, RUN = 256, 32


def compatible(text: str) -> str:
    """Python sorts a run of accents in quadratic time, so a run that no language has is taken in pieces."""
    if text.isascii():
        return text
    cuts = [at for at in range(STRIDE, len(text), STRIDE) if are_accents(text[at - RUN : at])]
    return "".join(
        unicodedata.normalize("NFKC", text[start:end]) for start, end in pairwise([0, *cuts, len(text)])
    )


def are_accents(text: str) -> bool:
    return all(map(unicodedata.combining, unicodedata.normalize("NFKD", text)))
