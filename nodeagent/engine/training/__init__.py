"""A `train` job: its loop, its plan and its steps, on one device or several."""
