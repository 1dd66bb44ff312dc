"""Gives transformers' `generate` the fused step, on its own cache: where it would compile a step, and on the CPU.

A compiled step of 48 layers spends more time in Dynamo's guards than on the GPU, and on a CPU most of a plain one goes
to small operations. Here the model is checked once a call.
"""

import functools
import weakref
from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from .._attention import LayerCache
from .._cpu.replay import Replay
from .._hf.experts import has_experts, require_transformers
from .._runtime import driver
from .._runtime.target import target_of
from . import sessions
from .fused import layers
from .fused.layers import Decoder
from .fused.rotation import Tables
from .graphs import Graphs
from .survey import Survey
from .targets import bucket

_UNDERSTOOD = {"input_ids", "attention_mask", "position_ids", "use_cache", "return_dict", "logits_to_keep"}


class _Step:
    """One token for each request on a static cache. It is kept between calls, though each brings a new cache."""

    def __init__(self, model: Any, decoder: Decoder, batch: int, capacity: int) -> None:
        self.decoder, self.sizes = decoder, (batch, capacity)
        self.ids = torch.zeros(batch, 1, dtype=torch.int64, device=model.device)
        self.logits = model.get_input_embeddings().weight.new_empty(0)
        self.graphs, self.addresses = Graphs(model.device, None), [0]
        self._tables = Tables(model.config.get_text_config(), batch, capacity, decoder.angles, False, model.device)

    def begin(self, model: Any, cache: Any) -> None:
        """Runs a call's first step."""
        self._tables.fill(model.get_decoder().rotary_emb, [], 0)
        work, addresses = partial(self._run, model, cache), [each.data_ptr() for each in _tensors_of(cache)]
        if addresses != self.addresses and self.graphs.has("step"):
            self.graphs.capture_again("step", work)
        self.addresses = addresses
        self.run(model, cache)

    def run(self, model: Any, cache: Any) -> None:
        self.graphs.run("step", partial(self._run, model, cache))

    def _run(self, model: Any, cache: Any) -> None:
        positions = cache.layers[0].cumulative_length.repeat(len(self.ids))
        caches = [LayerCache(own.keys, own.values, None) for own in cache.layers]
        x = layers.run_step(model, self.decoder, caches, self._tables.of(), layers.embed(model, self.ids), positions)
        logits = layers.logits_of(model, x)
        self.logits.resize_(logits.shape).copy_(logits)
        torch._foreach_add_([own.cumulative_length for own in cache.layers], 1)


def _tensors_of(cache: Any) -> list[Tensor]:
    return [tensor for own in cache.layers for tensor in (own.keys, own.values, own.cumulative_length)]


class _GrowingStep:
    """One token for each request on a dynamic cache, whose tensors become views of ours, which have room to spare."""

    def __init__(self, model: Any, decoder: Decoder, cache: Any, capacity: int) -> None:
        self._decoder, self._capacity, self._length = decoder, capacity, cache.get_seq_length()
        self._tables = Tables(model.config.get_text_config(), 1, capacity, decoder.angles, False, model.device)
        self._tables.fill(model.get_decoder().rotary_emb, [], 0)
        self._caches, self._replay = [], Replay()
        self._views: list[Tensor] = []
        for own in cache.layers:
            batch, key_heads, _, width = own.keys.shape
            roomy = LayerCache.empty(own.keys, batch, key_heads, width, capacity, None)
            own.keys = roomy.keys[:, :, : self._length].copy_(own.keys)
            own.values = roomy.values[:, :, : self._length].copy_(own.values)
            self._caches.append(roomy)

    def can_go_on(self, cache: Any) -> bool:
        """Beam search and taking tokens back replace the views."""
        held = (tensor for own in cache.layers for tensor in (own.keys, own.values))
        return self._length < self._capacity and all(a is b for a, b in zip(held, self._views, strict=True))

    def run(self, model: Any, cache: Any, ids: Tensor) -> Tensor:
        positions = ids.new_full((len(ids),), self._length, dtype=torch.int64)
        work = partial(layers.run_step, model, self._decoder, self._caches, self._tables.of())
        logits = layers.logits_of(model, self._replay(work, layers.embed(model, ids), positions))
        self._length, self._views = self._length + 1, []
        for own, roomy in zip(cache.layers, self._caches, strict=True):
            own.keys, own.values = roomy.keys[:, :, : self._length], roomy.values[:, :, : self._length]
            self._views += own.keys, own.values
        return logits


def _cache_name(inputs: dict[str, Any], kind: type) -> str | None:
    """None unless this is a step of one token on such a cache, which asks for the logits alone."""
    others = [
        name for name, value in inputs.items() if name not in _UNDERSTOOD and value is not None and value is not False
    ]
    if len(others) != 1 or type(inputs[others[0]]) is not kind:
        return None
    return others[0] if inputs.get("input_ids") is not None and inputs["input_ids"].shape[1] == 1 else None


def _sees_every_key(inputs: dict[str, Any], length: int) -> bool:
    """Padding would hide some, and shift the positions."""
    mask, positions = inputs.get("attention_mask"), inputs.get("position_ids")
    for each in mask.values() if isinstance(mask, dict) else [mask]:
        if each is None:
            continue
        if not isinstance(each, Tensor):
            return False
        is_visible = each == 0 if each.is_floating_point() and each.dim() == 4 else each != 0
        if not is_visible[..., : length + 1].all():
            return False
    return positions is None or bool((positions == length).all())


def _is_filled(cache: Any, layer_kind: Any) -> bool:
    return not cache.offloading and all(type(own) is layer_kind and own.is_initialized for own in cache.layers)


def _decoder_of(model: Any, kept: sessions.Kept, surveys: list[Survey], batch: int, capacity: int) -> Decoder | None:
    setup = sessions.setup_of(model, None, surveys, batch, capacity + 1, compiles=False)
    decoder = kept.fused(model, setup)
    if isinstance(decoder, str) or setup.stretches_rope or any(layer.window for layer in decoder.layers):
        return None
    return decoder


class _GrowingCall:
    """Stands in for the model during one call of `generate` with a dynamic cache."""

    def __init__(self, model: Any) -> None:
        self._model, self._is_fused = model, True
        self._step: _GrowingStep | None = None

    def __call__(self, *args: Any, **inputs: Any) -> Any:
        name = _cache_name(inputs, require_transformers().DynamicCache)
        if args or torch.is_grad_enabled() or name is None or not self._is_fused:
            return self._model(*args, **inputs)
        cache = inputs[name]
        if self._step is None or not self._step.can_go_on(cache):
            self._step = None  # frees its tensors
            self._step = self._begin(inputs, cache)
        if self._step is None:
            self._is_fused = False
            return self._model(**inputs)
        logits = self._step.run(self._model, cache, inputs["input_ids"])
        return require_transformers().utils.ModelOutput({"logits": logits, name: cache})

    def _begin(self, inputs: dict[str, Any], cache: Any) -> _GrowingStep | None:
        model = self._model
        if model.training or not _is_filled(cache, require_transformers().DynamicLayer):
            return None
        if not (length := cache.get_seq_length()) or not _sees_every_key(inputs, length):
            return None
        capacity = bucket(length + 1, 256)
        with sessions.using(model, None) as (kept, surveys):
            decoder = _decoder_of(model, kept, surveys, len(inputs["input_ids"]), capacity)
        return None if decoder is None else _GrowingStep(model, decoder, cache, capacity)


def _has_dynamic_cache(inputs: dict[str, Any]) -> bool:
    return require_transformers().DynamicCache in map(type, inputs.values())


class _Call:
    """Stands in for the compiled model during one call of `generate`."""

    def __init__(self, model: Any, compiled: Callable[[], Any]) -> None:
        self._model, self._compiled, self._growing = model, compiled, _GrowingCall(model)
        self._step: _Step | None = None
        self._tensors: list[Tensor] | None = None  # the cache's, once the first step has come

    def __call__(self, *args: Any, **inputs: Any) -> Any:
        if _has_dynamic_cache(inputs):
            return self._growing(*args, **inputs)
        name = _cache_name(inputs, require_transformers().StaticCache)
        if args or torch.is_grad_enabled() or name is None:
            return self._compiled()(*args, **inputs)
        cache = inputs[name]
        if self._tensors is None:
            self._step = self._begin(inputs, cache)
            self._tensors = _tensors_of(cache) if self._step else []
        elif self._step and all(a is b for a, b in zip(_tensors_of(cache), self._tensors, strict=True)):
            self._step.ids.copy_(inputs["input_ids"])
            self._step.run(self._model, cache)
        else:  # beam search replaces them
            self._step = None
        if self._step is None:
            return self._compiled()(**inputs)
        return require_transformers().utils.ModelOutput({"logits": self._step.logits.clone(), name: cache})

    def _begin(self, inputs: dict[str, Any], cache: Any) -> _Step | None:
        model, ids = self._model, inputs["input_ids"]
        if not _is_filled(cache, require_transformers().StaticLayer):
            return None
        capacity = cache.layers[0].keys.shape[2]
        if model.training or len({each.device for each in (ids, *_tensors_of(cache))}) > 1:
            return None
        if not _sees_every_key(inputs, int(cache.layers[0].cumulative_length)):
            return None
        with sessions.using(model, None) as (kept, surveys):
            if (decoder := _decoder_of(model, kept, surveys, len(ids), capacity)) is None:
                return None
            step, kept.transformers_step = kept.transformers_step, None
            if step is None or step.decoder is not decoder or step.sizes != (len(ids), capacity):
                step = _Step(model, decoder, len(ids), capacity)
                if ids.is_cuda:
                    index = ids.get_device()
                    driver.load(layers.decoder_kernels(model, decoder, model.dtype, target_of(index), 1), index)
        step.ids.copy_(ids)
        step.begin(model, cache)
        weakref.finalize(self, setattr, kept, "transformers_step", step)
        return step


@functools.cache
def route_steps() -> None:
    """The methods are replaced on the base classes, as `route_saving` does and for its reasons."""
    base, generating = require_transformers().PreTrainedModel, require_transformers().GenerationMixin
    theirs, their_criteria = base.get_compiled_call, generating._valid_auto_compile_criteria

    @functools.wraps(their_criteria)
    def takes_compiled_call(self: Any, inputs: dict[str, Any], config: Any) -> bool:
        if config.disable_compile or config.compile_config is not None or not _has_dynamic_cache(inputs):
            return their_criteria(self, inputs, config)
        return all(tensor.is_cpu for tensor in chain(self.parameters(), self.buffers())) and has_experts(self)

    @functools.wraps(theirs)
    def get_compiled_call(self: Any, compile_config: Any) -> Any:
        if compile_config is not None or not has_experts(self):
            return theirs(self, compile_config)
        return _Call(self, partial(theirs, self, None))

    base.get_compiled_call, generating._valid_auto_compile_criteria = get_compiled_call, takes_compiled_call
