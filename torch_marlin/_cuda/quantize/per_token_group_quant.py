"""`per_token_group_quant`."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..._runtime import driver
from ..._runtime.chain import Chain
from ..._runtime.params import I64, U32, Reads, Writes
from ..._runtime.spec import Order, Spec
from ..._runtime.target import Target, target_of
from ..._weights.formats import ceil_div
from ...meta.quantization import padded_tokens
from ...meta.registry import on_cuda
from ..tensors import aligned_rows, contiguous

_THREADS = 128


class GroupQuantParams(NamedTuple):
    x: Reads
    x_matrix_stride: I64
    x_row_stride: I64
    masked_m: Reads
    codes: Writes
    scales: Writes
    scale_matrix_stride: I64
    scale_row_stride: I64
    scale_group_stride: I64
    matrices: U32
    tokens: U32
    groups: U32
    padded_tokens: U32
    padded_groups: U32
    mask_is_64_bit: bool
    packed: bool
    ue8m0: bool
    eps: float


@dataclass(frozen=True)
class PerTokenGroupQuant(Spec):
    source = "quantize/per_token_group_quant.cu"
    params = GroupQuantParams

    input: torch.dtype
    group: int
    int8: bool
    silu_mul: bool

    @staticmethod
    def of(input: torch.dtype, group: int, dtype: torch.dtype, silu_mul: bool, target: Target) -> "PerTokenGroupQuant":
        if dtype != torch.int8:
            target.require_fp8("dtype")
        return PerTokenGroupQuant(input, group, dtype == torch.int8, silu_mul)

    @property
    def min_capability(self) -> int:
        return 80 if self.int8 else 89

    def order(self, params: GroupQuantParams) -> Order:
        return Order(releases_first=True)


@on_cuda
def per_token_group_quant(
    out: tuple[Tensor, Tensor],
    x: Tensor,
    group_size: int = 128,
    dtype: torch.dtype | None = None,
    scale_layout: str = "row",
    ue8m0: bool = False,
    eps: float = 1e-10,
    silu_mul: bool = False,
    masked_m: Tensor | None = None,
) -> None:
    (codes, scales), device_index = out, x.get_device()
    spec = PerTokenGroupQuant.of(x.dtype, group_size, codes.dtype, silu_mul, target_of(device_index))
    if not codes.numel():
        driver.kernel(spec, device_index)
        return
    x = aligned_rows(x.reshape(-1, *x.shape[-2:]))
    matrices, tokens, _ = x.shape
    packed = scale_layout.startswith("packed")
    rows, columns = padded_tokens(tokens, scale_layout), scales.shape[-1] * (4 if packed else 1)
    if (count := matrices * rows * columns) >= 1 << 31:
        raise ValueError(f"x: a call takes fewer than 2^31 groups, got {count}")
    params = GroupQuantParams(
        x=x,
        x_matrix_stride=x.stride(0),
        x_row_stride=x.stride(1),
        masked_m=contiguous(masked_m),
        codes=codes,
        scales=scales,
        scale_matrix_stride=rows * scales.shape[-1],
        scale_row_stride=scales.stride(-2),
        scale_group_stride=scales.stride(-1),
        matrices=matrices,
        tokens=tokens,
        groups=codes.shape[-1] // group_size,
        padded_tokens=rows,
        padded_groups=columns,
        mask_is_64_bit=masked_m is not None and masked_m.itemsize == 8,
        packed=packed,
        ue8m0=ue8m0 or packed,
        eps=eps,
    )
    Chain(device_index).launch(spec, params, (ceil_div(count * group_size // 16, _THREADS), 1, 1), (_THREADS, 1, 1))
