"""A config's record of the packed layers that became floats: an adapter was merged in, or they were dequantized.

After a fine-tune such weights lie next to their old codes, so rounding them to the nearest of as many bits erases most
of it. So does a wider grid that has all the points of the old one. Any other has old points halfway between its own,
where the sign of a small update decides a whole step, and so multiplies it. Rounding at random keeps the update on
average, and only in int8 is its added noise small.
"""

from collections.abc import Mapping
from typing import Any

import torch

from .._weights.weight import QuantizedWeight

MERGED_KEY = "torch_marlin_merged"
SAFE_FORMAT = "int8"


def _kind(name: str) -> str:
    """The last word of a module's name, which is the same in each class that loads the checkpoint."""
    return name.rpartition(".")[2]


def merged_formats(model: Any) -> dict[str, list[str]]:
    """The formats that each kind of layer had."""
    return getattr(getattr(model, "config", None), MERGED_KEY, None) or {}


def former_formats(model: Any, name: str) -> list[str]:
    return merged_formats(model).get(_kind(name), [])


def record_widening(model: Any, layers: Mapping[str, torch.nn.Module]) -> None:
    """layers: the packed ones that become floats, by name. A part of the model may be loaded or packed alone."""
    record = dict(merged_formats(model))
    for name, layer in layers.items():
        own = (part.format for part in layer.modules() if isinstance(part, QuantizedWeight))
        record[_kind(name)] = sorted({*record.get(_kind(name), ()), *own})
    for part in model.modules():
        if record and hasattr(part, "base_model_prefix"):
            setattr(part.config, MERGED_KEY, dict(record))


def check_fine_tune_survives(model: Any, name: str, format: str) -> None:
    if format != SAFE_FORMAT and (former := former_formats(model, name)):
        raise ValueError(
            f"format: must be {SAFE_FORMAT!r} for {name}, whose {former[0]} weights were dequantized or had an adapter "
            f"merged in, got {format!r}, which can erase or distort a fine-tune. Apply the fine-tune to the original "
            f"float model and quantize that. If there is none, or to round these weights anyway, set {MERGED_KEY} to "
            "None in model.config or in the call to from_pretrained, or to null in config.json"
        )
