"""Chat with a project's models: the playground, and the OpenAI-compatible API behind it."""
