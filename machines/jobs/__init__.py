"""The life of a job: its moves, leases, events, checkpoints and placement."""
