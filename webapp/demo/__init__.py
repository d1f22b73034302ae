"""`roundhouse demo`."""
