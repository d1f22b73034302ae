"""The embedded hub: Daphne, the channel layer and Celery in one process."""
