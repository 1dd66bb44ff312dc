"""What a decoder layer needs around its experts."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import ops
from .._attention import Heads, LayerCache, Place
from .._cuda.attention.decode_attention import attention_kernels
from .._cuda.attention.heads import HeadSettings
from .._cuda.linear import LinearPlan
from .._cuda.routing.fused_router import router_kernels
from .._cuda.routing.topk_route import RuleParams
from .._runtime.spec import Spec
from .._runtime.target import Target
from .._weights.weight import QuantizedWeight
from ..meta.attention import MAX_NEW_TOKENS
from ..meta.checks import FLOAT_DTYPES, check_tensor, require_tensors
from ._moe import Router
from ._shared import check_quantized, own_copy


class FusedLinear(torch.nn.Module):
    """`ops.fused_linear`: a frozen linear layer, with an optional RMS norm before it and a residual after.

    weight: [out_features, in_features], quantized or in the activations' dtype.
    """

    weight: QuantizedWeight | Tensor
    bias: Tensor | None
    norm_weight: Tensor | None

    def __init__(
        self,
        weight: QuantizedWeight | Tensor,
        bias: Tensor | None = None,
        *,
        norm_weight: Tensor | None = None,
        eps: float = 1e-6,
    ) -> None:
        super().__init__()
        if isinstance(weight, Tensor):
            check_tensor("weight", weight, FLOAT_DTYPES, ("out_features", "in_features"), weight.device)
            self.register_buffer("weight", own_copy("weight", weight))
        else:
            check_quantized("weight", weight, ("out_features", "in_features"))
            self.weight = weight.with_gating(False)
        (self.out_features, self.in_features), self.eps = weight.shape, eps
        for name, tensor, size in (("bias", bias, self.out_features), ("norm_weight", norm_weight, self.in_features)):
            self.register_buffer(name, own_copy(name, tensor))
            if tensor is not None:
                check_tensor(name, tensor, FLOAT_DTYPES, (size,), weight.device)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """x: [..., in_features]; residual: [..., out_features]."""
        return ops.fused_linear(
            x, self.weight, self.bias, norm_weight=self.norm_weight, eps=self.eps, residual=residual
        )

    @property
    def _layout(self) -> str | None:
        return None if isinstance(self.weight, Tensor) else self.weight.layout

    def _cuda_kernels(self, dtype: torch.dtype, target: Target) -> list[Spec]:
        return LinearPlan(target, dtype, (self._layout,), self.norm_weight is not None, settled=False).specs

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, norm={self.norm_weight is not None}"


class FusedQKV(torch.nn.Module):
    """`ops.fused_qkv`: x -> (q, k, v), after an optional RMS norm. The weights are as in `FusedLinear`."""

    norm_weight: Tensor | None

    def __init__(
        self,
        weights: Sequence[QuantizedWeight | Tensor],
        biases: Sequence[Tensor | None] = (None, None, None),
        *,
        norm_weight: Tensor | None = None,
        eps: float = 1e-6,
    ) -> None:
        super().__init__()
        if len(weights) != 3 or len(biases) != 3:
            raise ValueError(f"weights, biases: must be three each, got {len(weights)} and {len(biases)}")
        self.q_proj, self.k_proj, self.v_proj = map(FusedLinear, weights, biases)
        self.eps = eps
        self.register_buffer("norm_weight", own_copy("norm_weight", norm_weight))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        parts = (self.q_proj, self.k_proj, self.v_proj)
        weights, biases = [part.weight for part in parts], [part.bias for part in parts]
        return ops.fused_qkv(x, weights, biases, norm_weight=self.norm_weight, eps=self.eps)

    def _cuda_kernels(self, dtype: torch.dtype, target: Target) -> list[Spec]:
        layouts = tuple(part._layout for part in (self.q_proj, self.k_proj, self.v_proj))
        return LinearPlan(target, dtype, layouts, self.norm_weight is not None, settled=False).specs


class FusedRouter(Router):
    """`ops.fused_router`: a `Router` in one launch, after an optional RMS norm. It has no gradient.

    `options` are those of `Router`. The weight is in the activations' dtype or float32.
    """

    norm_weight: Tensor | None
    _normalizes = True

    def __init__(
        self,
        weight: Tensor,
        top_k: int,
        bias: Tensor | None = None,
        *,
        norm_weight: Tensor | None = None,
        eps: float = 1e-6,
        **options: Any,
    ) -> None:
        super().__init__(weight, top_k, bias, **options)
        self.eps = eps
        self.register_buffer("norm_weight", own_copy("norm_weight", norm_weight))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:  # type: ignore[override]
        """x: [tokens, hidden]. Returns (normalized x, topk_ids, topk_weights), as `Experts` takes them."""
        names = ("norm_weight", "eps", "scoring", "renormalize", "correction_bias", "groups", "kept_groups", "scale")
        options = {name: getattr(self, name) for name in names}
        ids, weights, _, normalized = ops.fused_router(x, self.weight, self.top_k, self.bias, **options)
        return normalized, ids, weights

    def _cuda_kernels(self, dtype: torch.dtype, target: Target) -> list[Spec]:
        rule = RuleParams.of(
            self.num_experts, self.top_k, self.scoring, self.renormalize, self.groups, self.kept_groups
        )
        return router_kernels(target, dtype, self.weight, rule, self.norm_weight is not None)


class CachedAttention(torch.nn.Module):
    """Causal attention with its own cache, for `requests` requests of up to `capacity` tokens.

    The options are those of `ops.decode_attention`. With a window, the cache holds only about that many tokens.
    """

    key_cache: Tensor
    value_cache: Tensor
    q_norm: Tensor | None
    k_norm: Tensor | None
    sinks: Tensor | None

    def __init__(
        self,
        requests: int,
        capacity: int,
        heads: int,
        key_heads: int,
        width: int,
        *,
        rotated: int = 0,
        q_norm: Tensor | None = None,
        k_norm: Tensor | None = None,
        eps: float = 1e-6,
        sinks: Tensor | None = None,
        window: int | None = None,
        scale: float | None = None,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        """rotated: the columns of a head that RoPE turns."""
        super().__init__()
        if key_heads < 1 or heads % key_heads:
            raise ValueError(f"key_heads: must divide the {heads} heads, got {key_heads}")
        if window is not None and window < 1:
            raise ValueError(f"window: must be None or at least 1, got {window}")
        with torch.inference_mode(False):
            like = torch.empty(0, dtype=dtype, device=device)
            cache = LayerCache.empty(like, requests, key_heads, width, capacity, window)
        self.register_buffer("key_cache", cache.keys, persistent=False)
        self.register_buffer("value_cache", cache.values, persistent=False)
        for name, tensor in (("q_norm", q_norm), ("k_norm", k_norm), ("sinks", sinks)):
            self.register_buffer(name, own_copy(name, tensor))
        self.heads, self.key_heads, self.width, self.rotated = heads, key_heads, width, rotated
        self.window, self.eps, self.scale = cache.window, eps, scale

    def _split(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        counts = (("q", q, self.heads), ("k", k, self.key_heads), ("v", v, self.key_heads))
        for name, tensor, count in counts:
            shape = (len(self.key_cache), "tokens", count * self.width)
            check_tensor(name, tensor, (self.key_cache.dtype,), shape, self.key_cache.device)
        q, k, v = (tensor.unflatten(2, (count, self.width)) for _, tensor, count in counts)
        return q, k, v

    def _options(self, cos: Tensor | None, sin: Tensor | None) -> Heads:
        if (given := 0 if cos is None else 2 * cos.shape[-1]) != self.rotated:
            raise ValueError(f"cos: must have angles for the {self.rotated} rotated columns, got them for {given}")
        return Heads(cos, sin, self.q_norm, self.k_norm, self.eps, self.sinks, self.scale)

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, positions: Tensor, cos: Tensor | None = None, sin: Tensor | None = None
    ) -> Tensor:
        """Adds up to 32 tokens a request. q, k, v: [requests, tokens, their heads * width]. Returns q's shape.

        positions: int64 [requests], of each request's first new token.
        """
        options = self._options(cos, sin)._asdict()
        return ops.decode_attention(
            *self._split(q, k, v), self.key_cache, self.value_cache, positions, window=self.window, **options
        ).flatten(2)

    def prefill(
        self, q: Tensor, k: Tensor, v: Tensor, lengths: Tensor, cos: Tensor | None = None, sin: Tensor | None = None
    ) -> Tensor:
        """Starts every request anew, with prompts that are padded on the right to their `lengths`, int64 [requests]."""
        require_tensors(lengths=lengths)
        q, k, v = self._split(q, k, v)
        if self.window is None and q.shape[1] > self.key_cache.shape[2]:
            raise ValueError(f"q: its tokens must fit the capacity of {self.key_cache.shape[2]}, got {q.shape[1]}")
        cache, place = LayerCache(self.key_cache, self.value_cache, self.window), Place(lengths * 0, lengths)
        return cache.prefill(q, k, v, place, self._options(cos, sin)).flatten(2)

    def _cuda_kernels(self, dtype: torch.dtype, target: Target) -> list[Spec]:
        settings = HeadSettings.with_norms(dtype, self.width, self.rotated, self.q_norm, self.k_norm)
        return attention_kernels(target, settings, self.heads // self.key_heads, range(1, MAX_NEW_TOKENS + 1))

    def extra_repr(self) -> str:
        return f"heads={self.heads}, cache={list(self.key_cache.shape)}, rotated={self.rotated}, window={self.window}"
