"""Attention with its own cache: a ring for each request, or pages for all."""

from typing import Any

import torch
from torch import Tensor

from .. import ops
from .._cuda.attention.decode_attention import RingDecode
from .._cuda.attention.heads import HeadSettings, PageSettings
from .._cuda.attention.latents import latent_kernels
from .._cuda.attention.paged_attention import paged_kernels
from .._cuda.attention.prepare_attention import PrepareKernel
from .._prompt_attention import attend_prompt
from .._runtime.spec import Spec
from .._runtime.target import Target
from ..meta.attention import MAX_HEAD_WIDTH, MAX_NEW_TOKENS
from ..meta.checks import as_integer, check_tensor, require_tensors
from ..meta.pages import PAGE_STEP
from ._shared import WithCache, check_counts, own_copy

_TOKEN_COUNTS = range(1, MAX_NEW_TOKENS + 1)


def check_pages(pages: int, page_tokens: int) -> None:
    check_counts(pages=pages)
    if as_integer("page_tokens", page_tokens) < 1 or page_tokens % PAGE_STEP:
        raise ValueError(f"page_tokens: must be a positive multiple of {PAGE_STEP}, got {page_tokens}")


def checked_window(window: int | None) -> int | None:
    if window is not None and (window := as_integer("window", window)) < 1:
        raise ValueError(f"window: must be None or at least 1, got {window}")
    return window


def check_angles(cos: Tensor | None, rotated: int) -> None:
    if (given := 0 if cos is None else 2 * cos.shape[-1]) != rotated:
        raise ValueError(f"cos: must have angles for the {rotated} rotated columns, got them for {given}")


def empty_pages(
    shape: tuple[int, ...], fp8: bool, dtype: torch.dtype | None, device: torch.device | str | None
) -> tuple[Tensor, Tensor | None]:
    """With their scales' bits. FP8 is held as integers, so that a change of dtype leaves it alone."""
    with torch.inference_mode(False):
        pages = torch.empty(shape, dtype=torch.uint8 if fp8 else dtype, device=device)
        return pages, torch.empty(shape[:-1], dtype=torch.int32, device=device) if fp8 else None


def pages_and_scales(pages: Tensor, scale_bits: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """A module's buffers, as the ops take them."""
    if scale_bits is None:
        return pages, None
    return pages.view(torch.float8_e4m3fn), scale_bits.view(torch.float32)


def times_each_head(heads: Tensor, matrices: Tensor) -> Tensor:
    """[tokens, heads, K] and [heads, K, N] give [tokens, heads, N]."""
    return torch.bmm(heads.transpose(0, 1), matrices).transpose(0, 1)


class _Attention(WithCache):
    """What a layer does to its heads, whatever its cache."""

    q_norm: Tensor | None
    k_norm: Tensor | None
    sinks: Tensor | None

    def _set_heads(self, heads: int, key_heads: int, width: int, rotated: int, **tensors: Tensor | None) -> None:
        check_counts(heads=heads, key_heads=key_heads, width=width)
        if heads % key_heads:
            raise ValueError(f"key_heads: must divide the {heads} heads, got {key_heads}")
        self.heads = heads
        self.key_heads = key_heads
        self.width = width
        self.rotated = as_integer("rotated", rotated)
        for name, tensor in tensors.items():
            self.register_buffer(name, own_copy(name, tensor))

    def _set_scores(self, eps: float, window: int | None, scale: float | None) -> None:
        self.eps = eps
        self.window = checked_window(window)
        self.scale = scale

    def _split(
        self, projected: tuple[Tensor, Tensor, Tensor], lead: tuple[int | str, ...], like: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        counts = (self.heads, self.key_heads, self.key_heads)
        for name, tensor, count in zip("qkv", projected, counts, strict=True):
            check_tensor(name, tensor, (like.dtype,), (*lead, count * self.width), like.device)
        q, k, v = (tensor.unflatten(-1, (count, self.width)) for tensor, count in zip(projected, counts, strict=True))
        return q, k, v

    def _before_scores(self, cos: Tensor | None, sin: Tensor | None) -> dict[str, Any]:
        check_angles(cos, self.rotated)
        return {"cos": cos, "sin": sin, "q_norm": self.q_norm, "k_norm": self.k_norm, "eps": self.eps}

    def _scores(self) -> dict[str, Any]:
        return {"sinks": self.sinks, "window": self.window, "scale": self.scale}

    def _head_settings(self, dtype: torch.dtype) -> HeadSettings:
        return HeadSettings.with_norms(dtype, self.width, self.rotated, self.q_norm, self.k_norm)


class CachedAttention(_Attention):
    """Causal attention with its own cache, for `requests` requests of up to `capacity` tokens. Past that it gives NaN.

    The options are those of `ops.decode_attention`. With a window, the cache holds only about that many tokens.
    """

    key_cache: Tensor
    value_cache: Tensor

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
        self._set_heads(heads, key_heads, width, rotated, q_norm=q_norm, k_norm=k_norm, sinks=sinks)
        self._set_scores(eps, window, scale)
        check_counts(requests=requests, capacity=capacity)
        if self.window is not None and self.window < capacity:
            capacity = self.window + 2 * MAX_NEW_TOKENS  # room for the new tokens, and for taking as many back
        else:
            self.window = None
        with torch.inference_mode(False):
            for name in ("key_cache", "value_cache"):
                cache = torch.empty(requests, key_heads, capacity, width, dtype=dtype, device=device)
                self.register_buffer(name, cache, persistent=False)

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, positions: Tensor, cos: Tensor | None = None, sin: Tensor | None = None
    ) -> Tensor:
        """Adds up to 32 tokens a request. q, k, v: [requests, tokens, their heads * width]. Returns q's shape.

        positions: int64 [requests], of each request's first new token.
        """
        heads = self._split((q, k, v), (len(self.key_cache), "tokens"), self.key_cache)
        options = self._before_scores(cos, sin) | self._scores()
        return ops.decode_attention(*heads, self.key_cache, self.value_cache, positions, **options).flatten(2)

    def prefill(
        self, q: Tensor, k: Tensor, v: Tensor, lengths: Tensor, cos: Tensor | None = None, sin: Tensor | None = None
    ) -> Tensor:
        """Starts every request anew, with prompts that are padded on the right to their `lengths`, int64 [requests]."""
        require_tensors(lengths=lengths)
        q, k, v = self._split((q, k, v), (len(self.key_cache), "tokens"), self.key_cache)
        if self.window is None and q.shape[1] > self.key_cache.shape[2]:
            raise ValueError(f"q: its tokens must fit the capacity of {self.key_cache.shape[2]}, got {q.shape[1]}")
        caches = (self.key_cache, self.value_cache)
        q, k = ops.prepare_attention(q, k, v, *caches, lengths * 0, lengths=lengths, **self._before_scores(cos, sin))
        is_padding = torch.arange(q.shape[1], device=q.device) >= lengths[:, None]
        k, v = (each.masked_fill(is_padding[..., None, None], 0) for each in (k, v))  # a weight of 0 would keep a NaN
        return attend_prompt(q, k, v, **self._scores()).flatten(2)

    def _cuda_kernels(self, dtype: torch.dtype, target: Target) -> list[Spec]:
        settings = self._head_settings(dtype)
        return [
            *RingDecode.family(target, settings, self.heads // self.key_heads, _TOKEN_COUNTS),
            PrepareKernel(settings),
        ]

    def extra_repr(self) -> str:
        return f"heads={self.heads}, cache={list(self.key_cache.shape)}, rotated={self.rotated}, window={self.window}"


class PagedAttention(_Attention):
    """Causal attention over `pages` pages of `page_tokens` tokens, which the caller's table hands out to requests.

    The options are those of `ops.paged_attention`. fp8: keeps keys and values in float8_e4m3fn, with their scales.
    """

    pages: Tensor
    scale_bits: Tensor | None

    def __init__(
        self,
        pages: int,
        page_tokens: int,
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
        fp8: bool = False,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        """rotated: the columns of a head that RoPE turns."""
        super().__init__()
        check_pages(pages, page_tokens)
        self._set_heads(heads, key_heads, width, rotated, q_norm=q_norm, k_norm=k_norm, sinks=sinks)
        self._set_scores(eps, window, scale)
        held, scale_bits = empty_pages((pages, key_heads, 2, page_tokens, width), fp8, dtype, device)
        self.register_buffer("pages", held, persistent=False)
        self.register_buffer("scale_bits", scale_bits, persistent=False)

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        page_table: Tensor,
        positions: Tensor,
        cos: Tensor | None = None,
        sin: Tensor | None = None,
    ) -> Tensor:
        """Adds up to 32 tokens a request. q, k, v: [requests, tokens, their heads * width]. Returns q's shape."""
        heads = self._split((q, k, v), ("requests", "tokens"), q)
        if self.width > MAX_HEAD_WIDTH:
            return self._as_prompts(q, k, v, page_table, positions, cos, sin)
        pages, scales = pages_and_scales(self.pages, self.scale_bits)
        options = self._before_scores(cos, sin) | self._scores()
        return ops.paged_attention(*heads, pages, page_table, positions, page_scales=scales, **options).flatten(2)

    def _as_prompts(
        self, q: Tensor, k: Tensor, v: Tensor, page_table: Tensor, positions: Tensor, *angles: Tensor | None
    ) -> Tensor:
        """`paged_attention` takes no wider heads on CUDA."""
        check_tensor("positions", positions, (torch.int64,), q.shape[:1], q.device)
        requests = torch.arange(q.shape[0], device=q.device).repeat_interleave(q.shape[1])
        own = (positions[:, None] + torch.arange(q.shape[1], device=q.device)).masked_fill(positions[:, None] < 0, -1)
        cos, sin = (None if table is None else table.flatten(0, 1) for table in angles)
        tokens = (q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1))
        return self.prefill(*tokens, page_table, requests, own.flatten(), cos, sin).view(q.shape)

    def prefill(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        page_table: Tensor,
        requests: Tensor,
        positions: Tensor,
        cos: Tensor | None = None,
        sin: Tensor | None = None,
        *,
        distance_bias: Tensor | None = None,
    ) -> Tensor:
        """Adds any tokens of any requests, as `ops.store_pages` takes them. q, k, v: [tokens, their heads * width].

        distance_bias: as in `ops.attend_pages`.
        """
        heads = self._split((q, k, v), ("tokens",), q)
        pages, scales = pages_and_scales(self.pages, self.scale_bits)
        places = (pages, page_table, requests, positions)
        q, _ = ops.store_pages(*heads, *places, page_scales=scales, **self._before_scores(cos, sin))
        return ops.attend_pages(q, *places, page_scales=scales, distance_bias=distance_bias, **self._scores()).flatten(
            1
        )

    def _cuda_kernels(self, dtype: torch.dtype, target: Target) -> list[Spec]:
        pages = PageSettings(self.pages.shape[3], fp8=self.scale_bits is not None)
        return paged_kernels(target, self._head_settings(dtype), self.heads // self.key_heads, pages, _TOKEN_COUNTS)

    def extra_repr(self) -> str:
        return f"heads={self.heads}, pages={list(self.pages.shape)}, rotated={self.rotated}, window={self.window}"


class LatentAttention(WithCache):
    """Latent attention over `pages` pages of `page_tokens` tokens, which hold only the compressed keys and values.

    expansion: [heads * (key_width + value width), rank], from a latent to each head's key and value: `kv_b_proj`.
    key_width, rotated: the columns of a head's key that come from the latent, and those that all heads share.
    scale: by default (key_width + rotated)^-0.5. The other options are those of `ops.store_latents`.
    """

    expansion: Tensor
    norm_weight: Tensor
    pages: Tensor

    def __init__(
        self,
        pages: int,
        page_tokens: int,
        heads: int,
        key_width: int,
        rotated: int,
        expansion: Tensor,
        norm_weight: Tensor,
        *,
        eps: float = 1e-6,
        scale: float | None = None,
        interleaved: bool = False,
    ) -> None:
        super().__init__()
        require_tensors(expansion=expansion, norm_weight=norm_weight)
        check_pages(pages, page_tokens)
        check_counts(heads=heads, key_width=key_width)
        if expansion.dim() != 2 or len(expansion) % heads or len(expansion) <= heads * key_width:
            raise ValueError(
                f"expansion: shape must be [{heads} * ({key_width} + value width), rank], got {list(expansion.shape)}"
            )
        self.heads = heads
        self.key_width = key_width
        self.rotated = as_integer("rotated", rotated)
        self.eps = eps
        self.scale = (key_width + rotated) ** -0.5 if scale is None else scale
        self.interleaved = interleaved
        self.register_buffer("expansion", own_copy("expansion", expansion))
        self.register_buffer("norm_weight", own_copy("norm_weight", norm_weight))
        with torch.inference_mode(False):
            held = expansion.new_empty(pages, page_tokens, expansion.shape[1] + rotated)
        self.register_buffer("pages", held, persistent=False)

    def forward(
        self,
        q: Tensor,
        kv: Tensor,
        page_table: Tensor,
        requests: Tensor,
        positions: Tensor,
        cos: Tensor | None = None,
        sin: Tensor | None = None,
    ) -> Tensor:
        """Adds any tokens of any requests. q: [tokens, heads * (key_width + rotated)]; kv: [tokens, rank + rotated].

        Returns [tokens, heads * value width].
        """
        columns = self.heads * (self.key_width + self.rotated)
        check_tensor("q", q, (self.pages.dtype,), ("tokens", columns), self.pages.device)
        plain, turning = q.unflatten(1, (self.heads, -1)).tensor_split((self.key_width,), 2)
        to_keys, to_values = self.expansion.unflatten(0, (self.heads, -1)).tensor_split((self.key_width,), 1)
        places = (self.pages, page_table, requests, positions)
        turned = ops.store_latents(
            turning, kv, *places, self.norm_weight, cos, sin, eps=self.eps, interleaved=self.interleaved
        )
        latents = ops.attend_latents(times_each_head(plain, to_keys), turned, *places, self.scale)
        return times_each_head(latents, to_values.mT).flatten(1)

    def _cuda_kernels(self, dtype: torch.dtype, target: Target) -> list[Spec]:
        return latent_kernels(target, dtype, len(self.norm_weight), self.rotated, self.pages.shape[1])

    def extra_repr(self) -> str:
        return f"heads={self.heads}, pages={list(self.pages.shape)}, rotated={self.rotated}"
