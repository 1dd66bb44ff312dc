"""The weight formats, and the values of their codes."""

from dataclasses import dataclass

import torch
from torch import Tensor

PER_CHANNEL = -1
FP8_BLOCK = 128
E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
E4M3_MAX = 448.0


@dataclass(frozen=True)
class Format:
    name: str
    code: str  # as `Code` in csrc/weights.cuh
    bits: int
    group_sizes: tuple[int, ...]  # the usual one first
    scale_type: str | None = None  # None: any float type

    @property
    def is_integer(self) -> bool:
        return self.code.startswith("int")

    def group_size_for(self, group_size: int | None, columns: int) -> int:
        """`group_size`, or the usual one, after checking it against rows of `columns` weights."""
        if group_size is None:
            group_size = self.group_sizes[0]
        if not isinstance(group_size, int) or group_size not in self.group_sizes:
            raise ValueError(f"group_size: {self.name} takes one of {sorted(self.group_sizes)}, got {group_size!r}")
        if columns % group_size and self.name != "fp8":  # the last FP8 block may be short
            raise ValueError(f"group_size: must divide the weight's {columns} columns, got {group_size}")
        return group_size


FORMATS = {
    format.name: format
    for format in (
        Format("int4", "int4", 4, (128, 32, 64, PER_CHANNEL)),
        Format("int8", "int8", 8, (128, 32, 64, PER_CHANNEL)),
        Format("fp8", "e4m3", 8, (FP8_BLOCK, PER_CHANNEL)),
        Format("mxfp4", "e2m1", 4, (32,), "e8m0"),
        Format("nvfp4", "e2m1", 4, (16,), "e4m3"),
        Format("mxfp8", "e4m3", 8, (32,), "e8m0"),
    )
}

SCALE_DTYPES = {
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "float32": torch.float32,
    "e4m3": torch.float8_e4m3fn,
    "e8m0": torch.uint8,
}
SCALE_TYPES = {dtype: name for name, dtype in SCALE_DTYPES.items()}


def find_format(name: str) -> Format:
    if not isinstance(name, str) or name not in FORMATS:
        raise ValueError(f"format: must be one of {list(FORMATS)}, got {name!r}")
    return FORMATS[name]


def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


def in_units(elements: slice, unit: int) -> slice:
    """The groups, or the packed words, that hold a run of elements."""
    return slice(elements.start // unit, ceil_div(elements.stop, unit))


def group_count(columns: int, group_size: int) -> int:
    return 1 if group_size == PER_CHANNEL else ceil_div(columns, group_size)


def code_values(codes: Tensor, format: Format) -> Tensor:
    """uint8 codes as a fresh float32 tensor, integers still with their zero point."""
    if format.code == "e4m3":
        return codes.view(torch.float8_e4m3fn).float()
    if format.code == "e2m1":  # its bits, placed as those of a float16, read 2^-14 of its value
        wide = codes.to(torch.int16)
        return ((wide & 8) << 12 | (wide & 7) << 9).view(torch.float16).float().mul_(2.0**14)
    return codes.float()


def scale_values(scales: Tensor) -> Tensor:
    """Scales as float32; uint8 stands for E8M0."""
    return (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()
