"""Stored files: uploads in pieces, downloads by range, and what is kept."""
