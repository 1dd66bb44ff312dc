"""Round-to-nearest quantization into each format."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from .formats import (
    E2M1_MAGNITUDES,
    E4M3_MAX,
    FP8_BLOCK,
    PER_CHANNEL,
    SCALE_DTYPES,
    Format,
    ceil_div,
    group_count,
    scale_values,
)
from .plain import Plain
from .tiling import chunks


def scale_dtype(format: Format, weight_dtype: torch.dtype) -> torch.dtype:
    if format.is_integer:
        return torch.float16 if weight_dtype == torch.float16 else torch.bfloat16
    return SCALE_DTYPES[format.scale_type or "float32"]


def round_to_nearest(weight: Tensor, format: Format, group_size: int, symmetric: bool, gated: bool) -> Plain:
    """weight: [E, N, K]. If `gated`, the two halves of the rows are quantized as two matrices."""
    experts, rows, columns = weight.shape
    matrices = weight.reshape(experts * (1 + gated), rows // (1 + gated), columns)
    count, height, _ = matrices.shape
    groups = group_count(columns, group_size)
    width = columns if group_size == PER_CHANNEL else group_size
    codes = torch.empty_like(matrices, dtype=torch.uint8, memory_format=torch.contiguous_format)
    scales = weight.new_empty(count, height, groups, dtype=scale_dtype(format, weight.dtype))
    zeros = None if symmetric else torch.empty_like(scales, dtype=torch.uint8)
    global_scale = None
    if format.name == "nvfp4":
        low, high = matrices.flatten(1).aminmax(dim=1)
        # As a reciprocal it survives compressed-tensors, which stores its reciprocal, bit for bit.
        global_scale = (
            E2M1_MAGNITUDES[-1] * E4M3_MAX / torch.maximum(-low, high).float().clamp(min=2.0**-100)
        ).reciprocal()

    for blocks in chunks(ceil_div(height, FP8_BLOCK), max(1, count) * FP8_BLOCK * columns, weight.device):
        part = slice(blocks.start * FP8_BLOCK, blocks.stop * FP8_BLOCK)
        values = matrices[:, part].to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        if groups * width != columns:
            values = pad(values, (0, groups * width - columns))
        values = values.unflatten(-1, (groups, width))
        if format.is_integer:
            rounded, scales[:, part], part_zeros = _round_integers(values, format.bits, symmetric, scales.dtype)
            if zeros is not None:
                zeros[:, part] = part_zeros
        else:
            scales[:, part], steps = _float_scales(values.abs().amax(-1), format, group_size, global_scale)
            rounded = _round_floats(_in_steps(values, steps), format)
        codes[:, part] = rounded.flatten(2)[..., :columns]

    plain = Plain(format, group_size, codes, scales, zeros, None, _by_row(global_scale, height))
    return plain.map(lambda tensor: tensor.reshape(experts, rows, *tensor.shape[2:]))


def _by_row(by_matrix: Tensor | None, rows: int) -> Tensor | None:
    return None if by_matrix is None else by_matrix[:, None].expand(-1, rows)


def _in_steps(values: Tensor, steps: Tensor) -> Tensor:
    return values.div_(torch.where(steps == 0, 1.0, steps)[..., None])


def _round_integers(values: Tensor, bits: int, symmetric: bool, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    top = 2**bits - 1
    low, high = values.amin(-1).clamp(max=0), values.amax(-1).clamp(min=0)
    scales = (torch.maximum(-low, high) / (top / 2) if symmetric else (high - low) / top).to(dtype)
    steps = scales.float()
    zeros = torch.full_like(low, 2 ** (bits - 1)) if symmetric else (-low / steps).nan_to_num(0).round().clamp(0, top)
    return _in_steps(values, steps).round_().add_(zeros[..., None]).clamp_(0, top), scales, zeros


def _float_scales(
    largest: Tensor, format: Format, group_size: int, global_scale: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Scales as stored, and as float32 steps, for groups of the given largest magnitudes."""
    exact = largest / (E4M3_MAX if format.code == "e4m3" else E2M1_MAGNITUDES[-1])
    if global_scale is not None:
        scales = (exact / global_scale[:, None, None]).clamp(max=E4M3_MAX).to(torch.float8_e4m3fn)
        return scales, scales.float() * global_scale[:, None, None]
    if format.scale_type == "e8m0":  # the next power of two up, so that nothing is clipped
        bits = exact.view(torch.int32) & 0x7FFFFFFF
        scales = ((bits >> 23) + (bits & 0x7FFFFF != 0)).clamp(max=255).to(torch.uint8)
        return scales, scale_values(scales)
    if group_size != PER_CHANNEL:
        rows = exact.shape[1]
        blocks = pad(exact, (0, 0, 0, -rows % FP8_BLOCK)).unflatten(1, (-1, FP8_BLOCK)).amax(2)
        exact = blocks.repeat_interleave(FP8_BLOCK, 1)[:, :rows]
    return exact, exact


def _round_floats(values: Tensor, format: Format) -> Tensor:
    if format.code == "e4m3":
        return values.clamp_(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn).view(torch.uint8)
    # E2M1's steps are 0.5 below 2, 1 below 4, then 2. Rounding the code sends ties to even codes.
    sign = values.signbit().to(torch.uint8) << 3
    size = values.abs_()
    code = torch.minimum(torch.minimum(size * 2, size + 2), size / 2 + 4)
    return code.round_().clamp_(max=7).to(torch.uint8) | sign
