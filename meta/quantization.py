"""Quantizing activations."""

import torch
from torch import Tensor

from .checks import FLOAT_DTYPES, ID_DTYPES, check_tensor
from .registry import op

GROUP_SIZES = (16, 32, 64, 128, 256)
SCALE_LAYOUTS = ("row", "col", "col_tma", "packed", "packed_row")
LARGEST_CODES = {torch.float8_e4m3fn: 448.0, torch.int8: 127.0}


def check_settings(group_size: int, dtype: torch.dtype, scale_layout: str, ue8m0: bool, eps: float) -> None:
    if group_size not in GROUP_SIZES:
        raise ValueError(f"group_size: must be one of {list(GROUP_SIZES)}, got {group_size}")
    if dtype not in LARGEST_CODES:
        raise ValueError(f"dtype: must be torch.float8_e4m3fn or torch.int8, got {dtype}")
    if scale_layout not in SCALE_LAYOUTS:
        raise ValueError(f"scale_layout: must be one of {list(SCALE_LAYOUTS)}, got {scale_layout!r}")
    if dtype == torch.int8 and (ue8m0 or scale_layout.startswith("packed")):
        raise ValueError(f"dtype: UE8M0 scales (ue8m0={ue8m0}, scale_layout={scale_layout!r}) need FP8, got {dtype}")
    if not 1e-30 <= eps <= 1e38:
        raise ValueError(f"eps: must lie in 1e-30..1e38, got {eps}")


def padded_tokens(tokens: int, scale_layout: str) -> int:
    """TMA reads columns of whole 16 bytes."""
    return (tokens + 3) // 4 * 4 if scale_layout in ("col_tma", "packed") else tokens


@op(
    "(Tensor x, int group_size=128, ScalarType? dtype=None, str scale_layout='row', bool ue8m0=False, float "
    "eps=1e-10, bool silu_mul=False, Tensor? masked_m=None) -> (Tensor, Tensor)"
)
def per_token_group_quant(
    x: Tensor,
    group_size: int = 128,
    dtype: torch.dtype | None = None,
    scale_layout: str = "row",
    ue8m0: bool = False,
    eps: float = 1e-10,
    silu_mul: bool = False,
    masked_m: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    dtype = dtype or torch.float8_e4m3fn
    check_settings(group_size, dtype, scale_layout, ue8m0, eps)
    check_tensor("x", x, FLOAT_DTYPES, (*x.shape[:-2], "tokens", "width"), x.device)
    *lead, tokens, width = x.shape
    if width % (group_size * (1 + silu_mul)):
        raise ValueError(f"x: last dimension must be a multiple of {group_size * (1 + silu_mul)}, got {width}")
    if masked_m is not None:
        check_tensor("x", x, FLOAT_DTYPES, ("experts", "tokens", "width"), x.device)
        check_tensor("masked_m", masked_m, ID_DTYPES, lead, x.device)
    width //= 1 + silu_mul
    packed = scale_layout.startswith("packed")
    columns = (width // group_size + 3) // 4 if packed else width // group_size
    scale_dtype = torch.int32 if packed else torch.float32
    if scale_layout.endswith("row"):
        scales = x.new_empty(*lead, tokens, columns, dtype=scale_dtype)
    else:
        storage = x.new_empty(*lead, columns, padded_tokens(tokens, scale_layout), dtype=scale_dtype)
        scales = storage.as_strided((*lead, tokens, columns), (*storage.stride()[:-2], 1, storage.stride(-2))).detach()
    return x.new_empty(*lead, tokens, width, dtype=dtype), scales
