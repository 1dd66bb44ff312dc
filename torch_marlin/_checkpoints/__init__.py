"""Checkpoint files and their quantization formats. Nothing here knows a model or a tile."""
