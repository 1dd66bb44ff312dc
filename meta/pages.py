"""Attention over keys and values in pages."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from .attention import (
    MAX_HEAD_WIDTH,
    MAX_WIDE_HEAD_WIDTH,
    check_decoding,
    check_heads,
    check_projected,
    check_scores,
    check_width,
    norms_whole_tokens,
)
from .checks import activation_dtypes, check_tensor
from .registry import op

PAGE_STEP = 16  # a page holds a multiple of so many tokens
PAGE_DTYPES = (torch.float8_e4m3fn,)  # beside that of the activations
_NEW_TOKENS = "Tensor q, Tensor k, Tensor v, Tensor(a!) pages, Tensor page_table"
_HEADS = (
    "Tensor? cos=None, Tensor? sin=None, Tensor(b!)? page_scales=None, Tensor? q_norm=None, Tensor? k_norm=None, "
    "float eps=1e-06"
)
_SCORES = "Tensor? sinks=None, int? window=None, float? scale=None"


class PagedAttention(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    pages: Tensor
    page_table: Tensor
    positions: Tensor
    cos: Tensor | None = None
    sin: Tensor | None = None
    page_scales: Tensor | None = None
    q_norm: Tensor | None = None
    k_norm: Tensor | None = None
    eps: float = 1e-6
    sinks: Tensor | None = None
    window: int | None = None
    scale: float | None = None
    causal: bool = True
    settled: bool = False


class StorePages(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    pages: Tensor
    page_table: Tensor
    requests: Tensor
    positions: Tensor
    cos: Tensor | None = None
    sin: Tensor | None = None
    page_scales: Tensor | None = None
    q_norm: Tensor | None = None
    k_norm: Tensor | None = None
    eps: float = 1e-6


class AttendPages(NamedTuple):
    q: Tensor
    pages: Tensor
    page_table: Tensor
    requests: Tensor
    positions: Tensor
    page_scales: Tensor | None = None
    sinks: Tensor | None = None
    window: int | None = None
    scale: float | None = None
    distance_bias: Tensor | None = None


PagesCall = PagedAttention | StorePages | AttendPages


class Paged(Protocol):
    """The arguments of an op on pages [pages, ..., page tokens, width]."""

    @property
    def pages(self) -> Tensor: ...
    @property
    def page_table(self) -> Tensor: ...


class PlacedTokens(Paged, Protocol):
    """Those of one that takes any tokens of any requests."""

    @property
    def q(self) -> Tensor: ...
    @property
    def requests(self) -> Tensor: ...
    @property
    def positions(self) -> Tensor: ...


def reach_of(call: PagedAttention | AttendPages) -> int:
    """The most keys that a token sees."""
    listed = call.page_table.shape[1] * call.pages.shape[3]
    return listed if call.window is None else min(call.window, listed)


def as_requests_of_one(call: StorePages) -> StorePages:
    """With the shapes of `paged_attention`: a request for each token."""
    cos, sin = (None if table is None else table[:, None] for table in (call.cos, call.sin))
    return call._replace(q=call.q[:, None], k=call.k[:, None], v=call.v[:, None], cos=cos, sin=sin)


def _check_pages(call: PagesCall, key_heads: int | str, requests: int | str) -> None:
    q, pages = call.q, call.pages
    shape = ("pages", key_heads, 2, "page tokens", q.shape[-1])
    check_tensor("pages", pages, (q.dtype, *PAGE_DTYPES), shape, q.device)
    check_page_memory(pages, call.page_table, requests)
    if (pages.dtype in PAGE_DTYPES) != (call.page_scales is not None):
        given = "none" if call.page_scales is None else "some"
        raise ValueError(f"page_scales: must be given for FP8 pages and only for those, got {given} for {pages.dtype}")
    if call.page_scales is not None:
        check_tensor("page_scales", call.page_scales, (torch.float32,), pages.shape[:4], q.device)
        if not call.page_scales.is_contiguous():
            raise ValueError(f"page_scales: must be contiguous, got strides {call.page_scales.stride()}")
        if q.is_cuda and q.shape[-1] > MAX_HEAD_WIDTH:
            raise ValueError(f"pages: in FP8 on CUDA their heads are at most {MAX_HEAD_WIDTH} wide, got {q.shape[-1]}")


def check_page_memory(pages: Tensor, page_table: Tensor, requests: int | str) -> None:
    """pages: [pages, ..., page tokens, width]."""
    page_tokens = pages.shape[-2]
    if pages.shape[0] < 1 or page_tokens < 1 or page_tokens % PAGE_STEP:
        raise ValueError(f"pages: must be one or more, of a multiple of {PAGE_STEP} tokens, got {list(pages.shape)}")
    if not pages.is_contiguous():
        raise ValueError(f"pages: must be contiguous, got strides {pages.stride()}")
    check_tensor("page_table", page_table, (torch.int32,), (requests, "columns"), pages.device)
    if not 1 <= page_table.shape[1] * page_tokens <= 1 << 30:
        raise ValueError(f"page_table: a row must list 1..{1 << 30} tokens, got {page_table.shape[1]} pages")


def check_places(call: PlacedTokens) -> None:
    for name, tensor in (("requests", call.requests), ("positions", call.positions)):
        check_tensor(name, tensor, (torch.int64,), call.q.shape[:1], call.q.device)
    if call.page_table.shape[0] < 1:
        raise ValueError(f"page_table: must have a row, got shape {list(call.page_table.shape)}")


@op(
    f"({_NEW_TOKENS}, Tensor positions, {_HEADS}, {_SCORES}, bool causal=True, bool settled=False) -> Tensor",
    record=PagedAttention,
)
def paged_attention(call: PagedAttention) -> Tensor:
    q = call.q
    check_projected(call, ("requests", "tokens"))
    _check_pages(call, call.k.shape[2], q.shape[0])
    check_tensor("positions", call.positions, (torch.int64,), q.shape[:1], q.device)
    check_heads(call, q.shape[:2])
    check_decoding(q)
    check_scores(call)
    return q.new_empty(q.shape)


@op(f"({_NEW_TOKENS}, Tensor requests, Tensor positions, {_HEADS}) -> (Tensor, Tensor)", record=StorePages)
def store_pages(call: StorePages) -> tuple[Tensor, Tensor]:
    check_projected(call, ("tokens",))
    _check_pages(call, call.k.shape[1], "requests")
    check_places(call)
    check_heads(call, call.q.shape[:1], MAX_WIDE_HEAD_WIDTH)
    if call.q.is_cuda and call.q.shape[2] > MAX_HEAD_WIDTH and norms_whole_tokens(call):
        raise ValueError(f"q_norm: on CUDA, heads wider than {MAX_HEAD_WIDTH} are each normalized alone, got one norm")
    return call.q.new_empty(call.q.shape), call.q.new_empty(call.k.shape)


@op(
    "(Tensor q, Tensor pages, Tensor page_table, Tensor requests, Tensor positions, Tensor? page_scales=None, "
    f"{_SCORES}, Tensor? distance_bias=None) -> Tensor",
    record=AttendPages,
)
def attend_pages(call: AttendPages) -> Tensor:
    q = call.q
    check_tensor("q", q, activation_dtypes(q.device), ("tokens", "heads", "width"), q.device)
    _check_pages(call, "key heads", "requests")
    if min(q.shape[1], call.pages.shape[1]) < 1 or q.shape[1] % call.pages.shape[1]:
        raise ValueError(f"pages: their heads must divide the {q.shape[1]} of q, got {call.pages.shape[1]}")
    check_places(call)
    check_width(q, 0, MAX_WIDE_HEAD_WIDTH)
    check_scores(call)
    if (bias := call.distance_bias) is not None:
        check_tensor("distance_bias", bias, (q.dtype,), (*q.shape[:2], "distances"), q.device)
        if q.is_cuda and call.page_scales is not None:
            raise ValueError(f"distance_bias: on CUDA it needs pages of 16 bits, got {call.pages.dtype}")
    return q.new_empty(q.shape)
