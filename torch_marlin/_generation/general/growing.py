"""A model's own code on the cache that it makes itself, step by step as transformers runs it."""

from typing import Any

import torch
from torch import Tensor

from ..prompts import Prompts
from ..targets import Taps, Target
from .passes import Tapping, cache_keyword, forward_options, keywords, left_padded, rollback_error

_BY_TOKEN = ("attention_mask", "position_ids")


class GrowingTarget(Target):
    path = "growing"

    def __init__(self) -> None:
        self._ids, self._last_position = torch.empty(0), 0
        self._state: dict[str, Any] = {}  # transformers' model_kwargs
        self._cache_keyword = ""
        self._options: dict[str, Any] = {}
        self.tapping = Tapping()

    @property
    def _cache(self) -> Any:
        return self._state.get(self._cache_keyword)

    def prefill(self, model: Any, prompts: Prompts, kept: list[int], total: int, taps: Taps | None) -> Tensor:
        self._ids, mask, positions = left_padded(prompts, model.device)
        self._last_position = total - 2
        self._cache_keyword, self._options = cache_keyword(model) or "", forward_options(model)
        given = {"attention_mask": mask, "position_ids": positions, "logits_to_keep": 1}
        self._state = {name: value for name, value in given.items() if name in keywords(model)}
        self._state["use_cache"] = True
        logits = self._run(model, None)
        self.tapping.hand_over(taps, positions, mask)
        if taps:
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
        grown = model._update_model_kwargs_for_generation(outputs, dict(self._state))
        # The masks and positions grow in `step`, by as many tokens as it gets.
        self._state = grown | {name: self._state[name] for name in _BY_TOKEN if name in self._state}
        return outputs.logits

    def step(self, model: Any, ids: Tensor, positions: Tensor, taps: Taps | None) -> Tensor:
        count = ids.shape[1]
        positions = positions[:, None] + torch.arange(count, device=ids.device)
        self._ids = torch.cat((self._ids, ids), 1)
        for name, new in zip(_BY_TOKEN, (torch.ones_like(ids), positions.clamp(max=self._last_position)), strict=True):
            if name in self._state:
                self._state[name] = torch.cat((self._state[name], new), 1)
        if "logits_to_keep" in self._state:
            self._state["logits_to_keep"] = count
        logits = self._run(model, count)
        self.tapping.hand_over(taps, positions)
        return logits[:, -count:]

    def take_back(self, rejected: Tensor) -> None:
        self._cache.crop(-(count := int(rejected)))
        length = self._ids.shape[1] - count
        self._ids = self._ids[:, :length]
        self._state |= {name: self._state[name][:, :length] for name in _BY_TOKEN if name in self._state}

    def finish(self) -> None:
        self._state = {}
