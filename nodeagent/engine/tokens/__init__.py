"""From rows to token sequences, and the cache that keeps those."""
