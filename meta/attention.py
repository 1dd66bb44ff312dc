"""Attention over a cache of keys and values."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from .checks import FLOAT_DTYPES, activation_dtypes, check_finite, check_tensor
from .decoder import check_eps
from .registry import op

MAX_NEW_TOKENS = 32
MAX_HEAD_WIDTH = 128
MAX_WIDE_HEAD_WIDTH = 512  # of `store_pages` and `attend_pages`
_MAX_CAPACITY = 1 << 30
ANY_POSITION = _MAX_CAPACITY + 2 * MAX_NEW_TOKENS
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


RingCall = PrepareAttention | DecodeAttention


class NewTokens(Protocol):
    """The arguments of an op that normalizes and rotates heads, whatever its cache."""

    @property
    def q(self) -> Tensor: ...
    @property
    def k(self) -> Tensor: ...
    @property
    def v(self) -> Tensor: ...
    @property
    def positions(self) -> Tensor: ...
    @property
    def cos(self) -> Tensor | None: ...
    @property
    def sin(self) -> Tensor | None: ...
    @property
    def q_norm(self) -> Tensor | None: ...
    @property
    def k_norm(self) -> Tensor | None: ...
    @property
    def eps(self) -> float: ...


class Scores(Protocol):
    """The arguments of an op that attends."""

    @property
    def q(self) -> Tensor: ...
    @property
    def sinks(self) -> Tensor | None: ...
    @property
    def window(self) -> int | None: ...
    @property
    def scale(self) -> float | None: ...


def kernels_take(width: int, rotated: int, most: int = MAX_HEAD_WIDTH) -> bool:
    return width % 16 == 0 and width <= most and rotated % 16 == 0


def norms_whole_tokens(call: NewTokens) -> bool:
    return any(norm is not None and norm.shape != call.q.shape[-1:] for norm in (call.q_norm, call.k_norm))


def score_scale(call: Scores) -> float:
    return call.q.shape[-1] ** -0.5 if call.scale is None else call.scale


def window_of(call: Scores) -> int:
    """No window is one that holds every position."""
    return min(call.window or ANY_POSITION, ANY_POSITION)


def check_projected(call: NewTokens, lead: tuple[str, ...]) -> None:
    """lead: the names of the dimensions before the heads."""
    q = call.q
    check_tensor("q", q, activation_dtypes(q.device), (*lead, "heads", "width"), q.device)
    check_tensor("k", call.k, (q.dtype,), (*q.shape[:-2], "key heads", q.shape[-1]), q.device)
    check_tensor("v", call.v, (q.dtype,), call.k.shape, q.device)
    if call.k.shape[-2] < 1 or q.shape[-2] % call.k.shape[-2]:
        raise ValueError(f"k: its heads must divide the {q.shape[-2]} of q, got {call.k.shape[-2]}")


def check_width(q: Tensor, rotated: int, most: int) -> None:
    if q.is_cuda and not kernels_take(q.shape[-1], rotated, most):
        raise ValueError(
            f"q: on CUDA a head's width, at most {most}, and its rotated part must be multiples of 16, "
            f"got {q.shape[-1]} and {rotated}"
        )


def check_heads(call: NewTokens, angle_rows: Sequence[int | str], most_width: int = MAX_HEAD_WIDTH) -> None:
    """Checks the rotation and the norms. angle_rows: the shape of `cos` before its angles."""
    q, width = call.q, call.q.shape[-1]
    if call.cos is None or call.sin is None:
        if call.cos is not call.sin:
            raise ValueError(f"{'cos' if call.cos is None else 'sin'}: cos and sin must be given together, got None")
        check_width(q, 0, most_width)
    else:
        check_tensor("cos", call.cos, (torch.float32,), (*angle_rows, "angles"), q.device)
        check_tensor("sin", call.sin, (torch.float32,), call.cos.shape, q.device)
        lacks_rows = isinstance(angle_rows[-1], str) and call.cos.shape[-2] < 1
        if lacks_rows or not 1 <= call.cos.shape[-1] <= width // 2:
            raise ValueError(f"cos: must have rows of 1..{width // 2} angles, got {list(call.cos.shape)}")
        check_width(q, 2 * call.cos.shape[-1], most_width)
    check_eps(call.eps)
    for name, norm, count in (("q_norm", call.q_norm, q.shape[-2]), ("k_norm", call.k_norm, call.k.shape[-2])):
        if norm is not None:
            check_tensor(name, norm, (q.dtype,), (count * width if norms_whole_tokens(call) else width,), q.device)


def check_decoding(q: Tensor) -> None:
    if not 1 <= q.shape[1] <= MAX_NEW_TOKENS or q.shape[2] < 1:
        raise ValueError(f"q: a request must have heads, and 1..{MAX_NEW_TOKENS} new tokens, got {list(q.shape)}")


def check_scores(call: Scores) -> None:
    if call.window is not None and call.window < 1:
        raise ValueError(f"window: must be None or at least 1, got {call.window}")
    if call.sinks is not None:
        check_tensor("sinks", call.sinks, FLOAT_DTYPES, call.q.shape[-2:-1], call.q.device)
    check_finite("scale", score_scale(call))


def _check_ring(call: RingCall, has_own_rows: bool) -> None:
    """has_own_rows: the call says where each request lies in the cache."""
    check_projected(call, ("requests", "tokens"))
    q, device = call.q, call.q.device
    shape = ("requests" if has_own_rows else q.shape[0], call.k.shape[2], "capacity", q.shape[3])
    check_tensor("key_cache", call.key_cache, (q.dtype,), shape, device)
    check_tensor("value_cache", call.value_cache, (q.dtype,), call.key_cache.shape, device)
    for name, cache in (("key_cache", call.key_cache), ("value_cache", call.value_cache)):
        if not cache.is_contiguous():
            raise ValueError(f"{name}: must be contiguous, got strides {cache.stride()}")
    if not 1 <= call.key_cache.shape[2] <= _MAX_CAPACITY:
        raise ValueError(f"key_cache: its capacity must lie in 1..{_MAX_CAPACITY}, got {call.key_cache.shape[2]}")
    check_tensor("positions", call.positions, (torch.int64,), q.shape[:1], device)
    has_own_tables = call.cos is not None and call.cos.dim() == 3
    check_heads(call, (q.shape[0], "positions") if has_own_tables else ("positions",))


@op(f"({_NEW_TOKENS}, Tensor? lengths=None, Tensor? cache_rows=None) -> (Tensor, Tensor)", record=PrepareAttention)
def prepare_attention(call: PrepareAttention) -> tuple[Tensor, Tensor]:
    q = call.q
    _check_ring(call, has_own_rows=call.cache_rows is not None)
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
    _check_ring(call, has_own_rows=False)
    check_decoding(call.q)
    check_scores(call)
    capacity = call.key_cache.shape[2]
    if capacity < (needed := (call.window or 1) + call.q.shape[1] - 1):
        raise ValueError(f"key_cache: must hold the window and the new tokens, {needed} keys, got {capacity}")
    return call.q.new_empty(call.q.shape)
