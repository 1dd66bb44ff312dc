"""The fused expert layer."""

import torch
from torch import Tensor

from .. import _activations
from .._weights.formats import FP8_BLOCK, ceil_div
from .._weights.layout import Layout
from .checks import (
    FLOAT_DTYPES,
    ID_DTYPES,
    activation_dtypes,
    check_expert_count,
    check_expert_map,
    check_gating,
    check_tensor,
    check_weight,
)

SCHEMAS = (
    "fused_moe(Tensor x, Tensor topk_ids, Tensor topk_weights, Tensor gate_up, str gate_up_layout, Tensor down, "
    "str down_layout, Tensor? gate_up_bias=None, Tensor? down_bias=None, Tensor? expert_map=None, "
    "str activation='silu', float? alpha=None, float? limit=None, bool batch_invariant=False, "
    "str? activation_format=None, Tensor? x_scales=None, ScalarType? out_dtype=None) -> Tensor",
)
_FP8_WEIGHTS = ("fp8", "mxfp8", "int4", "mxfp4")  # their codes are E4M3 numbers, in groups of 32 or more


def check_activation_format(activation_format: str | None, layout: Layout) -> None:
    if activation_format is None:
        return
    if activation_format != "fp8":
        raise ValueError(f"activation_format: must be None or 'fp8', got {activation_format!r}")
    if layout.format.name not in _FP8_WEIGHTS or layout.orders:
        raise ValueError(
            f"activation_format: 'fp8' needs weights in one of {list(_FP8_WEIGHTS)} without activation order, "
            f"got {layout.format.name}{' with activation order' * bool(layout.orders)}"
        )


def check_experts(
    gate_up: Tensor,
    gate_up_layout: str,
    down: Tensor,
    down_layout: str,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    expert_map: Tensor | None,
    activation: str,
    activation_format: str | None,
    device: torch.device,
) -> Layout:
    """Checks that a layer's weights fit together. Returns the layout of `gate_up`."""
    first = check_weight("gate_up", gate_up, gate_up_layout, "experts", device)
    experts = gate_up.shape[0]
    second = check_weight("down", down, down_layout, experts, device)
    gated = activation in _activations.GATED
    check_expert_count("gate_up", experts)
    check_gating("gate_up", first, gated)
    check_gating("down", second, False)
    if (second.rows, second.columns * (1 + gated)) != (first.columns, first.rows):
        raise ValueError(
            f"down: matrices must be [{first.columns}, {first.rows // (1 + gated)}] to follow gate_up's "
            f"[{first.rows}, {first.columns}] and {activation!r}, got [{second.rows}, {second.columns}]"
        )
    if gate_up_bias is not None:
        check_tensor("gate_up_bias", gate_up_bias, FLOAT_DTYPES, (experts, first.rows), device)
    if down_bias is not None:
        check_tensor("down_bias", down_bias, FLOAT_DTYPES, (experts, second.rows), device)
    check_expert_map(expert_map, device)
    check_activation_format(activation_format, first)
    check_activation_format(activation_format, second)
    return first


def fused_moe(
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    gate_up: Tensor,
    gate_up_layout: str,
    down: Tensor,
    down_layout: str,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    expert_map: Tensor | None = None,
    activation: str = "silu",
    alpha: float | None = None,
    limit: float | None = None,
    batch_invariant: bool = False,
    activation_format: str | None = None,
    x_scales: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    device = x.device
    _activations.resolve(activation, alpha, limit)
    first = check_experts(
        gate_up,
        gate_up_layout,
        down,
        down_layout,
        gate_up_bias,
        down_bias,
        expert_map,
        activation,
        activation_format,
        device,
    )
    dtypes = activation_dtypes(device)
    check_tensor("x", x, dtypes if x_scales is None else (torch.float8_e4m3fn,), ("tokens", first.columns), device)
    if x_scales is not None:
        if activation_format != "fp8":
            raise ValueError(f"x_scales: quantized input needs activation_format='fp8', got {activation_format!r}")
        width = ceil_div(first.columns, FP8_BLOCK * (4 if x_scales.dtype == torch.int32 else 1))
        check_tensor("x_scales", x_scales, (torch.float32, torch.int32), (x.shape[0], width), device)
    elif out_dtype not in (None, x.dtype):
        raise ValueError(f"out_dtype: must be that of an unquantized x, {x.dtype}, got {out_dtype}")
    dtype = x.dtype if x_scales is None else out_dtype or torch.bfloat16
    if dtype not in dtypes:
        raise ValueError(f"out_dtype: must be {' or '.join(map(str, dtypes))} on {device}, got {dtype}")
    check_tensor("topk_ids", topk_ids, ID_DTYPES, (x.shape[0], "top_k"), device)
    check_tensor("topk_weights", topk_weights, FLOAT_DTYPES, topk_ids.shape, device)
    return x.new_empty(x.shape, dtype=dtype)
