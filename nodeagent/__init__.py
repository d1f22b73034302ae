"""What runs on a machine. Nothing here imports Django, and only `engine` imports torch."""
