"""A model's own code on transformers' static cache, so that a step can be a CUDA graph."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..experts import require_transformers
from ..fingerprint import fingerprint, frozen
from .parts import can_run_in_parts, part_tokens
from .passes import (
    AfterPass,
    OwnCache,
    Padded,
    cache_keyword,
    forward_options,
    keywords,
    masks_windows,
    needs_growing_cache,
    rollback_error,
)

# A window's layer counts its tokens in Python, so one of full length takes its place. The masks keep the window.
_WITHOUT_WINDOW = {
    "StaticSlidingWindowLayer": "StaticLayer",
    "StaticSlidingWindowCompressedLayer": "StaticCompressedLayer",
    "LinearAttentionAndStaticSlidingWindowAttentionLayer": "LinearAttentionAndStaticFullAttentionLayer",
}
_KNOWN_LAYERS = {*_WITHOUT_WINDOW, *_WITHOUT_WINDOW.values(), "LinearAttentionLayer", "DummyLayer"}
_LENGTH_DIMS = {"keys": (2,), "values": (2,), "compressed_states": (1,), "mask": (1,)}


def static_obstacle(model: Any) -> str | None:
    if cache_keyword(model) is None or not model._supports_default_dynamic_cache():
        return "the model has a cache of its own"
    if reason := needs_growing_cache(model):
        return reason
    try:
        layers = require_transformers().StaticCache(config=model.config, max_cache_len=1).layers
    except (KeyError, AttributeError, TypeError, ValueError):
        return "transformers has no static cache for the model"
    if others := sorted({type(layer).__name__ for layer in layers} - _KNOWN_LAYERS):
        return f"its cache has a {others[0]}"
    if any(type(layer).__name__ in _WITHOUT_WINDOW for layer in layers) and not masks_windows(model):
        return "only its cache keeps to its sliding_window"
    # An index scores the whole capacity, and its top-k breaks ties by that length. Only a graph pays for that.
    if model.device.type != "cuda" and any(hasattr(layer, "compressed_states") for layer in layers):
        return "its cache has an index"
    has_linear_layers = any(hasattr(layer, "conv_states") for layer in layers)
    if not (model._can_compile_fullgraph or model._supports_attention_backend or has_linear_layers):
        return "the model does not declare that it runs on a static cache"
    keeps_state = getattr(model, "_is_stateful", False) and not has_linear_layers
    return "the model keeps state outside its cache" if keeps_state else None


@functools.cache
def _cache_class() -> Any:
    class Cache(require_transformers().StaticCache):  # type: ignore[misc]
        def get_query_offset(self, layer_idx: int = 0) -> Any:
            """A copy of the counter, since Inkling reads it only after its update."""
            return self.get_seq_length(layer_idx) + 0

        def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
            """From a tensor's shape, since a compiled step would hold only for one value of a layer's number."""
            return self.mask.shape[1], 0

        def get_max_length(self, layer_idx: int | None = None) -> int:
            return self.mask.shape[1]

    return Cache


def _new_cache(model: Any, capacity: int) -> Any:
    transformers = require_transformers()
    cache = _cache_class()(config=model.config, max_cache_len=capacity)
    for index, layer in enumerate(cache.layers):
        if name := _WITHOUT_WINDOW.get(type(layer).__name__):
            states = {"number_of_states": layer.number_of_states} if hasattr(layer, "number_of_states") else {}
            cache.layers[index] = getattr(transformers.cache_utils, name)(max_cache_len=capacity, **states)
    return cache


def _tensors(layer: Any) -> Iterator[tuple[str, Tensor]]:
    for name, value in vars(layer).items():
        for each in value.values() if isinstance(value, dict) else (value,):
            if isinstance(each, Tensor):
                yield name, each


class StaticCache(OwnCache):
    """The prompts are padded on the left, so that all requests write the same slot."""

    path = "static"

    def __init__(self, model: Any, requests: int, capacity: int, drafts: bool) -> None:
        self._cache = _new_cache(model, capacity)
        self._keyword = cache_keyword(model) or ""
        self._options = forward_options(model)
        self._takes = keywords(model)
        self._mask = torch.ones(requests, capacity, dtype=torch.int64, device=model.device)
        self._cache.mask = self._mask
        self._last_position = torch.zeros((), dtype=torch.int64, device=model.device)
        self._has_only_keys = all(type(layer).__name__ in ("StaticLayer", "DummyLayer") for layer in self._cache.layers)
        self._has_keys = any(hasattr(layer, "max_cache_len") for layer in self._cache.layers)
        self._counters: list[Tensor] = []
        self._convolved: list[tuple[Tensor, Tensor]] = []  # the step's states, each with all that it was cut from
        if drafts:
            for layer in self._cache.layers:
                if hasattr(layer, "update_conv_state"):
                    layer.update_conv_state = functools.partial(_note_convolution, self._convolved, layer)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for layer in self._cache.layers for _, tensor in _tensors(layer))

    def python_state(self, model: Any) -> Any:
        return frozen([vars(layer) for layer in self._cache.layers]), fingerprint(model).value

    def can_reuse(self, requests: int) -> bool:
        return requests == 1 and self._has_only_keys

    def prefill(
        self, model: Any, prompts: Padded, kept: int, total: int, drafts: bool, after_pass: AfterPass
    ) -> Tensor:
        ids, mask, positions = prompts
        width = ids.shape[1]
        self._mask.fill_(1)[:, :width] = mask
        self._last_position.fill_(total - 2)
        if kept:
            for counter in self._counters:
                counter.fill_(kept)
        else:
            self._cache.reset()
        in_parts = can_run_in_parts(model, width, self._has_only_keys)
        size = part_tokens(model, *self._mask.shape) if in_parts else width
        for start in range(kept, width, size):
            end = min(width, start + size)
            # ALiBi needs a mask as long as the cache, and recurrent layers one that ends with their tokens.
            seen = self._mask if self._has_only_keys else mask[:, :end]
            logits = self._run(model, ids[:, start:end], seen, positions[:, start:end], keep=1)
            after_pass(positions[:, start:end], mask[:, start:end])
        named = [each for layer in self._cache.layers for each in _tensors(layer)]
        if drafts and any(name in ("recurrent_states", "compression_tails") for name, _ in named):
            raise rollback_error(model)
        self._counters = [tensor for name, tensor in named if "cumulative_length" in name]
        return logits[:, -1:]

    def _run(self, model: Any, ids: Tensor, mask: Tensor | None, positions: Tensor, keep: int) -> Tensor:
        given = {"attention_mask": mask, "position_ids": positions, "logits_to_keep": keep}
        options = {name: value for name, value in given.items() if name in self._takes}
        return model(input_ids=ids, **options, **self._options, **{self._keyword: self._cache}).logits

    def step(self, model: Any, ids: Tensor, positions: Tensor) -> Tensor:
        self._convolved.clear()
        # Drafts can reach past the model's last position. They are never emitted.
        mask = self._mask if self._has_keys else None
        return self._run(model, ids, mask, positions.minimum(self._last_position), keep=0)

    def compiled_step(self, model: Any, ids: Tensor, positions: Tensor) -> Tensor:
        """The same through torch.compile. One build serves every capacity, and every count of requests above one."""
        named = [each for layer in self._cache.layers for each in _tensors(layer)]
        for name, tensor in (*named, ("mask", self._mask), ("ids", ids), ("positions", positions)):
            if tensor.dim() > 1:
                torch._dynamo.maybe_mark_dynamic(tensor, [0, *_LENGTH_DIMS.get(name, ())])
        step = torch.compile(StaticCache.step, fullgraph=True, dynamic=False)
        # Every model compiles the one function, which is not the runaway recompiling that the limit is for.
        with torch._dynamo.config.patch(recompile_limit=1 << 16, accumulated_recompile_limit=1 << 16):
            return step(self, model, ids, positions)

    def take_back(self, rejected: Tensor) -> None:
        for counter in self._counters:
            counter.sub_(rejected.to(counter.device))
        for state, whole in self._convolved:
            columns = torch.arange(whole.shape[-1] - state.shape[-1], whole.shape[-1], device=whole.device)
            state.copy_(whole.index_select(-1, columns - rejected))
        self._convolved.clear()

    def finish(self) -> None:
        self._convolved.clear()


def _note_convolution(
    notes: list[tuple[Tensor, Tensor]], layer: Any, new: Tensor, state_idx: int = 0, **kw: Any
) -> Any:
    whole = type(layer).update_conv_state(layer, new, state_idx, **kw)
    if whole.shape[-1] == new.shape[-1] + layer.conv_states[state_idx].shape[-1]:
        notes.append((layer.conv_states[state_idx], whole))
    return whole
