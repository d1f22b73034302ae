"""Running out of memory: how to know it, and how to try again with less."""

import gc
from collections.abc import Callable
from typing import TypeVar

import torch

from nodeagent.engine.job import Ending
from nodeagent.protocol.messages import Result

T = TypeVar("T")
# Only CUDA's own allocator has an exception type for it.
WORDS = ("out of memory", "allocate memory", "CUBLAS_STATUS_ALLOC_FAILED", "Invalid buffer size")


def ran_out(error: BaseException) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(w in str(error) for w in WORDS)


def retrying(compute: Callable[[], T], economise: Callable[[], bool], last_word: str) -> T:
    """Repeats `compute` for as long as `economise` finds something to give up."""
    while True:
        try:
            return compute()
        except (RuntimeError, MemoryError) as error:
            if not ran_out(error):
                raise
        gc.collect()  # out here, the traceback no longer holds the activations
        torch.cuda.empty_cache()
        if torch.backends.mps.is_available():
            torch.mps.empty_cache()
        if not economise():
            raise Ending(Result(outcome="failed", cause="memory", detail=last_word))
