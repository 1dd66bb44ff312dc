"""Attention over a cache of keys and values."""

from typing import NamedTuple

import torch
from torch import Tensor

from .checks import FLOAT_DTYPES, activation_dtypes, check_finite, check_tensor
from .decoder import check_eps
from .registry import op

MAX_NEW_TOKENS = 32
MAX_HEAD_WIDTH = 128
_MAX_CAPACITY = 1 << 30
_NEW_TOKENS = (
    "Tensor q, Tensor k, Tensor v, Tensor(a!) key_cache, Tensor(b!) value_cache, Tensor positions, Tensor? cos=None, "
    "Tensor? sin=None, Tensor? q_norm=None, Tensor? k_norm=None, float eps=1e-06"
)


class PrepareAttention(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    key_cache: Tensor
    value_cache: Tensor
    positions: Tensor
    cos: Tensor | None = None
    sin: Tensor | None = None
    q_norm: Tensor | None = None
    k_norm: Tensor | None = None
    eps: float = 1e-6
    lengths: Tensor | None = None
    cache_rows: Tensor | None = None


class DecodeAttention(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    key_cache: Tensor
    value_cache: Tensor
    positions: Tensor
    cos: Tensor | None = None
    sin: Tensor | None = None
    q_norm: Tensor | None = None
    k_norm: Tensor | None = None
    eps: float = 1e-6
    sinks: Tensor | None = None
    window: int | None = None
    scale: float | None = None
    causal: bool = True
    settled: bool = False

    @property
    def reach(self) -> int:
        """The most keys that a token sees."""
        return self.window or self.key_cache.shape[2]

    @property
    def score_scale(self) -> float:
        return self.q.shape[3] ** -0.5 if self.scale is None else self.scale


NewTokens = PrepareAttention | DecodeAttention


def kernels_take(width: int, rotated: int) -> bool:
    return width % 16 == 0 and width <= MAX_HEAD_WIDTH and rotated % 16 == 0


def norms_whole_tokens(call: NewTokens) -> bool:
    return any(norm is not None and norm.shape != call.q.shape[3:] for norm in (call.q_norm, call.k_norm))


def _check_rotation(call: NewTokens) -> int:
    """Returns the number of columns that turn."""
    if call.cos is None or call.sin is None:
        if call.cos is not call.sin:
            raise ValueError(f"{'cos' if call.cos is None else 'sin'}: cos and sin must be given together, got None")
        return 0
    lead = call.q.shape[:1] if call.cos.dim() == 3 else ()
    check_tensor("cos", call.cos, (torch.float32,), (*lead, "positions", "angles"), call.q.device)
    check_tensor("sin", call.sin, (torch.float32,), call.cos.shape, call.q.device)
    if call.cos.shape[-2] < 1 or not 1 <= call.cos.shape[-1] <= call.q.shape[3] // 2:
        raise ValueError(f"cos: must have rows of 1..{call.q.shape[3] // 2} angles, got {list(call.cos.shape)}")
    return 2 * call.cos.shape[-1]


def _check_new_tokens(call: NewTokens, cache_requests: int | str) -> None:
    q, device = call.q, call.q.device
    check_tensor("q", q, activation_dtypes(device), ("requests", "tokens", "heads", "width"), device)
    requests, tokens, heads, width = q.shape
    check_tensor("k", call.k, (q.dtype,), (requests, tokens, "key heads", width), device)
    check_tensor("v", call.v, (q.dtype,), call.k.shape, device)
    key_heads = call.k.shape[2]
    if key_heads < 1 or heads % key_heads:
        raise ValueError(f"k: its heads must divide the {heads} of q, got {key_heads}")
    check_tensor("key_cache", call.key_cache, (q.dtype,), (cache_requests, key_heads, "capacity", width), device)
    check_tensor("value_cache", call.value_cache, (q.dtype,), call.key_cache.shape, device)
    for name, cache in (("key_cache", call.key_cache), ("value_cache", call.value_cache)):
        if not cache.is_contiguous():
            raise ValueError(f"{name}: must be contiguous, got strides {cache.stride()}")
    if not 1 <= call.key_cache.shape[2] <= _MAX_CAPACITY:
        raise ValueError(f"key_cache: its capacity must lie in 1..{_MAX_CAPACITY}, got {call.key_cache.shape[2]}")
    check_tensor("positions", call.positions, (torch.int64,), (requests,), device)
    rotated = _check_rotation(call)
    if q.is_cuda and not kernels_take(width, rotated):
        raise ValueError(
            f"q: on CUDA a head's width, at most {MAX_HEAD_WIDTH}, and its rotated part must be multiples of 16, "
            f"got {width} and {rotated}"
        )
    check_eps(call.eps)
    for name, norm, count in (("q_norm", call.q_norm, heads), ("k_norm", call.k_norm, key_heads)):
        if norm is not None:
            check_tensor(name, norm, (q.dtype,), (count * width if norms_whole_tokens(call) else width,), device)


@op(f"({_NEW_TOKENS}, Tensor? lengths=None, Tensor? cache_rows=None) -> (Tensor, Tensor)", record=PrepareAttention)
def prepare_attention(call: PrepareAttention) -> tuple[Tensor, Tensor]:
    q = call.q
    _check_new_tokens(call, q.shape[0] if call.cache_rows is None and q.dim() else "requests")
    for name, tensor in (("lengths", call.lengths), ("cache_rows", call.cache_rows)):
        if tensor is not None:
            check_tensor(name, tensor, (torch.int64,), q.shape[:1], q.device)
    return q.new_empty(q.shape), q.new_empty(call.k.shape)


@op(
    f"({_NEW_TOKENS}, Tensor? sinks=None, int? window=None, float? scale=None, bool causal=True, bool settled=False) "
    "-> Tensor",
    record=DecodeAttention,
)
def decode_attention(call: DecodeAttention) -> Tensor:
    q = call.q
    _check_new_tokens(call, q.shape[0] if q.dim() else "requests")
    tokens, capacity = q.shape[1], call.key_cache.shape[2]
    if not 1 <= tokens <= MAX_NEW_TOKENS or q.shape[2] < 1:
        raise ValueError(f"q: a request must have heads, and 1..{MAX_NEW_TOKENS} new tokens, got {list(q.shape)}")
    if call.window is not None and call.window < 1:
        raise ValueError(f"window: must be None or at least 1, got {call.window}")
    if capacity < (needed := (call.window or 1) + tokens - 1):
        raise ValueError(f"key_cache: must hold the window and the new tokens, {needed} keys, got {capacity}")
    if call.sinks is not None:
        check_tensor("sinks", call.sinks, FLOAT_DTYPES, q.shape[2:3], q.device)
    check_finite("scale", call.score_scale)
    return q.new_empty(q.shape)
