"""GGUF files made from a round's adapter, and the proof that they still answer well."""
