"""Launches the group quantization kernel."""

import functools

import torch
from torch import Tensor

from .._weights.formats import ceil_div
from ..meta.quantization import padded_tokens
from . import specs
from .arguments import aligned_rows, contiguous, pointer
from .driver import Kernel, kernel
from .target import target_of


@functools.cache
def _kernel(device_index: int, input_dtype: torch.dtype, group_size: int, dtype: torch.dtype, silu_mul: bool) -> Kernel:
    spec = specs.per_token_group_quant(input_dtype, group_size, dtype, silu_mul, target_of(device_index))
    return kernel(spec, device_index)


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
    codes, scales = out
    quantizer = _kernel(x.get_device(), x.dtype, group_size, codes.dtype, silu_mul)
    if not codes.numel():
        return
    x, masked_m = aligned_rows(x.reshape(-1, *x.shape[-2:])), contiguous(masked_m)
    packed = scale_layout.startswith("packed")
    (matrices, tokens, _), groups = x.shape, codes.shape[-1] // group_size
    rows, columns = padded_tokens(tokens, scale_layout), scales.shape[-1] * (4 if packed else 1)
    if (count := matrices * rows * columns) >= 1 << 31:
        raise ValueError(f"x: a call takes fewer than 2^31 groups, got {count}")
    threads = 128
    quantizer.launch(
        (ceil_div(count * group_size // 16, threads), 1, 1),
        (threads, 1, 1),
        0,
        *(x.data_ptr(), x.stride(0), x.stride(1), pointer(masked_m), codes.data_ptr(), scales.data_ptr()),
        *(rows * scales.shape[-1], *scales.stride()[-2:], matrices, tokens, groups, rows, columns),
        *(masked_m is not None and masked_m.itemsize == 8, packed, ue8m0 or packed, eps),
    )
