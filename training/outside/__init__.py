"""Rounds that an owner's own script trains, and the hub only follows."""
