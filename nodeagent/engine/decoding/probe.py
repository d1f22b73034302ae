"""Decides whether the fast decoder may take a model: by its layers, and by a probe of its logits."""

from typing import Any

import torch
from transformers import DynamicCache

from nodeagent.engine import precision
from nodeagent.engine.decoding import attention
from nodeagent.engine.decoding.attention import Cache, Unsupported
from nodeagent.engine.decoding.fast import FastDecoder
from nodeagent.engine.decoding.passes import Feed
from nodeagent.engine.job import Ending, Job, ran_out
from nodeagent.engine.models import fetching, layers


def neighbours_matter(model: Any, reach: float) -> bool:
    """LongRoPE, which Phi uses, changes every row's frequencies once any row passes a length."""
    rope = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
    return rope.get("rope_type") == "longrope" and reach > rope["original_max_position_embeddings"]


def suits(job: Job, decoder: FastDecoder, ids: list[int], shared: int, reach: float) -> bool:
    """`ids` are a row to try it with, and `reach` the most tokens that any will have. It logs why not."""
    try:
        if reason := layers.objection(decoder.model):
            raise Unsupported(reason)
        if neighbours_matter(decoder.model, reach):
            raise Unsupported("its positions depend on the longest row of a batch")
        if ids:
            check(decoder, ids, min(shared, len(ids) - 2))
    except Exception as error:  # a model that is built another way may fail in any way
        if ran_out(error) or isinstance(error, Ending | OSError):
            raise
        reason = fetching.first_line(error) or type(error).__name__
        job.log(f"This student answers the plain way, which is slower, because {reason}.")
        return False
    return True


@torch.inference_mode()
def check(decoder: FastDecoder, ids: list[int], shared: int) -> None:
    """Raises unless the row, behind another and with a last step of its own, gets the logits that it gets
    alone from the model's own attention."""
    model, own = decoder.model, ids[shared:]
    with precision.autocast(model):
        tokens = torch.tensor([ids], device=model.device)
        expected = model(input_ids=tokens, logits_to_keep=2, use_cache=False).logits[0, -2:]
    with attention.installed(model):
        prefix = Cache(1, shared)
        if shared:
            list(decoder.logits(prefix, [Feed(0, ids[:shared], 0)]))
        cache = Cache(2, len(own), prefix if shared else None)
        found = list(decoder.logits(cache, [Feed(0, own[:-3:-1], 0), Feed(0, own[:-1], 1)]))
        cache.keep([1])
        found += decoder.logits(cache, [Feed(len(own) - 1, own[-1:], 1)])
    require_same(torch.cat(found), expected, precision.of(model))
    # An answer may run on beyond a window that no prompt reaches.
    windows = {getattr(each, "sliding_window", None) for each in DynamicCache(config=model.config).layers}
    if not windows <= set(cache.windows):
        raise Unsupported("its attention has windows of another kind")
    decoder.token_bytes = sum(layer[:, 0, :, 0].nbytes for layer in cache.layers)


def require_same(found: torch.Tensor, expected: torch.Tensor, dtype: torch.dtype) -> None:
    if found.shape != expected.shape:
        raise Unsupported("it gives other logits than it is asked for")
    found, expected = found.float(), expected.float()
    error = ((found - expected).std() / expected.std(-1).mean()).item()
    if error > (1e-3 if dtype == torch.float32 else 0.1):  # numbers that are not finite end the job later
        raise Unsupported(f"its logits would differ by {error:.1%}")
