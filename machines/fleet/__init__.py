"""Machines: how they join, what they run, and whether they are there."""
