"""An `exam` job: a sitting's questions, and how a model answers them."""
