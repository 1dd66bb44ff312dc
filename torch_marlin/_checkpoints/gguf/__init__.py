"""GGUF files, through the `gguf` package: the container, and the codes of its tensors."""
