"""Computes what all the rows of a pass begin with, such as a system prompt, once and not for each row.

The rest of each row attends to that beginning's keys and values, and gradients flow back through them.
"""

from collections.abc import Iterable
from inspect import signature
from typing import Any

import numpy as np
import torch
from transformers import DynamicCache

from nodeagent.engine import devices
from nodeagent.engine.examples import Sequence

FAMILIES = {"llama", "qwen2", "qwen3", "gpt2"}  # those that the tests compare with the plain way
SHORTEST = 32
COPY_SHARE = 8  # a row's copy of the keys and values costs about an eighth of computing them


def length(model: Any, sequences: Iterable[Sequence]) -> int:
    """How many tokens to share. The one that predicts a row's first trained token stays the row's own."""
    rows = list(sequences)
    if (
        len(rows) < 2
        or model.config.model_type not in FAMILIES
        or any(DynamicCache(config=model.config).is_sliding)
    ):
        return 0
    most = min(int(row.trained.argmax()) for row in rows) - 1
    if most < SHORTEST:
        return 0
    beginnings = np.stack([row.ids[:most] for row in rows])
    differing = np.flatnonzero((beginnings != beginnings[0]).any(axis=0))
    shared = int(differing[0]) if len(differing) else most
    return shared if shared >= SHORTEST else 0


def cost(tokens: int, shared: int) -> int:
    """What a row counts for in a pass's budget."""
    return tokens - shared + shared // COPY_SHARE


def cached(model: Any, tokens: torch.Tensor, shared: int) -> dict[str, Any]:
    """The arguments with which the model goes on after the first `shared` of each row of `tokens`."""
    if not shared:
        return {}
    decoder, cache = model.get_decoder(), DynamicCache(config=model.config)
    name = "cache" if "cache" in signature(decoder.forward).parameters else "past_key_values"  # as in 5.15
    arguments = {name: cache, "use_cache": True}
    with devices.autocast(model.device, model.dtype):
        decoder(input_ids=tokens[:1, :shared], **arguments)
    cache.batch_repeat_interleave(len(tokens))
    return arguments
