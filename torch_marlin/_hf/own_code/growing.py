"""A model's own code on the cache that it makes itself, step by step as transformers runs it."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from .attention import prepared_attention
from .parts import block_tokens, can_run_in_parts, part_tokens
from .passes import (
    AfterPass,
    OwnCache,
    Padded,
    cache_keyword,
    forward_options,
    keywords,
    rollback_error,
    shared_layer_index,
)

_BY_TOKEN = ("attention_mask", "position_ids")


def _bytes_in(value: Any, depth: int = 0) -> int:
    if isinstance(value, Tensor):
        return value.nbytes
    if depth > 4 or isinstance(value, torch.nn.Module):
        return 0
    if not isinstance(value, list | tuple):
        value = (value if isinstance(value, dict) else getattr(value, "__dict__", {})).values()
    return sum(_bytes_in(each, depth + 1) for each in value)


class GrowingCache(OwnCache):
    path = "growing"

    def __init__(self) -> None:
        self._ids = torch.empty(0)
        self._last_position = 0
        self._state: dict[str, Any] = {}  # transformers' model_kwargs
        self._cache_keyword = ""
        self._options: dict[str, Any] = {}

    @property
    def _cache(self) -> Any:
        return self._state.get(self._cache_keyword)

    @property
    def nbytes(self) -> int:
        return _bytes_in(self._cache)

    def prefill(
        self, model: Any, prompts: Padded, kept: int, total: int, drafts: bool, after_pass: AfterPass
    ) -> Tensor:
        if (index := shared_layer_index(model)) is not None:
            raise ValueError(
                f"model: each layer must have its own place in the cache, got two with layer_idx={index}. "
                "To repeat a layer, copy it and number the layers anew"
            )
        ids, mask, positions = prompts
        requests, width = ids.shape
        self._last_position = total - 2
        self._cache_keyword = cache_keyword(model) or ""
        self._options = forward_options(model)
        given = {"attention_mask": mask, "position_ids": positions, "logits_to_keep": 1}
        self._state = {name: value for name, value in given.items() if name in keywords(model)}
        self._state["use_cache"] = True
        size = part_tokens(model, requests, width) if can_run_in_parts(model, width, has_only_keys=False) else width
        needs_blocks = size > block_tokens(requests) and model.config.get_text_config()._attn_implementation == "sdpa"
        for start in range(0, width, size):
            end = min(width, start + size)
            self._ids = ids[:, :end]
            for name, whole in zip(_BY_TOKEN, (mask, positions), strict=True):
                if name in self._state:
                    self._state[name] = whole[:, :end]
            with prepared_attention(model) if needs_blocks else nullcontext():
                logits = self._run(model, end - start if start else None)
            after_pass(positions[:, start:end], mask[:, start:end])
        if drafts:
            layers = getattr(self._cache, "layers", None)
            states = (state for layer in layers or () for state in getattr(layer, "recurrent_states", {}).values())
            if not layers or not model._supports_default_dynamic_cache() or any(each is not None for each in states):
                raise rollback_error(model)
            self._cache.activate_past_recording()
        return logits[:, -1:]

    def _run(self, model: Any, new_tokens: int | None) -> Tensor:
        inputs = model.prepare_inputs_for_generation(
            self._ids, next_sequence_length=new_tokens, is_first_iteration=new_tokens is None, **self._state
        )
        outputs = model(**inputs | self._options)
        grown = model._update_model_kwargs_for_generation(outputs, dict(self._state), is_encoder_decoder=False)
        # The masks and positions grow in `step`, by as many tokens as it gets.
        self._state = grown | {name: self._state[name] for name in _BY_TOKEN if name in self._state}
        return outputs.logits

    def step(self, model: Any, ids: Tensor, positions: Tensor) -> Tensor:
        count = ids.shape[1]
        self._ids = torch.cat((self._ids, ids), 1)
        for name, new in zip(_BY_TOKEN, (torch.ones_like(ids), positions.clamp(max=self._last_position)), strict=True):
            if name in self._state:
                self._state[name] = torch.cat((self._state[name], new), 1)
        if "logits_to_keep" in self._state:
            self._state["logits_to_keep"] = count
        return self._run(model, count)[:, -count:]

    def take_back(self, rejected: Tensor) -> None:
        self._cache.crop(-(count := int(rejected)))
        length = self._ids.shape[1] - count
        self._ids = self._ids[:, :length]
        self._state |= {name: self._state[name][:, :length] for name in _BY_TOKEN if name in self._state}

    def finish(self) -> None:
        self._state = {}
