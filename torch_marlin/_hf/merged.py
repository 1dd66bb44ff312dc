"""A config's record of the packed layers that became floats: an adapter was merged in, or they were dequantized.

After a fine-tune such weights lie next to their old codes, so rounding them to as many bits again erases most of it. A
grid of a bit or two more has all the points of the old one, and erases it too. A coarser one has old points halfway
between its own, where the sign of a small update decides a whole step, and so multiplies it.
"""

from collections.abc import Mapping
from typing import Any

from .._weights.formats import find_format

MERGED_KEY = "torch_marlin_merged"


def _kind(name: str) -> str:
    """The last word of a module's name, which is the same in each class that loads the checkpoint."""
    return name.rpartition(".")[2]


def merged_formats(model: Any) -> dict[str, list[str]]:
    """The formats that each kind of layer had."""
    return getattr(getattr(model, "config", None), MERGED_KEY, None) or {}


def record_widening(model: Any, formats: Mapping[str, set[str]]) -> None:
    """formats: by the name of each layer that has become floats."""
    record = dict(merged_formats(model))
    for name, own in formats.items():
        record[_kind(name)] = sorted({*record.get(_kind(name), ()), *own})
    if record:
        setattr(model.config, MERGED_KEY, record)


def _erasing_bits(old: str) -> range:
    format = find_format(old)
    if format.bits < 8:
        return range(2, 7)
    return range(8 if format.code.is_float else 2, 9)  # no grid of integers lines up with FP8's


def erases_fine_tune(model: Any, name: str, format: str) -> str | None:
    """The module's old format, if rounding it to `format` would."""
    olds = merged_formats(model).get(_kind(name), ())
    return next((old for old in olds if find_format(format).bits in _erasing_bits(old)), None)


def check_fine_tune_survives(model: Any, name: str, format: str) -> None:
    if old := erases_fine_tune(model, name, format):
        bits = " to ".join(map(str, sorted({_erasing_bits(old)[0], _erasing_bits(old)[-1]})))
        raise ValueError(
            f"format: must have other than {bits} bits for {name}, whose {old} weights were dequantized or had "
            f"an adapter merged in, got {format!r}, which can erase or distort a fine-tune. Apply the fine-tune to the "
            "original float model and quantize that. If there is none, or to round these weights anyway, set "
            f"{MERGED_KEY}=None in the config or in the call to from_pretrained"
        )
