"""A student's configuration as GGUF metadata. A setting that llama.cpp would ignore is refused."""

import math
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from transformers import AutoConfig

from nodeagent.engine.export.families import GEMMA3, GPT2, Family
from nodeagent.engine.export.updates import INSTEAD
from nodeagent.engine.export.writing import Tensor
from nodeagent.protocol.errors import Refusal

GEMMA_PERIOD = 6
GEMMA_27B_LAYERS = 62
OWN_PATTERN = (
    "Ollama takes every sixth layer of a Gemma 3 to see the whole context. This student's pattern "
    "is another, so run the file in llama.cpp instead."
)


def read(folder: Path) -> Any:
    """Through transformers, which fills in defaults and knows each of the ways to spell RoPE's settings."""
    return AutoConfig.from_pretrained(folder, trust_remote_code=False).get_text_config()


def context_length(config: Any) -> int:
    """llama.cpp slides only Gemma's window, so another family is right only as far as its window reaches."""
    window = None if config.model_type == "gemma3_text" else getattr(config, "sliding_window", None)
    return min(config.max_position_embeddings, window or config.max_position_embeddings)


def refusal(setting: str, value: object) -> Refusal:
    return Refusal(f"The student has {setting} = {value}, which GGUF cannot carry. {INSTEAD}")


def describe(writer: gguf.GGUFWriter, family: Family, config: Any) -> list[Tensor]:
    """Returns the tensors that come of the settings."""
    for setting, allowed in family.assumed.items():
        if (value := getattr(config, setting, allowed[0])) not in allowed:
            raise refusal(setting, value)
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(context_length(config))
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    if family is GPT2:
        writer.add_feed_forward_length(config.n_inner or 4 * config.hidden_size)
        writer.add_layer_norm_eps(config.layer_norm_epsilon)
        return []
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_key_length(head_size)
    writer.add_value_length(head_size)
    writer.add_rope_dimension_count(head_size)
    if family is GEMMA3:
        describe_gemma(writer, config)
        return describe_rope(writer, config.rope_parameters["full_attention"], head_size)
    return describe_rope(writer, config.rope_parameters, head_size)


def describe_gemma(writer: gguf.GGUFWriter, config: Any) -> None:
    is_27b = config.num_hidden_layers == GEMMA_27B_LAYERS  # which llama.cpp knows by its depth
    if config.query_pre_attn_scalar != (
        config.hidden_size // config.num_attention_heads if is_27b else config.head_dim
    ):
        raise refusal("query_pre_attn_scalar", config.query_pre_attn_scalar)
    local = config.rope_parameters["sliding_attention"]
    if local["rope_type"] != "default":
        raise refusal("rope_type", f"{local['rope_type']} in its sliding layers")
    writer.add_sliding_window(config.sliding_window)
    writer.add_rope_freq_base_swa(local["rope_theta"])
    writer.add_float32("gemma3.rope.local.freq_base", local["rope_theta"])  # Ollama's key for the same
    if (period := gemma_period(config)) != GEMMA_PERIOD:
        writer.add_sliding_window_pattern(period)
    if config.final_logit_softcapping:
        writer.add_final_logit_softcapping(config.final_logit_softcapping)


def gemma_period(config: Any) -> int:
    """Every so many layers, one attends to the whole context."""
    full = [kind == "full_attention" for kind in config.layer_types]
    period = full.index(True) + 1 if any(full) else max(GEMMA_PERIOD, len(full) + 1)
    if full != [(layer + 1) % period == 0 for layer in range(len(full))]:
        raise refusal("layer_types", config.layer_types)
    return period


def describe_rope(writer: gguf.GGUFWriter, rope: dict[str, Any], head_size: int) -> list[Tensor]:
    writer.add_rope_freq_base(rope["rope_theta"])
    kind = rope["rope_type"]
    if kind == "llama3" and writer.arch == "llama":
        return [Tensor.of("rope_freqs.weight", llama3_divisors(rope, head_size))]
    if kind not in ("default", "linear", "yarn"):
        raise refusal("rope_type", kind)
    for setting in rope.keys() - {
        "rope_type",
        "type",
        "rope_theta",
        "factor",
        "original_max_position_embeddings",
    }:
        if kind != "default" and rope[setting] is not None:
            raise refusal(setting, rope[setting])
    if kind != "default":
        writer.add_rope_scaling_type(gguf.RopeScalingType(kind))
        writer.add_rope_scaling_factor(rope["factor"])
    if kind == "yarn":
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    return []


def llama3_divisors(rope: dict[str, Any], head_size: int) -> np.ndarray:
    """Llama 3 slows the frequencies that turn few times in its first context, and blends in those between."""
    frequencies = rope["rope_theta"] ** -(np.arange(0, head_size, 2) / head_size)
    turns = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
    slowed = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [1 / rope["factor"], 1])
    return (1 / slowed).astype(np.float32)


def notes(config: Any) -> list[str]:
    if config.model_type == "gemma3_text":
        return [] if gemma_period(config) == GEMMA_PERIOD else [OWN_PATTERN]
    if (length := context_length(config)) < config.max_position_embeddings:
        return [f"llama.cpp does not slide this student's window, so the context is {length:,} tokens."]
    return []
