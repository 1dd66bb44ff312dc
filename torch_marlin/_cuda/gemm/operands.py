"""What both products take: their settings, and the structs for their operands and output."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from ..._runtime.chain import Chain
from ..._runtime.params import I64, U32, FloatType, Reads, Writes, float_type
from ..._weights.formats import FP8_BLOCK, ceil_div
from ..._weights.layout import TILE_K, Layout
from ..tensors import check_start


class FormatSettings(NamedTuple):
    """See `Format` in csrc/formats/layout.cuh."""

    code: str
    scale: str
    group: int
    has_zeros: bool
    has_minima: bool
    multiplied: int
    multiplier_bits: int
    dtype: torch.dtype
    fp8: bool
    folded: bool

    @staticmethod
    def of(layout: Layout, dtype: torch.dtype, activation_format: str | None = None) -> "FormatSettings":
        return FormatSettings(
            code=layout.format.code.name,
            scale=layout.scale_type.name if layout.scale_bytes else "none",
            group=layout.scale_group if layout.scale_bytes else TILE_K,
            has_zeros=layout.has_zeros,
            has_minima=layout.format.has_minima,
            multiplied=layout.multiplied_groups,
            multiplier_bits=layout.format.multiplier_bits,
            dtype=dtype,
            fp8=activation_format is not None,
            folded=activation_format == "fp8_token",
        )


class EpilogueSettings(NamedTuple):
    """See csrc/gemm/epilogue.cuh."""

    dtype: torch.dtype
    activation: str = "none"
    gain: str = "none"
    destination: str = "rows"


class WeightsParams(NamedTuple):
    data: Reads = None
    expert_bytes: I64 = 0
    scales_offset: I64 = 0
    zeros_offset: I64 = 0
    row_scales_offset: I64 = 0
    bias: Reads = None
    bias_type: FloatType = 0
    rows: int = 0
    k_tiles: int = 0


class JoinedParams(NamedTuple):
    weights: WeightsParams = WeightsParams()
    output: Writes = None
    first_block: int = (1 << 31) - 1


class CacheParams(NamedTuple):
    slot_of: Reads = None
    slots: Reads = None


class TokensParams(NamedTuple):
    data: Reads
    scales: Reads
    row_bytes: U32
    valid_bytes: int


class OutputParams(NamedTuple):
    data: Writes
    width: int
    alpha: float
    limit: float
    scales: Writes


class Weights:
    """One call's packed weights, and their bias."""

    cache = CacheParams()  # where some of the experts lie instead

    def __init__(self, name: str, packed: Tensor, layout: Layout, bias: Tensor | None) -> None:
        check_start(name, packed)
        self.packed, self.layout = packed, layout
        self.bias = None if bias is None else bias.contiguous()

    def section(self, name: str) -> int:
        """Its address in the first expert."""
        return self.packed.data_ptr() + self.layout.sections[name].start

    @functools.cached_property
    def params(self) -> WeightsParams:
        layout, sections = self.layout, self.layout.sections
        return WeightsParams(
            data=self.packed,
            expert_bytes=layout.expert_bytes,
            scales_offset=sections["scales"].start,
            zeros_offset=sections["zeros"].start,
            row_scales_offset=sections["row_scales"].start,
            bias=self.bias,
            bias_type=float_type(self.bias),
            rows=layout.rows,
            k_tiles=layout.k_tiles,
        )


class Tokens(NamedTuple):
    """Rows of 16-bit floats, or of FP8 codes with their scales."""

    values: Tensor
    scales: Tensor | None = None

    @staticmethod
    def empty_fp8(chain: Chain, like: Tensor, rows: int, columns: int) -> "Tokens":
        groups = ceil_div(columns, FP8_BLOCK)
        codes = chain.empty(like, rows, groups * FP8_BLOCK, dtype=torch.uint8)
        return Tokens(codes, chain.empty(like, rows, groups, dtype=torch.float32))

    def as_input(self) -> TokensParams:
        values, size = self.values, self.values.itemsize
        return TokensParams(values, self.scales, row_bytes=values.stride(0) * size, valid_bytes=values.shape[1] * size)

    def as_output(self, alpha: float = 0.0, limit: float = 0.0) -> OutputParams:
        return OutputParams(self.values, width=self.values.shape[-1], alpha=alpha, limit=limit, scales=self.scales)
