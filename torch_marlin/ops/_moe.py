"""Routing, and the quantized products."""

from typing import Any

import torch
from torch import Tensor

from .._weights.cache import ExpertCache
from .._weights.weight import QuantizedWeight

LowRank = tuple[Tensor, Tensor]  # LoRA's factors a and b


def _parts(name: str, weight: QuantizedWeight) -> tuple[Tensor, str]:
    if not isinstance(weight, QuantizedWeight):
        raise TypeError(f"{name}: must be a QuantizedWeight from quantize or pack, got {type(weight).__name__}")
    buffers: dict[str, Any] = weight._buffers  # as an attribute, `packed` takes ten times as long
    return buffers["packed"], weight.layout


def is_exporting() -> bool:
    """In torch 2.11, `torch.compiler.is_exporting` is true under torch.compile too."""
    return torch.compiler._is_exporting_flag


def _cache_of(gate_up: QuantizedWeight, down: QuantizedWeight) -> tuple[Tensor, ...] | None:
    """The cache of a layer in host memory, as the private ops take it. An exported program names only public ones."""
    cache: ExpertCache | None = getattr(gate_up, "_expert_cache", None)
    if cache is None or is_exporting():
        return None
    is_shared = getattr(down, "_expert_cache", None) is cache
    if not is_shared:
        return None
    if not torch.compiler.is_compiling():
        cache.follow(gate_up.packed, down.packed)
    return cache.tensors


def _weights_and_options(
    gate_up: QuantizedWeight,
    down: QuantizedWeight,
    buffers: tuple[Any, ...],
    settings: tuple[Any, ...],
    rare: tuple[Any, ...],
) -> tuple[Any, ...]:
    """The expert layer's arguments from `gate_up` on. The three tuples follow each other in its schema.

    The dispatcher takes longer to read an argument than to fill in its default, which shows at one token.
    """
    gate_up_bias, down_bias, expert_map = buffers
    batch_invariant, activation_format, x_scales, out_dtype, weights_on_input, residual = rare
    weights = (*_parts("gate_up", gate_up), *_parts("down", down))
    are_absent = activation_format is x_scales is out_dtype is residual is None
    if not (are_absent and batch_invariant is weights_on_input is False):
        return *weights, *buffers, *settings, *rare
    if gate_up_bias is down_bias is expert_map is None and settings == ("silu", None, None):
        return weights
    return *weights, *buffers, *settings


def _fetched(cache: tuple[Tensor, ...] | None, topk_ids: Tensor, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """The arguments from `gate_up` on. With a cache, the weights in them become copies of the experts in use."""
    if cache is None:
        return arguments
    gate_up, gate_up_layout, down, down_layout, *others = arguments
    expert_map = others[2] if others else None
    gate_up, down = torch.ops.marlin._fetch_experts.default(*cache, gate_up, down, topk_ids, expert_map)
    return gate_up, gate_up_layout, down, down_layout, *others


def _run_moe(cache: tuple[Tensor, ...] | None, x: Tensor, topk_ids: Tensor, topk_weights: Tensor, *rest: Any) -> Tensor:
    """`_cached_moe` has no gradient, and autocast passes it by."""
    if cache is not None:
        tracks = torch.is_grad_enabled() and any(getattr(each, "requires_grad", 0) for each in (x, topk_weights, *rest))
        if not (tracks or torch.is_autocast_enabled(cache[0].device.type)):
            return torch.ops.marlin._cached_moe.default(*cache, x, topk_ids, topk_weights, *rest)[-1]
        rest = _fetched(cache, topk_ids, rest)
    return torch.ops.marlin.fused_moe.default(x, topk_ids, topk_weights, *rest)


def fused_moe(
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    gate_up: QuantizedWeight,
    down: QuantizedWeight,
    *,
    activation: str = "silu",
    alpha: float | None = None,
    limit: float | None = None,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    expert_map: Tensor | None = None,
    batch_invariant: bool = False,
    activation_format: str | None = None,
    x_scales: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    apply_router_weight_on_input: bool = False,
    residual: Tensor | None = None,
) -> Tensor:
    """A whole expert layer: the sum over a token's slots of weight * down(activation(gate_up(x))).

    x: [tokens, H]. The result has its shape and dtype.
    topk_ids: int32 or int64 [tokens, top_k]. An id outside the experts, or mapped to -1, adds nothing.
    topk_weights: floats [tokens, top_k].
    gate_up: [E, 2I, H] with the gate's rows first, made with `gated=True`; [E, I, H] for "relu2".
    down: [E, H, I].
    activation: "silu", "gelu", "gelu_tanh", "relu2", "swiglu_clamp" or "swiglu_step" (these need `limit`),
        or gpt-oss's "swiglu_oai" (`alpha` 1.702 and `limit` 7 unless given).
    gate_up_bias, down_bias: [E, 2I], gate first, and [E, H]. The down bias is added before the routing weight.
    expert_map: integers [global experts]: the local index of each id, or -1.
    batch_invariant: a token gets the same bits alone and in any batch; a few tokens run slower.
    activation_format: "fp8" quantizes both projections' inputs per token and group of 128, and
        multiplies on the FP8 tensor cores (sm_89 and later; fp8, mxfp8, int4 and mxfp4 weights).
        "fp8_token" is faster and coarser: one scale a token, and weights rounded to FP8 with their groups' scales
        (nvfp4 too). It starts at 80 routes an expert on average, unless `batch_invariant` is set.
    x_scales: with "fp8", x may be float8_e4m3fn codes with these scales, in any layout of
        `per_token_group_quant` at group size 128. The result is then `out_dtype`, by default bfloat16.
    apply_router_weight_on_input: the sum of down(activation(gate_up(weight * x))), as in Llama 4.
    residual: shaped as the result, and added to it before it is rounded.
    """
    buffers, settings = (gate_up_bias, down_bias, expert_map), (activation, alpha, limit)
    rare = (batch_invariant, activation_format, x_scales, out_dtype, apply_router_weight_on_input, residual)
    arguments = _weights_and_options(gate_up, down, buffers, settings, rare)
    return _run_moe(_cache_of(gate_up, down), x, topk_ids, topk_weights, *arguments)


def low_rank_moe(
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    gate_up: QuantizedWeight,
    down: QuantizedWeight,
    gate_up_factors: LowRank | None,
    down_factors: LowRank | None,
    *,
    activation: str = "silu",
    alpha: float | None = None,
    limit: float | None = None,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    expert_map: Tensor | None = None,
    batch_invariant: bool = False,
    apply_router_weight_on_input: bool = False,
    residual: Tensor | None = None,
) -> Tensor:
    """`fused_moe` with LoRA, for inference: expert e's matrix counts as itself + b[e]^T a[e]. It has no gradient.

    gate_up_factors, down_factors: (a [E, rank, K], b [E, rank, N]) in x's dtype. In the first b, each of the gate's
        columns is followed by its up column.
    """
    weights = (*_parts("gate_up", gate_up), *_parts("down", down))
    settings = (gate_up_bias, down_bias, expert_map, activation, alpha, limit, batch_invariant)
    arguments = _fetched(_cache_of(gate_up, down), topk_ids, (*weights, *settings))
    without_fp8 = (None, None, None)
    factors = (*(gate_up_factors or (None, None)), *(down_factors or (None, None)))
    return torch.ops.marlin.low_rank_moe.default(
        x, topk_ids, topk_weights, *arguments, *without_fp8, apply_router_weight_on_input, residual, *factors
    )


def topk_route(
    logits: Tensor,
    top_k: int,
    *,
    scoring: str = "softmax",
    renormalize: bool = True,
    correction_bias: Tensor | None = None,
    groups: int = 1,
    kept_groups: int | None = None,
    scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """Router logits [tokens, E] to (topk_ids int32, topk_weights float32), both [tokens, top_k], best first.

    scoring: "softmax" over all experts, or "sigmoid" of each.
    renormalize: divide the chosen scores by their sum. With "softmax" that is a softmax over the top k.
    correction_bias: [E], added to sigmoid scores for the choice but not for the weights.
    groups, kept_groups: rate `groups` runs of experts by their two best scores, and choose only
        within the best `kept_groups`.
    scale: multiplies the weights.

    Ties go to the lower id. A token's ids are distinct and in range even if its logits are not finite.
    """
    return torch.ops.marlin.topk_route.default(
        logits, top_k, scoring, renormalize, correction_bias, groups, kept_groups, scale
    )


def moe_align_block_size(
    topk_ids: Tensor, block_size: int, experts: int, expert_map: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Sorts routes (token * top_k + slot) by expert, in the tables that vLLM and SGLang use. All are int32.

    sorted_token_ids: each expert's routes in rising order, padded to whole blocks with the number of routes.
    expert_ids: the expert of each block, and -1 after the last.
    num_tokens_post_padded: [1], the entries of sorted_token_ids that are in use.

    `experts` counts the local experts. Routes whose id is outside them, or mapped to -1, are left out.
    """
    return torch.ops.marlin.moe_align_block_size.default(topk_ids, block_size, experts, expert_map)


def moe_wna16_marlin_gemm(
    x: Tensor,
    weight: QuantizedWeight,
    sorted_token_ids: Tensor,
    expert_ids: Tensor,
    num_tokens_post_padded: Tensor,
    block_size: int,
    *,
    top_k: int = 1,
    bias: Tensor | None = None,
    topk_weights: Tensor | None = None,
) -> Tensor:
    """One projection of every route: out[r] = (weight[e] @ x[r // top_k] + bias[e]) * topk_weights[r].

    x: [tokens, K] with the routing's `top_k`, or [routes, K] with `top_k=1`.
    weight: [E, N, K]. bias: [E, N]. topk_weights: one for each route, in any shape.
    The tables and `block_size` are those of `moe_align_block_size`.

    Returns [routes, N]; the row of a route that the tables leave out is zero.
    """
    return torch.ops.marlin.moe_wna16_marlin_gemm.default(
        x,
        *_parts("weight", weight),
        sorted_token_ids,
        expert_ids,
        num_tokens_post_padded,
        block_size,
        top_k,
        bias,
        topk_weights,
    )


def marlin_gemm(
    x: Tensor,
    weight: QuantizedWeight,
    bias: Tensor | None = None,
    *,
    batch_invariant: bool = False,
    activation_format: str | None = None,
) -> Tensor:
    """x [..., K] times the transpose of weight [N, K], plus bias [N].

    activation_format: "fp8_token", as in `fused_moe`. It starts at 2^22 outputs (tokens times N),
        unless `batch_invariant` is set.
    """
    parts = _parts("weight", weight)
    return torch.ops.marlin.marlin_gemm.default(x, *parts, bias, batch_invariant, activation_format)
