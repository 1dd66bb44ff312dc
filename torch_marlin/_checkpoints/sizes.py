"""Refusing a config whose sizes are absurd, before anything is built from it."""

from pathlib import Path
from typing import Any

from ..meta.checks import MAX_EXPERTS

_MAX_WIDTH = 1 << 28


def check_sizes(raw: dict[str, Any], path: Path, max_layers: int) -> None:
    """Even on the meta device a model takes memory for each layer."""
    limits = {"layers": max_layers, "experts": MAX_EXPERTS} | dict.fromkeys(
        ("size", "dim", "heads", "rank"), _MAX_WIDTH
    )
    for key, value in raw.items():
        if isinstance(value, dict):
            check_sizes(value, path, max_layers)
        limit = _MAX_WIDTH if key == "max_window_layers" else limits.get(key.rpartition("_")[2])
        if limit is not None and isinstance(value, int | float) and not -1 <= value <= limit:
            raise ValueError(f"{path}: {key} must be at most {limit} and not negative, got {value}")
        if key in ("num_attention_heads", "num_key_value_heads", "hidden_size", "vocab_size") and value in (0, -1):
            raise ValueError(f"{path}: {key} must be at least 1, got {value}")
