"""The fused expert layer."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _activations
from .._weights.formats import ACTIVATION_FORMATS, FORMATS, FP8_BLOCK, ceil_div
from .._weights.layout import Layout, parse_layout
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
from .registry import op

# "fp8_token" starts at these sizes. Below them the weights' bytes set the time, and rounding would only add to it.
FP8_TOKEN_ROUTES = 80  # for each expert, on average
FP8_TOKEN_OUTPUTS = 1 << 22  # of a dense product: its tokens times its rows

ARGUMENTS = (
    "Tensor x, Tensor topk_ids, Tensor topk_weights, Tensor gate_up, str gate_up_layout, Tensor down, "
    "str down_layout, Tensor? gate_up_bias=None, Tensor? down_bias=None, Tensor? expert_map=None, "
    "str activation='silu', float? alpha=None, float? limit=None, bool batch_invariant=False, "
    "str? activation_format=None, Tensor? x_scales=None, ScalarType? out_dtype=None, "
    "bool apply_router_weight_on_input=False, Tensor? residual=None"
)


class FusedMoe(NamedTuple):
    """The op's arguments."""

    x: Tensor
    topk_ids: Tensor
    topk_weights: Tensor
    gate_up: Tensor
    gate_up_layout: str
    down: Tensor
    down_layout: str
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None
    expert_map: Tensor | None = None
    activation: str = "silu"
    alpha: float | None = None
    limit: float | None = None
    batch_invariant: bool = False
    activation_format: str | None = None
    x_scales: Tensor | None = None
    out_dtype: torch.dtype | None = None
    apply_router_weight_on_input: bool = False
    residual: Tensor | None = None

    @property
    def rounding(self) -> str | None:
        """The activation format that this call computes in."""
        if self.activation_format != "fp8_token" or self.batch_invariant:
            return self.activation_format
        experts = len(self.gate_up if self.expert_map is None else self.expert_map)
        return self.activation_format if self.topk_ids.numel() >= FP8_TOKEN_ROUTES * experts else None


def check_activation_format(activation_format: str | None, layout: Layout) -> None:
    if activation_format is None:
        return
    if activation_format not in ACTIVATION_FORMATS:
        raise ValueError(f"activation_format: must be None, 'fp8' or 'fp8_token', got {activation_format!r}")
    fitting = [name for name, format in FORMATS.items() if activation_format in format.activation_formats]
    if layout.format.name not in fitting or layout.orders:
        raise ValueError(
            f"activation_format: {activation_format!r} needs weights in one of {fitting} without activation order, "
            f"got {layout.format.name}{' with activation order' * bool(layout.orders)}"
        )
    if layout.format.is_integer and layout.group_size == 16:
        raise ValueError(f"activation_format: {activation_format!r} needs integers in groups of 32 or more, got 16")


def check_experts(call: Any, device: torch.device) -> Layout:
    """Checks that the weights and settings of a `FusedMoe` fit together. Returns the layout of `gate_up`."""
    _activations.resolve(call.activation, call.alpha, call.limit)
    first = check_weight("gate_up", call.gate_up, call.gate_up_layout, "experts", device)
    experts = call.gate_up.shape[0]
    second = check_weight("down", call.down, call.down_layout, experts, device)
    gated = call.activation in _activations.GATED
    check_expert_count("gate_up", experts)
    check_gating("gate_up", first, gated)
    check_gating("down", second, False)
    if (second.rows, second.columns * (1 + gated)) != (first.columns, first.rows):
        raise ValueError(
            f"down: matrices must be [{first.columns}, {first.rows // (1 + gated)}] to follow gate_up's "
            f"[{first.rows}, {first.columns}] and {call.activation!r}, got [{second.rows}, {second.columns}]"
        )
    if call.gate_up_bias is not None:
        check_tensor("gate_up_bias", call.gate_up_bias, FLOAT_DTYPES, (experts, first.rows), device)
    if call.down_bias is not None:
        check_tensor("down_bias", call.down_bias, FLOAT_DTYPES, (experts, second.rows), device)
    check_expert_map(call.expert_map, device)
    check_activation_format(call.activation_format, first)
    check_activation_format(call.activation_format, second)
    return first


def layer_flops(call: Any) -> int:
    """Every route counts, even one that is skipped."""
    layouts = map(parse_layout, (call.gate_up_layout, call.down_layout))
    return 2 * math.prod(call.topk_ids) * sum(layout.rows * layout.columns for layout in layouts)


@op(f"({ARGUMENTS}) -> Tensor", record=FusedMoe, narrows_x=True, flops=layer_flops)
def fused_moe(call: FusedMoe) -> Tensor:
    x, x_scales, device = call.x, call.x_scales, call.x.device
    hidden, dtypes = check_experts(call, device).columns, activation_dtypes(device)
    check_tensor("x", x, dtypes if x_scales is None else (torch.float8_e4m3fn,), ("tokens", hidden), device)
    if x_scales is not None:
        if call.activation_format != "fp8":
            raise ValueError(f"x_scales: quantized input needs activation_format='fp8', got {call.activation_format!r}")
        width = ceil_div(hidden, FP8_BLOCK * (4 if x_scales.dtype == torch.int32 else 1))
        check_tensor("x_scales", x_scales, (torch.float32, torch.int32), (x.shape[0], width), device)
    elif call.out_dtype not in (None, x.dtype):
        raise ValueError(f"out_dtype: must be that of an unquantized x, {x.dtype}, got {call.out_dtype}")
    dtype = x.dtype if x_scales is None else call.out_dtype or torch.bfloat16
    if dtype not in dtypes:
        raise ValueError(f"out_dtype: must be {' or '.join(map(str, dtypes))} on {device}, got {dtype}")
    check_tensor("topk_ids", call.topk_ids, ID_DTYPES, (x.shape[0], "top_k"), device)
    check_tensor("topk_weights", call.topk_weights, FLOAT_DTYPES, call.topk_ids.shape, device)
    if call.residual is not None:
        check_tensor("residual", call.residual, (dtype,), x.shape, device)
    return x.new_empty(x.shape, dtype=dtype)
