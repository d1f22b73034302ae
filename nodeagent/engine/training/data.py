"""A round's rows, for training or for validation, as token sequences."""

import json
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import accumulate
from pathlib import Path

import numpy as np

from nodeagent.engine.job import Job
from nodeagent.engine.tokens.examples import Encoder, TokenSequence
from nodeagent.engine.tokens.token_cache import tokenised
from nodeagent.protocol.rows import Example


class Data:
    def __init__(self, job: Job, path: Path, encoder: Encoder) -> None:
        self.path, self.encoder, self.examples = path, encoder, tokenised(job, path, encoder)

    def __len__(self) -> int:
        return len(self.examples)

    def sequences(self, indices: Iterable[int] | None = None) -> list[TokenSequence]:
        return [each for n in (range(len(self)) if indices is None else indices) for each in self.examples[n]]

    def rows(self, indices: Iterable[int] | None = None) -> Iterator[Example]:
        """Those that the examples were made of, where the encoder has `last_only`."""
        with self.path.open("rb") as file:
            for start in self._starts if indices is None else self._starts[list(indices)]:
                file.seek(start)
                yield json.loads(file.readline())

    @cached_property
    def _starts(self) -> np.ndarray:
        with self.path.open("rb") as file:
            return np.delete(
                np.fromiter(accumulate(map(len, file), initial=0), np.int64)[:-1], self.encoder.left_out
            )
