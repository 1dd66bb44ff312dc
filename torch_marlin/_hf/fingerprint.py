"""All of a model that a captured step depends on, and whether that has changed."""

import gc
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
_PARTS = ("_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks")
_IDLE_HOOKS = ("output_capturing_hook", "make_inputs_require_grads")  # transformers', which do nothing in generation
_MAX_DEPTH = 6
_ELEMENTWISE_WORDS = 1 << 16  # a larger tensor's checksum weighs whole runs of words
_RUN_WORDS = 64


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
        if _is_config(value):
            return frozen(vars(value), depth + 1)
    try:
        return weakref.ref(value)
    except TypeError:
        return type(value), id(value)


def _is_config(value: Any) -> bool:
    return hasattr(type(value), "model_type")


@dataclass
class Fingerprint:
    value: list[Any] = field(default_factory=list)  # this alone may outlive a call
    modules: list[Any] = field(default_factory=list)
    tensors: list[Tensor] = field(default_factory=list)
    training: list[torch.nn.Module] = field(default_factory=list)
    hooked: str | None = None  # the class of a module with code attached that only a call of it would run
    mutable_settings: list[Any] = field(default_factory=list)


def fingerprint(root: torch.nn.Module) -> Fingerprint:
    """It runs at every call, so it is one walk with little work for each module."""
    found = Fingerprint(modules=[root])
    if torch_modules._global_forward_hooks or torch_modules._global_forward_pre_hooks:
        found.hooked = "Module"
    note = found.value.extend
    seen: dict[int, tuple[int]] = {}  # all layers share one config
    for module in found.modules:
        own = module.__dict__
        kind = type(module)
        note((kind, kind.forward, *own["_modules"]))
        found.modules += [child for child in own["_modules"].values() if child is not None]
        for name in filterfalse(_NO_SETTINGS.__contains__, own):
            value = own[name]
            if type(value) in _PLAIN:
                note((name, value))
            elif id(value) in seen:
                note((name, seen[id(value)]))
            else:
                seen[id(value)] = (len(seen),)
                found.mutable_settings.append(value)
                note((name, frozen(value)))
        for tensor in (*own["_parameters"].values(), *own["_buffers"].values()):
            if tensor is not None:
                found.tensors.append(tensor)
                note((tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.is_contiguous()))
        if own["training"]:
            found.training.append(module)
        if own["_forward_hooks"] or own["_forward_pre_hooks"] or "forward" in own:
            hooks = (*own["_forward_hooks"].values(), *own["_forward_pre_hooks"].values())
            if "forward" in own or any(getattr(hook, "__name__", None) not in _IDLE_HOOKS for hook in hooks):
                found.hooked = kind.__name__
    return found


class Snapshot:
    """Tells in a tenth of a fingerprint's time that nothing has been assigned or moved, as a call does at each step."""

    def __init__(self, prints: list[Fingerprint]) -> None:
        self._tensors = [tensor for each in prints for tensor in each.tensors]
        self._holders: list[Any] = [torch_modules._global_forward_hooks, torch_modules._global_forward_pre_hooks]
        for each in prints:
            for module in each.modules:
                self._holders += (vars(module), *(vars(module)[name] for name in _PARTS))
            self._holders += (vars(value) for value in each.mutable_settings if _is_config(value))
            self._holders += (value for value in each.mutable_settings if isinstance(value, dict | list | set))
        self._state = self._read()

    def _read(self) -> tuple[list[int], list[Any]]:
        return list(map(Tensor.data_ptr, self._tensors)), gc.get_referents(*self._holders)

    def holds(self) -> bool:
        try:
            return self._read() == self._state
        except (RuntimeError, ValueError):  # two different tensors or arrays were compared
            return False


def checksum(prints: list[Fingerprint]) -> int:
    """Of all tensors' bits. A fused optimizer, or a write through `.data`, leaves no other trace."""
    sums = []
    for tensor in (tensor for each in prints for tensor in each.tensors if tensor.numel()):
        data = tensor.detach().reshape(-1).view(torch.uint8)
        is_in_words = data.numel() % 8 == 0 and data.storage_offset() % 8 == 0
        words = data.view(torch.int64) if is_in_words else data.long()
        if len(words) > _ELEMENTWISE_WORDS:
            whole = len(words) // _RUN_WORDS * _RUN_WORDS
            words = torch.cat((words[:whole].view(-1, _RUN_WORDS).sum(1), words[whole:]))
        words = words ^ (words >> 29)  # a change in the top bits alone would else cancel out in pairs
        sums.append((words * torch.arange(1, 2 * len(words), 2, device=words.device)).sum())
    return hash(tuple(torch.stack(sums).tolist()))
