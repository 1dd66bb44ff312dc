"""All of a model that a captured step depends on, apart from the values in its tensors."""

import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import filterfalse
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules import module as torch_modules

_PLAIN = frozenset({type(None), bool, int, float, str, torch.dtype, torch.Size, torch.device})
# torch's own, and what we and transformers note on a module.
_NO_SETTINGS = frozenset(vars(torch.nn.Module())) | {
    "generation_config",
    "rope_deltas",
    "_cache",
    "_compiled_call",
    "_compiled_call_impl",
    "_is_hf_initialized",
    "_known",
    "_last_compile_config",
    "_marlin",
    "_output_capturing_hooks_installed",
    "_previous_max_cache_length",
}
_IDLE_HOOKS = ("output_capturing_hook", "make_inputs_require_grads")  # transformers', which do nothing in generation
_MAX_DEPTH = 6


def frozen(value: Any, depth: int = 0) -> Any:
    """Equal for two values that make the same kernels run on the same memory. It keeps no object alive."""
    if type(value) in _PLAIN:
        return value
    if isinstance(value, Tensor):
        return value.data_ptr(), value.dtype, value.shape, value.stride()
    if depth < _MAX_DEPTH:
        if isinstance(value, Mapping):
            return [(frozen(key), frozen(each, depth + 1)) for key, each in value.items()]
        if isinstance(value, list | tuple | set | frozenset):
            return [frozen(each, depth + 1) for each in value]
        if hasattr(type(value), "model_type"):  # a config
            return frozen(vars(value), depth + 1)
    try:
        return weakref.ref(value)
    except TypeError:
        return type(value), id(value)


@dataclass
class Survey:
    fingerprint: list[Any] = field(default_factory=list)
    tensors: list[Tensor] = field(default_factory=list)
    training: list[torch.nn.Module] = field(default_factory=list)
    hooked: str | None = None  # the class of a module with code attached that only a call of it would run
    _seen: dict[int, Any] = field(default_factory=dict)

    @staticmethod
    def of(root: torch.nn.Module) -> "Survey":
        """It runs at every call, so it is one walk with little work for each module."""
        survey = Survey()
        if torch_modules._global_forward_hooks or torch_modules._global_forward_pre_hooks:
            survey.hooked = "Module"
        modules: list[Any] = [root]
        for module in modules:
            if module is not None:
                survey._look_at(module)
                modules += module._modules.values()
        return survey

    def _look_at(self, module: torch.nn.Module) -> None:
        own, kind, note = module.__dict__, type(module), self.fingerprint.extend
        note((kind, kind.forward, *own["_modules"]))
        for name in filterfalse(_NO_SETTINGS.__contains__, own):
            value = own[name]
            note((name, value if type(value) in _PLAIN else self._frozen_once(value)))
        for tensors in (own["_parameters"], own["_buffers"]):
            for tensor in tensors.values():
                if tensor is not None:
                    self.tensors.append(tensor)
                    note((tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.is_contiguous()))
        if own["training"]:
            self.training.append(module)
        if own["_forward_hooks"] or own["_forward_pre_hooks"] or "forward" in own:
            hooks = (*own["_forward_hooks"].values(), *own["_forward_pre_hooks"].values())
            if "forward" in own or any(getattr(hook, "__name__", None) not in _IDLE_HOOKS for hook in hooks):
                self.hooked = kind.__name__

    def _frozen_once(self, value: Any) -> Any:
        """All layers share one config."""
        if (key := id(value)) in self._seen:
            return self._seen[key]
        self._seen[key] = (len(self._seen),)
        return frozen(value)

    def versions(self) -> list[int]:
        """These rise when a tensor is written in place."""
        return [0 if tensor.is_inference() else tensor._version for tensor in self.tensors]
