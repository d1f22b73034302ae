"""The probability that a model gave to its own answer."""

import math
from bisect import bisect_left

from nodeagent.engine.decoding.rows import Row
from nodeagent.engine.tokens.rendering import Renderer


def of(row: Row, renderer: Renderer) -> float:
    """Of all its tokens, the one that ends it included. Reasoning is left out: it could be worded in many
    ways, so even a sure answer's is unlikely."""
    close, first = renderer.habits.after_reasoning.strip(), 0
    if not renderer.habits.verbatim and close in renderer.decode(row.ids):
        first = bisect_left(range(len(row.ids)), True, key=lambda n: close in renderer.decode(row.ids[:n]))
    return math.exp(min(0, sum(row.chances[first:])))
