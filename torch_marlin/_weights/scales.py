"""The types of a group's scale. The kernels read it relative to a float32 scale of its row."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .codes import E4M3, check_range

_FLOAT_TOP = 14  # a row's largest float scale is stored in [2^14, 2^15)
_E8M0_TOP = 253  # 255 is NaN, and at 254 most codes overflow float32
_E4M3_UNIT = 256.0


def scale_values(scales: Tensor) -> Tensor:
    """Scales as float32; uint8 stands for E8M0."""
    return (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()


@dataclass(frozen=True)
class ScaleType:
    """Floats of 16 or 32 bits. Scales are [E, N, groups], and row scales and global scales [E, N, 1]."""

    name: str  # as `Scale` in csrc/formats/layout.cuh
    dtype: torch.dtype
    alias: torch.dtype | None = None  # another dtype for the same bytes

    def covering(self, exact: Tensor) -> Tensor:
        """The scales that stand for these float32 ones."""
        return exact.to(self.dtype)

    def check(self, scales: Tensor) -> None:
        """Floats are checked as they are split."""

    def split(self, scales: Tensor, global_scale: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """The relative scales, the row scales, and whether `join` will give the scales back."""
        # Clearing the mantissa of the row's largest scale leaves the power of two at or below it.
        largest = scales.float().abs().amax(-1, keepdim=True).clamp(min=2.0**-126)
        row_scales = (largest.view(torch.int32) & 0x7F800000).view(torch.float32)
        relative = (scales.float() / row_scales * 2.0**_FLOAT_TOP).to(self.dtype)
        return relative, row_scales, (self.join(relative, row_scales)[0] == scales).all()

    def join(self, relative: Tensor, row_scales: Tensor) -> tuple[Tensor, Tensor | None]:
        """The scales and the global scales."""
        return (relative.float() * 2.0**-_FLOAT_TOP * row_scales).to(self.dtype), None


class E8m0Scale(ScaleType):
    def covering(self, exact: Tensor) -> Tensor:
        bits = exact.view(torch.int32) & 0x7FFFFFFF  # the next power of two up, so that nothing is clipped
        return ((bits >> 23) + (bits & 0x7FFFFF != 0)).clamp(max=255).to(torch.uint8)

    def check(self, scales: Tensor) -> None:
        check_range("scales", scales, _E8M0_TOP)

    def split(self, scales: Tensor, global_scale: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        largest = scales.amax(-1, keepdim=True)
        return scales + (_E8M0_TOP - largest), scale_values(largest), (largest <= _E8M0_TOP).all()

    def join(self, relative: Tensor, row_scales: Tensor) -> tuple[Tensor, Tensor | None]:
        return relative - (_E8M0_TOP - (row_scales.view(torch.int32) >> 23)).to(torch.uint8), None


class E4m3Scale(ScaleType):
    """It is relative already, to a global scale."""

    def covering(self, exact: Tensor) -> Tensor:
        return exact.clamp(max=E4M3.largest).to(self.dtype)

    def split(self, scales: Tensor, global_scale: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        assert global_scale is not None
        relative, row_scales = scales.view(torch.uint8), global_scale * _E4M3_UNIT
        return relative, row_scales, ((relative & 0x7F) != 0x7F).all() & row_scales.isfinite().all()

    def join(self, relative: Tensor, row_scales: Tensor) -> tuple[Tensor, Tensor | None]:
        return relative, row_scales / _E4M3_UNIT


FLOAT16, BFLOAT16 = ScaleType("float16", torch.float16), ScaleType("bfloat16", torch.bfloat16)
FLOAT32 = ScaleType("float32", torch.float32)
E4M3_SCALE = E4m3Scale("e4m3", torch.float8_e4m3fn, alias=torch.uint8)
E8M0_SCALE = E8m0Scale("e8m0", torch.uint8, alias=torch.float8_e8m0fnu)
