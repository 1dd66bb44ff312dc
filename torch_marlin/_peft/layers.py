"""PEFT's LoRA layers, where they wrap packed ones."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import torch
from peft.tuners import lora
from peft.tuners.tuners_utils import check_adapters_to_merge
from torch import Tensor

from .._runtime.spec import Spec
from .._runtime.target import Target
from .._weights.weight import QuantizedWeight
from ..nn import Experts
from ..nn._shared import without_autocast
from .experts import Factors, adapted_experts, joined
from .merging import IntoInt8, Updates, Widening, weights_of


def weight_names(layer: Experts) -> dict[str, str]:
    """From transformers' names of the parameters to ours."""
    return {"gate_up_proj" if layer.gate_up.gated else "up_proj": "gate_up", "down_proj": "down"}


def stand_in(weight: QuantizedWeight) -> torch.nn.Parameter:
    """It has the weight's shape and device, and one element of memory."""
    return torch.nn.Parameter(torch.zeros((), device=weight.device).expand(weight.shape), requires_grad=False)


class _Unmerged(NamedTuple):
    layer: torch.nn.Module
    undo_block: Callable[[], None] | None


class Merging:
    """Merging puts a wider layer in the packed one's place, and keeps that one, so that unmerging is exact."""

    _rows_alternate = False  # the adapter's gate and up rows, as in the float model
    _is_inner = False  # another wrapper holds this one, and merges for both
    _unmerged: _Unmerged | None = None  # not a child, which would be saved
    _widening: Widening = IntoInt8()  # until the model says better

    def packed_layer(self: Any) -> Any:
        return self.get_base_layer() if self._unmerged is None else self._unmerged.layer

    def nest(self: Any) -> list[Any]:
        """This wrapper and those within it."""
        inner = self.base_layer
        return [self, *inner.nest()] if isinstance(inner, Merging) else [self]

    def _factors(self: Any, name: str) -> Factors:
        return Factors(self.lora_A[name].weight, self.lora_B[name].weight, self.scaling[name])

    def check_merge(self: Any, names: Sequence[str]) -> None:
        for wrapper in self.nest():
            for name in (name for name in names if name in wrapper.lora_A):
                if name in wrapper.lora_variant:
                    raise NotImplementedError(
                        f"alora_invocation_tokens: an adapter that acts on some tokens cannot be merged, got {name!r}"
                    )
                if wrapper.lora_bias[name]:
                    raise ValueError(f"lora_bias: must be False to merge into a packed layer, got True in {name!r}")
                if not all(factor.isfinite().all() for factor in wrapper._factors(name)[:2]):
                    raise ValueError(f"adapter_names: each must be finite to be merged, got NaN or inf in {name!r}")

    def updates(self: Any, names: Sequence[str]) -> Updates:
        """Of the weights that these adapters change."""
        updates = {}
        for wrapper in self.nest():
            terms = [wrapper._factors(name) for name in names if name in wrapper.lora_A]
            if terms := [term for term in terms if term.scale and term.a.any() and term.b.any()]:
                weight = getattr(self.packed_layer(), wrapper._weight_name)
                experts = len(weight.packed)
                update = joined(terms, experts).update
                updates[weight] = partial(update, experts=experts, rows_alternate=wrapper._rows_alternate)
        return updates

    def merge(self: Any, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        if self._is_inner:
            return
        names = [name for name in check_adapters_to_merge(self, adapter_names) if name in self.lora_A]
        if not names:
            return
        self.check_merge(names)
        names = [*self.merged_adapters, *names]
        self.unmerge()
        layer = self.packed_layer()
        with torch.no_grad(), without_autocast(weights_of(layer)[0].device):
            updates = self.updates(names)
            merged = self._widening.merged(layer, updates) if updates else None
        if merged is not None:
            self._unmerged = _Unmerged(layer, self._widening.fit_block() if isinstance(layer, Experts) else None)
            self.nest()[-1].base_layer = merged
        for wrapper in self.nest():
            wrapper.merged_adapters += names

    def unmerge(self: Any) -> None:
        if self._is_inner:
            return
        if self._unmerged is not None:
            layer, undo_block = self._unmerged
            merged = self.get_base_layer()
            device = next(chain(merged.parameters(), merged.buffers())).device  # it may have moved since
            self.nest()[-1].base_layer = layer.to(device).train(merged.training)
            self._unmerged = None
            if undo_block is not None:
                undo_block()
        for wrapper in self.nest():
            wrapper.merged_adapters.clear()


class Linear(Merging, lora.Linear):
    _weight_name = "weight"


class ParamWrapper(Merging, lora.ParamWrapper):
    """PEFT knows its wrappers by this name. One wraps the other, and the outer one computes for both."""

    def look_over(self, rows_alternate: bool) -> None:
        base = self.get_base_layer()
        self._rows_alternate = rows_alternate and self.parameter_name == "gate_up_proj"
        self._weight_name = weight_names(base)[self.parameter_name]
        if isinstance(self.base_layer, lora.ParamWrapper):
            self.base_layer._is_inner = True

    def get_param(self) -> Tensor:
        if not isinstance(base := self.get_base_layer(), Experts):
            return super().get_param()
        return stand_in(getattr(base, self._weight_name))

    def enable_adapters(self, enabled: bool) -> None:
        if not enabled and self._unmerged is not None and self._unmerged.undo_block is not None:
            self.unmerge()  # now, since the block's class decides how this layer is called
        super().enable_adapters(enabled)

    def unload_and_optionally_merge_module(self, merge: bool, safe_merge: bool, adapter_names: list[str] | None) -> Any:
        if merge:
            self.merge(safe_merge, adapter_names)
        return self.get_base_layer()

    def _cuda_kernels(self, dtype: torch.dtype, target: Target) -> list[Spec]:
        base = self.get_base_layer()
        return base._cuda_kernels(dtype, target, adapted=True) if isinstance(base, Experts) else []

    def _active_factors(self) -> list[Factors]:
        if self.disable_adapters and self.merged:
            self.unmerge()
        is_idle = self.disable_adapters or self.merged
        return [] if is_idle else [self._factors(name) for name in self.active_adapters if name in self.lora_A]

    def forward(self, x: Tensor, *routes: Tensor, **kwargs: Any) -> Tensor:
        """routes: the ids and the weights, which Llama 4's float experts do not take."""
        self._check_forward_args(x, **kwargs)
        routes += tuple(kwargs[key] for key in ("topk_ids", "topk_weights") if key in kwargs)
        terms: dict[str, list[Factors]] = {"gate_up": [], "down": []}
        layer, rows_alternate = self, False
        while isinstance(layer, ParamWrapper):
            terms[layer._weight_name] += layer._active_factors()
            layer, rows_alternate = layer.base_layer, rows_alternate or layer._rows_alternate
        if not any(terms.values()):
            return layer(x, *routes)
        topk_ids, topk_weights = routes
        return adapted_experts(layer, x, topk_ids, topk_weights, terms["gate_up"], terms["down"], rows_alternate)
