"""The database backend of a hub on PostgreSQL."""
