"""A `chat` job: it keeps a student loaded, and answers the questions that arrive among its inputs."""

from nodeagent.engine.chat.serving import serve

__all__ = ["serve"]
