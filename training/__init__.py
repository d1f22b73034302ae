"""Projects, datasets, rounds and exams: what the hub knows about training."""
