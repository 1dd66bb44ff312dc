"""Quantizing activations."""

import torch
from torch import Tensor


def per_token_group_quant(
    x: Tensor,
    group_size: int = 128,
    *,
    dtype: torch.dtype = torch.float8_e4m3fn,
    scale_layout: str = "row",
    ue8m0: bool = False,
    eps: float = 1e-10,
    silu_mul: bool = False,
    masked_m: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Quantizes each run of `group_size` elements of x [..., T, H] to 8 bits. Returns (codes, scales).

    x: float32, float16 or bfloat16, with any strides. The codes are contiguous, and x is about codes * scale.
    group_size: 16, 32, 64, 128 or 256. dtype: float8_e4m3fn or int8.
    scale_layout: float32 [..., T, groups] in "row", "col" or "col_tma" order, or int32 words of four
        UE8M0 bytes, "packed" (column-major) or "packed_row". docs/fp8.md gives the strides and padding.
    ue8m0: round each scale up to a power of two. The packed layouts always do.
    eps: the least that a group's largest magnitude counts as.
    silu_mul: x is [..., T, 2H], and silu(first half) * second half is quantized.
    masked_m: integers [E] for x [E, T, H]. Rows from masked_m[e] on are not read, and give zero bits.

    A group with a NaN or an infinity gets a NaN scale (byte 255) and NaN codes (0 in int8).
    """
    return torch.ops.marlin.per_token_group_quant.default(
        x, group_size, dtype, scale_layout, ue8m0, eps, silu_mul, masked_m
    )
