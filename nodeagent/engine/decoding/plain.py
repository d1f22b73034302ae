"""Answers with transformers' own attention and caches, which serve any model."""

from collections.abc import Callable
from inspect import signature
from typing import Any

import torch
from transformers import DynamicCache, GenerationConfig

from nodeagent.engine import precision
from nodeagent.engine.decoding.passes import by_length
from nodeagent.engine.decoding.rows import Row, scores_of
from nodeagent.engine.losses.plain import token_losses
from nodeagent.engine.tokens.examples import TokenSequence

PROMPT_CHUNK = 256  # tokens; between two chunks, other answers go on and a request to stop is seen
AT_ONCE = 4


class PlainDecoder:
    """`run` takes rows as one batch through `generate`. Rows that join and leave cannot share one, so
    between `add` and `drop` each has a cache and a pass of its own."""

    def __init__(self, model: Any, pass_tokens: int, pulse: Callable[[], None], alone: bool = False) -> None:
        self.model, self.pass_tokens, self.pulse, self.alone = model, pass_tokens, pulse, alone
        self.caches: dict[Row, tuple[Any, int]] = {}  # each with how many tokens it holds

    def another(self) -> "PlainDecoder":
        return PlainDecoder(self.model, self.pass_tokens, self.pulse, self.alone)

    @property
    def rows(self) -> list[Row]:
        return list(self.caches)

    def has_room(self) -> bool:
        return len(self.caches) < AT_ONCE

    def add(self, row: Row) -> None:
        self.caches[row] = DynamicCache(config=self.model.config), 0

    def drop(self, rows: list[Row]) -> None:
        self.caches = {row: cache for row, cache in self.caches.items() if row not in rows}

    def forget(self) -> None:
        """A pass that failed has left some layers a token ahead, so every row begins again."""
        for row in self.rows:
            self.add(row)

    @torch.inference_mode()
    def step(self) -> None:
        model = self.model
        takes = signature(model.forward).parameters  # transformers 5.15 has the last two names
        name = next((each for each in ("cache", "cache_params") if each in takes), "past_key_values")
        for row, (cache, known) in list(self.caches.items()):
            if row.paused:
                continue
            unread = (row.prompt + row.ids)[known:]
            with precision.autocast(model):
                tokens = torch.tensor([unread[:PROMPT_CHUNK]], device=model.device)
                logits = model(input_ids=tokens, use_cache=True, logits_to_keep=1, **{name: cache}).logits
            self.caches[row] = cache, known + tokens.shape[1]
            if len(unread) <= PROMPT_CHUNK:
                row.take(scores_of(logits[:, -1])[0])
            if row.is_over:
                del self.caches[row]

    @torch.inference_mode()
    def run(self, rows: list[Row], shared: int | None = None) -> None:
        # Near the end of the context, a longer neighbour would take room that a row has when alone.
        for room in {row.room for row in rows} - {0}:
            self._generate([row for row in rows if row.room == room])
        scored = [(row, TokenSequence.of(row.prompt, row.reference)) for row in rows if row.reference]
        for batch in by_length(scored, lambda each: len(each[1]), 0 if self.alone else self.pass_tokens):
            losses = token_losses(self.model, [sequence for _, sequence in batch])
            for (row, _), loss in zip(
                batch, losses.split([len(row.reference) for row, _ in batch]), strict=True
            ):
                row.nats += loss.sum().item()
            self.pulse()

    def _generate(self, rows: list[Row]) -> None:
        device, width = self.model.device, max(len(row.prompt) for row in rows)

        def padded(lists: list[list[int]]) -> torch.Tensor:
            return torch.tensor([[0] * (width - len(each)) + each for each in lists], device=device)

        def choose(_: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
            """Leaves `generate` only the token that each row has chosen."""
            for row, scores in zip(rows, scores_of(logits), strict=True):
                if not row.is_over:
                    row.take(scores)
            chosen = torch.tensor([row.ids[-1:] or [0] for row in rows], device=device)
            return torch.full_like(logits, -torch.inf).scatter_(1, chosen, 0)

        def are_over(*_: Any, **__: Any) -> torch.Tensor:
            self.pulse()
            return torch.tensor([row.is_over for row in rows], device=device)

        # A student's own settings may sample, or penalise repeats.
        self.model.generation_config = GenerationConfig(do_sample=False, pad_token_id=0)
        with precision.autocast(self.model):
            self.model.generate(
                input_ids=padded([row.prompt for row in rows]),
                attention_mask=padded([[1] * len(row.prompt) for row in rows]),
                max_new_tokens=rows[0].room,
                stopping_criteria=[are_over],
                logits_processor=[choose],
            )
