"""The life of a round, from its options to its adapter."""
