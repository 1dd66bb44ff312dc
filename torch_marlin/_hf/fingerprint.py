"""All of a model that a captured step depends on, and whether that has changed."""

import functools
import gc
import sys
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, compress, filterfalse
from operator import attrgetter, itemgetter, methodcaller
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules import module as torch_modules

from ..nn import Checksum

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
_VALUES = methodcaller("values")
_TENSOR_FACTS = (methodcaller("data_ptr"), attrgetter("dtype", "shape"), methodcaller("is_contiguous"))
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
    value: list[Any]  # this alone may outlive a call
    modules: list[Any]
    tensors: list[Tensor]
    training: list[torch.nn.Module]
    hooked: str | None  # the class of a module with code attached that only a call of it would run
    mutable_settings: list[Any]


@functools.lru_cache(1024)
def _settings_among(names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(filterfalse(_NO_SETTINGS.__contains__, names))


def _values_in(attributes: list[dict[str, Any]], part: str) -> Iterator[Any]:
    return chain.from_iterable(map(_VALUES, filter(None, map(itemgetter(part), attributes))))


def has_global_hooks() -> bool:
    return bool(torch_modules._global_forward_hooks or torch_modules._global_forward_pre_hooks)


def _hooked(modules: list[Any], attributes: list[dict[str, Any]]) -> str | None:
    if has_global_hooks():
        return "Module"
    for module, own in zip(modules, attributes, strict=True):
        if own["_forward_hooks"] or own["_forward_pre_hooks"] or "forward" in own:
            hooks = (*own["_forward_hooks"].values(), *own["_forward_pre_hooks"].values())
            if "forward" in own or any(getattr(hook, "__name__", None) not in _IDLE_HOOKS for hook in hooks):
                return type(module).__name__
    return None


def _code_of(kinds: list[type]) -> list[Any]:
    """Each class's `forward`. Of transformers' classes also their other methods, and the functions in their files."""
    theirs = [kind for kind in kinds if kind.__module__.startswith("transformers")]
    files = (sys.modules[name] for name in dict.fromkeys(kind.__module__ for kind in theirs) if name in sys.modules)
    named = chain.from_iterable(vars(each).items() for each in (*theirs, *files))
    code = (value for name, value in named if callable(value) and not name.startswith("__"))  # torch.compile adds such
    return [*(kind.forward for kind in kinds), *code]  # type: ignore[attr-defined]


def fingerprint(root: torch.nn.Module) -> Fingerprint:
    """It runs at every call, so each step takes all the modules at once."""
    modules: list[Any] = []
    attributes: list[dict[str, Any]] = []
    level = [root]
    while level:
        modules += level
        attributes += map(vars, level)
        level = [child for child in _values_in(attributes[-len(level) :], "_modules") if child is not None]
    kinds: list[Any] = list(map(type, modules))
    children = list(map(tuple, map(itemgetter("_modules"), attributes)))

    names = list(map(_settings_among, map(tuple, attributes)))
    settings = [own[name] for own, own_names in zip(attributes, names, strict=True) for name in own_names]
    mutable = {id(value): value for value in settings if type(value) not in _PLAIN}  # all layers share one config
    numbers = {key: (number,) for number, key in enumerate(mutable)}
    settings = list(map(numbers.get, map(id, settings), settings))

    held = chain(_values_in(attributes, "_parameters"), _values_in(attributes, "_buffers"))
    tensors = [tensor for tensor in held if tensor is not None]
    return Fingerprint(
        value=[
            (kinds, _code_of(list(dict.fromkeys(kinds))), children),
            (names, settings, list(map(frozen, mutable.values()))),
            [list(map(read, tensors)) for read in _TENSOR_FACTS],
        ],
        modules=modules,
        tensors=tensors,
        training=list(compress(modules, map(itemgetter("training"), attributes))),
        hooked=_hooked(modules, attributes),
        mutable_settings=list(mutable.values()),
    )


class Snapshot:
    """Tells much sooner than a fingerprint that nothing has been assigned or moved, as a call does at each step."""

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


def checksum_of(prints: list[Fingerprint]) -> int:
    """Of all their weights' bits."""
    return hash(tuple(Checksum()(*(tensor for each in prints for tensor in each.tensors)).tolist()))
