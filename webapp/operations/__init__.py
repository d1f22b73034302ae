"""Keeping a hub alive: its health check, backups and restores."""
