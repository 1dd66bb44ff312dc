"""Refusing a config whose numbers are absurd, before anything is built from it."""

import math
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
        if key == "head_dim" and value in (0, -1) and raw.get("qk_rope_head_dim") != 0:  # some store that width here
            raise ValueError(f"{path}: {key} must be at least 1, got {value}")


def check_arithmetic(raw: dict[str, Any], path: Path | str) -> None:
    """With these a model would run, and give zeros or NaN."""
    for key, value in raw.items():
        if isinstance(value, dict):
            check_arithmetic(value, path)
        if not isinstance(value, int | float) or not isinstance(key, str):
            continue
        is_rope_factor = key == "factor" and ("rope_type" in raw or "type" in raw)
        if (key == "rope_theta" or is_rope_factor) and not 0 < value < math.inf:
            raise ValueError(f"{path}: {key} must be positive and finite, got {value}")
        if key.endswith(("_eps", "_epsilon")) and not 0 <= value < math.inf:
            raise ValueError(f"{path}: {key} must be finite and not negative, got {value}")
        if key == "partial_rotary_factor" and not 0 <= value <= 1:
            raise ValueError(f"{path}: {key} must lie in 0..1, got {value}")
        if isinstance(value, float) and math.isnan(value):
            raise ValueError(f"{path}: {key} must be a number, got {value}")
