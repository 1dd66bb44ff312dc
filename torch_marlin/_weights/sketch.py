"""A rounded copy of a matrix, with a proven bound on how far each row's products are from the original's."""

import math
from operator import itemgetter
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm

from .formats import PER_CHANNEL
from .layout import Layout
from .rounding import round_to_nearest
from .tiling import chunks
from .weight import QuantizedWeight, build, layout_for

_FORMATS = ("int8", "int6")  # with fewer bits the bound rules out too few rows
_GROUP = 128
_LEAST_ERROR = 2.0**-62  # of one weight. The square of a smaller one would vanish in float32


class Sketch(NamedTuple):
    """What `ops.screened_linear` needs beside a weight. Make one with `sketch`, and anew when the weight changes."""

    weight: QuantizedWeight
    errors: Tensor  # float32 [N]: the most by which a row's two products differ, for a token of length 1


def arithmetic_error(dtype: torch.dtype, columns: int) -> float:
    """A bound on what the kernels of both products add together, over the lengths of the row and the token.

    Each may round a normalized token, and one also its decoded weights: three errors of half an eps. Their float32 sums
    lose at most 2^-22 for each column, also where tensor cores cut bits off instead of rounding them.
    """
    return 1.51 * torch.finfo(dtype).eps + columns * 2.0**-21


def sketch_layout(weight: Tensor, format: str = "int8") -> Layout:
    has_groups = format == "int6" and weight.shape[1] % _GROUP == 0
    return layout_for(weight, format, _GROUP if has_groups else PER_CHANNEL, True, gated=False, any_rows=True)


@torch.no_grad()
def sketch(weight: Tensor, format: str = "int8") -> Sketch:
    """For `ops.screened_linear`, on the weight's own device.

    weight: [N, K], in the activations' dtype. K is a multiple of 16.
    format: "int8", or "int6", which is smaller and leaves more rows to be computed exactly.
    """
    if format not in _FORMATS:
        raise ValueError(f"format: must be one of {list(_FORMATS)}, got {format!r}")
    if not isinstance(weight, Tensor):
        raise TypeError(f"weight: must be a tensor of floats, got {type(weight).__name__}")
    if weight.dim() != 2 or not weight.numel():
        raise ValueError(f"weight: shape must be [N, K] and not empty, got {list(weight.shape)}")
    rows, columns = weight.shape
    layout = sketch_layout(weight, format)
    plain = round_to_nearest(weight[None], layout)
    arithmetic = arithmetic_error(weight.dtype, columns)
    with torch.inference_mode(False):
        errors = torch.empty(rows, dtype=torch.float32, device=weight.device)
    for part in chunks(rows, columns, weight.device):
        values = weight[part].float()
        distances = vector_norm(plain.map(itemgetter((0, None, part))).dequantize()[0].sub_(values), dim=1)
        errors[part] = distances + arithmetic * (distances + vector_norm(values, dim=1))
    errors += _LEAST_ERROR * math.sqrt(columns)
    unbounded = ~errors.isfinite()  # such a row is always computed, and its scale could not be packed
    if not errors.is_meta and unbounded.any():
        plain.codes[0, unbounded] = 0
        plain.scales[0, unbounded] = 0
    return Sketch(build(plain.select, layout, weight.shape, weight.device), errors)
