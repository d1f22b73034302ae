"""A `chat` job: it keeps a student loaded, and answers questions as they arrive."""

from nodeagent.engine.chat.serving import serve

__all__ = ["serve"]
