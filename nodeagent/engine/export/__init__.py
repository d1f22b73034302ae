"""GGUF files, the Modelfile, and the exam that proves them. Nothing here imports torch."""
