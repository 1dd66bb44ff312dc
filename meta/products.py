"""The single products: grouped by expert, and dense."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._weights.layout import Layout, parse_layout
from .checks import (
    FLOAT_DTYPES,
    activation_dtypes,
    check_gating,
    check_tensor,
    check_weight,
)
from .experts import FP8_TOKEN_OUTPUTS, check_activation_format
from .registry import op
from .routing import check_block_size


class GroupedProduct(NamedTuple):
    """The arguments of `moe_wna16_marlin_gemm`."""

    x: Tensor
    weight: Tensor
    layout: str
    sorted_token_ids: Tensor
    expert_ids: Tensor
    num_tokens_post_padded: Tensor
    block_size: int
    top_k: int = 1
    bias: Tensor | None = None
    topk_weights: Tensor | None = None

    @property
    def entries(self) -> int:
        """Those of `sorted_token_ids` that have a block."""
        return min(len(self.sorted_token_ids), len(self.expert_ids) * self.block_size)


def _dense_flops(x: torch.Size, weight: torch.Size, layout: str) -> int:
    return 2 * math.prod(x) * parse_layout(layout).rows


def _grouped_flops(call: Any) -> int:
    """`call` holds shapes in place of tensors."""
    return call.top_k * _dense_flops(call.x, call.weight, call.layout)


_GROUPED = (
    "Tensor x, Tensor weight, str layout, Tensor sorted_token_ids, Tensor expert_ids, Tensor num_tokens_post_padded, "
    "int block_size, int top_k=1, Tensor? bias=None, Tensor? topk_weights=None"
)


@op(f"({_GROUPED}) -> Tensor", record=GroupedProduct, narrows_x=True, flops=_grouped_flops)
def moe_wna16_marlin_gemm(call: GroupedProduct) -> Tensor:
    x, weight, top_k, topk_weights = call.x, call.weight, call.top_k, call.topk_weights
    device = x.device
    shape = check_weight("weight", weight, call.layout, "experts", device)
    check_gating("weight", shape, False)
    check_block_size(call.block_size)
    if top_k < 1:
        raise ValueError(f"top_k: must be at least 1, got {top_k}")
    check_tensor("x", x, activation_dtypes(device), ("rows", shape.columns), device)
    check_tensor("sorted_token_ids", call.sorted_token_ids, (torch.int32,), ("entries",), device)
    check_tensor("expert_ids", call.expert_ids, (torch.int32,), ("blocks",), device)
    check_tensor("num_tokens_post_padded", call.num_tokens_post_padded, (torch.int32,), (1,), device)
    routes = x.shape[0] * top_k
    if call.bias is not None:
        check_tensor("bias", call.bias, FLOAT_DTYPES, (weight.shape[0], shape.rows), device)
    if topk_weights is not None:
        check_tensor("topk_weights", topk_weights, FLOAT_DTYPES, ("any",) * topk_weights.dim(), device)
        if topk_weights.numel() != routes:
            raise ValueError(f"topk_weights: must hold {routes} routes' weights, got {list(topk_weights.shape)}")
    return x.new_empty(routes, shape.rows)


@op(f"(Tensor gradient, {_GROUPED}) -> (Tensor, Tensor)", flops=lambda _, *args: _grouped_flops(GroupedProduct(*args)))
def _moe_wna16_marlin_gemm_backward(gradient: Tensor, x: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    """Those of x and, in float32, of each route's weight."""
    return x.new_empty(x.shape), x.new_empty(gradient.shape[0], dtype=torch.float32)


class DenseProduct(NamedTuple):
    """The arguments of `marlin_gemm`."""

    x: Tensor
    weight: Tensor
    layout: str
    bias: Tensor | None = None
    batch_invariant: bool = False
    activation_format: str | None = None

    @property
    def rounds_to_fp8(self) -> bool:
        is_large = self.x.shape[:-1].numel() * parse_layout(self.layout).rows >= FP8_TOKEN_OUTPUTS
        return self.activation_format is not None and (is_large or self.batch_invariant)


def check_dense_format(activation_format: str | None, layout: Layout) -> None:
    if activation_format not in (None, "fp8_token"):
        raise ValueError(f"activation_format: must be None or 'fp8_token', got {activation_format!r}")
    check_activation_format(activation_format, layout)


@op(
    "(Tensor x, Tensor weight, str layout, Tensor? bias=None, bool batch_invariant=False, "
    "str? activation_format=None) -> Tensor",
    record=DenseProduct,
    narrows_x=True,
    flops=lambda call: _dense_flops(call.x, call.weight, call.layout),
)
def marlin_gemm(call: DenseProduct) -> Tensor:
    x, device = call.x, call.x.device
    shape = check_weight("weight", call.weight, call.layout, 1, device)
    check_gating("weight", shape, False)
    check_dense_format(call.activation_format, shape)
    check_tensor("x", x, activation_dtypes(device), (*x.shape[:-1], shape.columns), device)
    if call.bias is not None:
        check_tensor("bias", call.bias, FLOAT_DTYPES, (shape.rows,), device)
    return x.new_empty(*x.shape[:-1], shape.rows)


@op("(Tensor gradient, Tensor x, Tensor weight, str layout) -> Tensor", flops=lambda _, *args: _dense_flops(*args))
def _marlin_gemm_backward(gradient: Tensor, x: Tensor, weight: Tensor, layout: str) -> Tensor:
    return x.new_empty(x.shape)
