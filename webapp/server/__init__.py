"""The hub's processes: Daphne, the channel layer and Celery, together or apart."""
