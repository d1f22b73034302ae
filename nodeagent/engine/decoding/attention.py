"""Attention for rows that go on from one prefix, whose keys and values exist once.

The model gets the rows' new tokens end to end, with no padding. Only here are they laid out by row.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from transformers import AttentionInterface

NAME = "roundhouse_decoding"
UNKNOWN_OPTIONS = ("s_aux", "position_bias", "head_mask")
GROWTH = 32


class Unsupported(Exception):
    pass


@dataclass
class Cache:
    """For each layer, keys and values stacked as [2, rows, heads, tokens, size]."""

    rows: int
    capacity: int
    prefix: "Cache | None" = None
    layers: list[torch.Tensor] = field(default_factory=list)
    windows: list[int | None] = field(default_factory=list)

    @property
    def shared(self) -> int:
        return self.prefix.capacity if self.prefix else 0

    @property
    def nbytes(self) -> int:
        return sum(layer.nbytes for layer in self.layers)

    def make_room(self, tokens: int) -> None:
        """For so many in each of its rows. If memory runs out halfway, the next call does the rest."""
        if tokens > self.capacity:
            self.capacity = tokens + GROWTH
        for index, layer in enumerate(self.layers):
            if layer.shape[1] < self.rows or layer.shape[3] < self.capacity:
                layer = layer[:, : self.rows]
                more = (0, 0, 0, self.capacity - layer.shape[3], 0, 0, 0, self.rows - layer.shape[1])
                self.layers[index] = functional.pad(layer, more)

    def copy_of(self, row: int, tokens: int) -> "Cache":
        """Of a row's first own tokens, on the same prefix."""
        return Cache(
            1, tokens, self.prefix, [each[:, row : row + 1, :, :tokens].clone() for each in self.layers]
        )

    def fill(self, row: int, source: "Cache", end: int) -> None:
        """Gives a row what the one row of `source` has between this cache's prefix and position `end`."""
        self.make_room(end - self.shared)
        if not self.layers:
            self.layers = [
                each.new_zeros(2, self.rows, each.shape[2], self.capacity, each.shape[4])
                for each in source.layers
            ]
        for part in filter(None, [source.prefix, source]):
            first, last = max(self.shared, part.shared), min(end, part.shared + part.capacity)
            for layer, theirs in zip(self.layers, part.layers, strict=True) if first < last else ():
                own = slice(first - self.shared, last - self.shared)
                layer[:, row, :, own] = theirs[:, 0, :, first - part.shared : last - part.shared]

    def keep(self, rows: list[int]) -> list[int]:
        """Drops all but `rows`. The last ones fill the gaps, so the rest need not move. Returns the order."""
        self.rows, kept = len(rows), set(rows)
        gaps = [row for row in range(self.rows) if row not in kept]
        moved = [row for row in rows if row >= self.rows]
        if gaps and self.layers:
            into, out_of = torch.tensor([gaps, moved], device=self.layers[0].device)
            for layer in self.layers:
                layer[:, into] = layer[:, out_of]
        filling = dict(zip(gaps, moved, strict=True))
        return [filling.get(row, row) for row in range(self.rows)]


class Pass:
    """One forward pass. From the cache's row `first` on, each row adds `counts` tokens after `starts`."""

    def __init__(
        self, cache: Cache, first: int, starts: list[int], counts: list[int], device: Any, mixed: bool = False
    ) -> None:
        self.mixed = mixed  # attention is then in fp32, in which a CPU's kernel is faster
        self.cache, self.rows, self.width = cache, slice(first, first + len(counts)), max(counts)
        self.end = max(start + count for start, count in zip(starts, counts, strict=True))
        cache.make_room(self.end)
        row = np.repeat(np.arange(len(counts)), counts)
        column = np.concatenate([np.arange(count) for count in counts])
        self._row, self._column = torch.from_numpy(np.stack([row, column])).to(device)
        self._slots = torch.tensor(starts, device=device)[:, None] + torch.arange(self.width, device=device)
        self._slot = self._slots[self._row, self._column]
        self.positions = cache.shared + self._slot
        self._masks: dict[object, torch.Tensor] = {}
        self._layer = 0

    def attend(
        self, query: torch.Tensor, new: torch.Tensor, scale: float, cap: float | None, window: int | None
    ) -> torch.Tensor:
        """`query` is [tokens, heads, size], as the result is, and `new` is [tokens, 2, key heads, size]."""
        own, prefix = self._store(new, window)
        _, rows, heads, _, size = own.shape
        # The query heads that share a key head become further queries of it.
        query = query.unflatten(1, (heads, -1))
        group = query.shape[2]
        padded = query.new_zeros(rows, heads, group, self.width, size)
        padded[self._row, :, :, self._column] = query
        mask = self._mask(window, group, torch.float32 if self.mixed else query.dtype)
        # With few queries to a row, copying the prefix for each would cost more than attending to it.
        if cap or (prefix is not None and rows > 1 and group * self.width < size):  # no kernel has a soft cap
            out = attend_in_place(padded.flatten(2, 3), prefix, own, mask, scale, cap)
        elif self.mixed:
            with torch.autocast("cpu", enabled=False):  # joining the prefix to these widens it too
                out = attend_to_copies(padded.flatten(2, 3).float(), prefix, own.float(), mask, scale)
        else:
            out = attend_to_copies(padded.flatten(2, 3), prefix, own, mask, scale)
        return out.unflatten(2, (group, self.width))[self._row, :, :, self._column].flatten(1, 2)

    def _store(self, new: torch.Tensor, window: int | None) -> tuple[torch.Tensor, torch.Tensor | None]:
        cache, layer = self.cache, self._layer
        self._layer += 1
        if layer == len(cache.layers):
            # Zeros, since a mask cannot hide a NaN.
            cache.layers.append(new.new_zeros(2, cache.rows, new.shape[2], cache.capacity, new.shape[3]))
            cache.windows.append(window)
        own = cache.layers[layer][:, self.rows, :, : self.end]
        own[:, self._row, :, self._slot] = new
        return own, cache.prefix.layers[layer] if cache.prefix else None

    def _mask(self, window: int | None, group: int, dtype: torch.dtype) -> torch.Tensor:
        if (key := (window, group, dtype)) not in self._masks:
            keys = torch.arange(-self.cache.shared, self.end, device=self._slots.device)
            queries = self._slots.clamp(max=self.end - 1).repeat(1, group)[:, None, :, None]
            hidden = keys > queries
            if window:
                hidden |= keys <= queries - window
            self._masks[key] = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)
        return self._masks[key]


def attend_to_copies(
    query: torch.Tensor, prefix: torch.Tensor | None, own: torch.Tensor, mask: torch.Tensor, scale: float
) -> torch.Tensor:
    keys, values = own if prefix is None else torch.cat([prefix.expand(-1, len(query), -1, -1, -1), own], 3)
    return functional.scaled_dot_product_attention(query, keys, values, mask, scale=scale)


def attend_in_place(
    query: torch.Tensor, prefix: Any, own: torch.Tensor, mask: torch.Tensor, scale: float, cap: float | None
) -> torch.Tensor:
    prefix = own[:, :1, :, :0] if prefix is None else prefix
    with torch.autocast(query.device.type, enabled=False):  # scores overflow in fp16
        scaled, (keys, values), own = query.float() * scale, prefix[:, 0].float(), own.float()
        scores = torch.cat([torch.einsum("rhqs,hks->rhqk", scaled, keys), scaled @ own[0].mT], -1)
        scores = scores.div_(cap).tanh_().mul_(cap) if cap else scores
        early, late = scores.add_(mask).softmax(-1).split([keys.shape[1], own.shape[3]], -1)
        return (torch.einsum("rhqk,hks->rhqs", early, values) + late @ own[1]).to(query.dtype)


@dataclass
class Passes:
    """One forward pass over several caches, whose new tokens lie end to end."""

    parts: Sequence[Pass]

    def attend(self, query: torch.Tensor, new: torch.Tensor, *how: Any) -> torch.Tensor:
        if len(self.parts) == 1:
            return self.parts[0].attend(query, new, *how)
        sizes = [len(part.positions) for part in self.parts]
        pieces = zip(self.parts, query.split(sizes), new.split(sizes), strict=True)
        return torch.cat([part.attend(own, added, *how) for part, own, added in pieces])


def attention(
    _module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    passes: Passes | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    own_ideas = attention_mask is not None or any(options.get(name) is not None for name in UNKNOWN_OPTIONS)
    if passes is None or own_ideas or key.shape != value.shape:
        raise Unsupported("its attention is of another kind")
    # Under autocast, rotary embeddings can leave queries and keys in fp32.
    new = torch.stack([key[0].to(value.dtype), value[0]]).permute(2, 0, 1, 3)
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    query = query[0].transpose(0, 1).to(value.dtype)
    return passes.attend(query, new, scale, softcap, sliding_window)[None], None


def install(model: Any) -> None:
    AttentionInterface.register(NAME, attention)
    model.set_attn_implementation(NAME)


@contextmanager
def installed(model: Any) -> Iterator[None]:
    before = model.config._attn_implementation
    install(model)
    try:
        yield
    finally:
        model.set_attn_implementation(before)
