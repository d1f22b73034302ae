"""Machines and the jobs that they run. This app knows nothing of what a job computes."""
