"""How a model answers an exam: in which batches, the fast way, and the plain way to fall back on."""
