"""Group quantization on the CPU, step for step as in csrc/common/fp8.cuh."""

import torch
from torch import Tensor
from torch.nn.functional import pad, silu

from ..meta.quantization import LARGEST_CODES, padded_tokens
from ..meta.registry import on_cpu


def quantize_groups(
    groups: Tensor, dtype: torch.dtype, ue8m0: bool = False, eps: float = 1e-10
) -> tuple[Tensor, Tensor]:
    """float32 [..., group_size] to its codes, and float32 scales [...]."""
    top = LARGEST_CODES[dtype]
    largest = groups.abs().amax(-1)
    scales = largest.clamp(min=eps) / torch.full_like(largest, top)  # by a number, it could become a product
    if ue8m0:
        scales = (scales.view(torch.int32) + 0x7FFFFF & 0x7F800000).view(torch.float32)
    sound = largest.isfinite()
    scales = torch.where(sound, scales, torch.nan)
    values = (groups * scales.reciprocal()[..., None]).clamp(-top, top)
    if dtype == torch.int8:
        return torch.where(sound[..., None], values.round(), 0).to(dtype), scales
    return torch.where(sound[..., None], values, torch.nan).to(dtype), scales


@on_cpu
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
    out_codes, out_scales = out
    if not out_codes.numel():
        return
    if silu_mul:
        gate, up = x.chunk(2, -1)
        x = silu(gate) * up
    packed, tokens = scale_layout.startswith("packed"), x.shape[-2]
    codes, scales = quantize_groups(x.float().unflatten(-1, (-1, group_size)), out_codes.dtype, ue8m0 or packed, eps)
    codes = codes.view(torch.uint8).flatten(-2)
    if masked_m is not None:
        dead = torch.arange(tokens, device=x.device) >= masked_m[:, None]
        codes[dead], scales[dead] = 0, 0
    out_codes.view(torch.uint8).copy_(codes)

    if packed:
        exponents = pad((scales.view(torch.int32) >> 23).to(torch.uint8), (0, -scales.shape[-1] % 4))
        scales = exponents.flatten().view(torch.int32).view(out_scales.shape)
    scales = pad(scales, (0, 0, 0, padded_tokens(tokens, scale_layout) - tokens), value=int(ue8m0 and not packed))
    out_scales.as_strided(scales.shape, out_scales.stride()).copy_(scales)
