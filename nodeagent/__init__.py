"""What runs on a machine. Nothing here imports Django, and only `engine` and `outside` import torch."""
