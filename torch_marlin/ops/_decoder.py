"""What a decoder layer needs around its experts."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._weights.weight import QuantizedWeight
from ._moe import LowRank, _parts


def _weight(name: str, weight: QuantizedWeight | Tensor) -> tuple[Tensor, str | None]:
    if isinstance(weight, Tensor):
        return weight, None
    if not isinstance(weight, QuantizedWeight):
        raise TypeError(f"{name}: must be a tensor or a QuantizedWeight, got {type(weight).__name__}")
    if len(weight.shape) != 2 and weight.shape[0] != 1:
        raise ValueError(f"{name}: must be one matrix, got shape {list(weight.shape)}")
    return _parts(name, weight)


def rms_norm(
    x: Tensor, weight: Tensor, eps: float = 1e-6, *, residual: Tensor | None = None, scale: Tensor | None = None
) -> Tensor:
    """x [..., K] over the root of its mean square plus `eps`, times weight [K]. It is rounded once.

    residual: shaped as x, and added to that, for a norm after a branch.
    scale: a tensor [1] that multiplies this sum. It needs a residual.
    """
    if not (scale is None or isinstance(scale, Tensor)):
        raise TypeError(f"scale: must be a tensor [1] or None, got {scale!r}")
    return torch.ops.marlin.rms_norm.default(x, weight, eps, residual, scale)


def fused_linear(
    x: Tensor,
    weight: QuantizedWeight | Tensor,
    bias: Tensor | None = None,
    *,
    norm_weight: Tensor | None = None,
    eps: float = 1e-6,
    residual: Tensor | None = None,
    scale: float = 1.0,
    settled: bool = False,
    low_rank: LowRank | None = None,
) -> Tensor:
    """residual + scale * linear(rms_norm(x)), where the norm and the residual are optional.

    x: [..., K]. weight: [N, K], quantized or in x's dtype. bias: [N]. norm_weight: [K]. residual: [..., N].
    settled: a promise that no op which may still be running writes the weights. They are then fetched early. Such
        ops are the one just before on this stream and, if that is a settled product, those that may run beside it.
        On CUDA the bias and `norm_weight` must then be contiguous, the latter from a multiple of 16 bytes.
    low_rank: LoRA's factors (a [rank, K], b [rank, N]) in x's dtype. The weight then counts as weight + b^T a.
    """
    return torch.ops.marlin.fused_linear.default(
        x, *_weight("weight", weight), bias, norm_weight, eps, residual, scale, settled, *low_rank or ()
    )


def fused_qkv(
    x: Tensor,
    weights: Sequence[QuantizedWeight | Tensor],
    biases: Sequence[Tensor | None] | None = None,
    *,
    norm_weight: Tensor | None = None,
    eps: float = 1e-6,
    settled: bool = False,
    low_rank: Sequence[LowRank | None] | None = None,
) -> tuple[Tensor, ...]:
    """Two or three products of the same x, each as in `fused_linear`. Weights of one format share a launch."""
    if len(weights) not in (2, 3):
        raise ValueError(f"weights: must be two or three, got {len(weights)}")
    for name, given in (("biases", biases), ("low_rank", low_rank)):
        if given is not None and len(given) != len(weights):
            raise ValueError(f"{name}: must be one for each of the {len(weights)} weights, got {len(given)}")
    q, k, v = (*(_weight("weights", weight) for weight in weights), (None, None))[:3]
    three_biases = (*(biases or ()), None, None, None)[:3]
    factors = [factor for pair in low_rank for factor in pair or (None, None)] if low_rank and any(low_rank) else ()
    outs = torch.ops.marlin.fused_qkv.default(x, *q, *k, *v, *three_biases, norm_weight, eps, settled, *factors)
    return outs[: len(weights)]


def fused_router(
    x: Tensor,
    weight: Tensor,
    top_k: int,
    bias: Tensor | None = None,
    *,
    norm_weight: Tensor | None = None,
    eps: float = 1e-6,
    scoring: str = "softmax",
    renormalize: bool = True,
    correction_bias: Tensor | None = None,
    groups: int = 1,
    kept_groups: int | None = None,
    scale: float = 1.0,
    float32_logits: bool = False,
    ids_dtype: torch.dtype | None = None,
    settled: bool = False,
    expert_scales: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """An optional `rms_norm`, a linear layer and `topk_route`. Returns (topk_ids, topk_weights, logits, normalized x).

    x: [tokens, H]. weight: [E, H], in x's dtype or float32. bias: [E].
    float32_logits: otherwise they are rounded to the weight's dtype before the choice.
    ids_dtype: torch.int32 unless torch.int64 is given.
    settled: as in `fused_linear`.
    expert_scales: [E]. Each multiplies the weights of its expert's routes, last of all.
    """
    rule = (scoring, renormalize, correction_bias, groups, kept_groups, scale)
    ids, weights, logits, normalized = torch.ops.marlin.fused_router.default(
        x, weight, top_k, bias, norm_weight, eps, *rule, float32_logits, ids_dtype, settled, expert_scales
    )
    return ids, weights, logits, x if norm_weight is None else normalized


def decode_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    positions: Tensor,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    *,
    q_norm: Tensor | None = None,
    k_norm: Tensor | None = None,
    eps: float = 1e-6,
    sinks: Tensor | None = None,
    window: int | None = None,
    scale: float | None = None,
    causal: bool = True,
    settled: bool = False,
) -> Tensor:
    """Adds up to 32 tokens a request to a cache, and returns their attention over it, shaped as q.

    q: [B, T, heads, width]; k, v: [B, T, key heads, width], as the projections give them. On CUDA the width is a
        multiple of 16, up to 128.
    key_cache, value_cache: [B, key heads, capacity, width], contiguous. Position p lies in slot p % capacity, so a
        layer with a window needs only window + T - 1 slots. No slot is read that is not attended to. Without a
        window, a request that goes past the capacity stores nothing and gets NaN.
    positions: int64 [B], of each request's first new token. Going back to an earlier one takes tokens back.
    cos, sin: float32 [positions, angles], or one such table for each request. Column i of a head turns with column
        i + angles, and those from 2 * angles on stay. On CUDA `angles` is a multiple of 8.
    q_norm, k_norm: the weights of RMS norms before the rotation: [width], or over all heads, [heads * width].
    sinks: [heads], a score that takes its share of the softmax and has no value.
    window: the keys that a token sees, its own included.
    scale: of the scores, by default width ** -0.5.
    causal: False lets each new token see all the new ones.
    settled: as in `fused_linear`, for the caches and the positions.
    """
    return torch.ops.marlin.decode_attention.default(
        q, k, v, key_cache, value_cache, positions, cos, sin, q_norm, k_norm, eps, sinks, window, scale, causal, settled
    )


def prepare_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    positions: Tensor,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    *,
    q_norm: Tensor | None = None,
    k_norm: Tensor | None = None,
    eps: float = 1e-6,
    lengths: Tensor | None = None,
    cache_rows: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The first half of `decode_attention`, for any number of tokens: fills the cache, and returns the rotated q and k.

    lengths: int64 [B], each request's tokens before its padding. Of these the last `capacity` are kept.
    cache_rows: int64 [B], each request's place in a cache of more requests. One outside it is not stored.
    """
    return torch.ops.marlin.prepare_attention.default(
        q, k, v, key_cache, value_cache, positions, cos, sin, q_norm, k_norm, eps, lengths, cache_rows
    )
