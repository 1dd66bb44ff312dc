"""Where transformers' `generate` would compile a quantized model's step, it gets the fused one, on its own cache.

A compiled step of 48 layers spends more time in Dynamo's guards than on the GPU. Here the model is checked once a call.
"""

import functools
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._attention import Heads, LayerCache
from .._hf.experts import has_experts, require_transformers
from .._runtime import driver
from .._runtime.target import target_of
from . import sessions
from .fused import layers
from .fused.layers import Decoder
from .fused.rotation import Tables
from .graphs import Graphs

_UNDERSTOOD = {"input_ids", "attention_mask", "position_ids", "use_cache", "return_dict", "logits_to_keep"}


class _Step:
    """One token for each request. It is kept from call to call, though each call brings a new cache."""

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

        def attend(own: Any, q: Tensor, k: Tensor, v: Tensor, heads: Heads) -> Tensor:
            return LayerCache(own.keys, own.values, None).decode(q, k, v, positions, heads)

        x = layers.embed(model, self.ids)
        for module, layer, own in zip(model.get_decoder().layers, self.decoder.layers, cache.layers, strict=True):
            x = layers.run_attention(module, x, self._tables.of(), partial(attend, own))
            x = layers.run_block(module, layer, x)
        logits = layers.logits_of(model, x)
        self.logits.resize_(logits.shape).copy_(logits)
        torch._foreach_add_([own.cumulative_length for own in cache.layers], 1)


def _tensors_of(cache: Any) -> list[Tensor]:
    return [tensor for own in cache.layers for tensor in (own.keys, own.values, own.cumulative_length)]


def _cache_name(inputs: dict[str, Any]) -> str | None:
    """None unless this is a step of one token on a static cache, which asks for the logits alone."""
    others = [
        name for name, value in inputs.items() if name not in _UNDERSTOOD and value is not None and value is not False
    ]
    if len(others) != 1 or type(inputs[others[0]]) is not require_transformers().StaticCache:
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


class _Call:
    """Stands in for the compiled model during one call of `generate`."""

    def __init__(self, model: Any, compiled: Callable[[], Any]) -> None:
        self._model, self._compiled = model, compiled
        self._step: _Step | None = None
        self._tensors: list[Tensor] | None = None  # the cache's, once the first step has come

    def __call__(self, *args: Any, **inputs: Any) -> Any:
        if args or torch.is_grad_enabled() or (name := _cache_name(inputs)) is None:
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
        model, ids, whole = self._model, inputs["input_ids"], require_transformers().StaticLayer
        if cache.offloading or not all(type(own) is whole and own.is_initialized for own in cache.layers):
            return None
        capacity = cache.layers[0].keys.shape[2]
        if model.training or len({each.device for each in (ids, *_tensors_of(cache))}) > 1:
            return None
        if not _sees_every_key(inputs, int(cache.layers[0].cumulative_length)):
            return None
        with sessions.using(model, None) as (kept, surveys):
            setup = sessions.setup_of(model, None, surveys, len(ids), capacity + 1, compiles=False)
            decoder = kept.fused(model, setup)
            if isinstance(decoder, str) or setup.stretches_rope or any(layer.window for layer in decoder.layers):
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
    """The method is replaced on the base class, as `route_saving` does and for its reasons."""
    base = require_transformers().PreTrainedModel
    theirs = base.get_compiled_call

    @functools.wraps(theirs)
    def get_compiled_call(self: Any, compile_config: Any) -> Any:
        if compile_config is not None or not has_experts(self):
            return theirs(self, compile_config)
        return _Call(self, partial(theirs, self, None))

    base.get_compiled_call = get_compiled_call
