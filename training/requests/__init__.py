"""The requests that a project keeps: storing and finding them, feedback, and datasets made of them."""
