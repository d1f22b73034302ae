"""The loss of each trained token, and its gradient: the fast path, the plain one, and the check between."""
