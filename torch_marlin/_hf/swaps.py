"""Gives a module of transformers a faster `forward`, and leaves its class's name, its tensors and its hooks."""

import functools
from typing import Any

import torch


class Swapped:
    """The base of the classes that go before a module's own. What they note in `_marlin` is never saved."""

    _mixin: type["Swapped"]
    _original: type[torch.nn.Module]
    _marlin: Any = None

    def _look_over(self) -> None:
        """Sets `_marlin`."""

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        state = self._original.__getstate__(self)  # type: ignore[arg-type]
        state = {key: state[key] for key in state if key != "_marlin"}
        if not _is_our_class(type(self)):
            return object.__new__, (type(self),), state
        return restore, (self._mixin.__name__, self._original), state

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._original.__setstate__(self, state)  # type: ignore[arg-type]
        self._look_over()


@functools.cache
def _class_for(mixin: Any, original: Any) -> Any:
    names = {"__module__": original.__module__, "__qualname__": original.__qualname__}
    return type(original.__name__, (mixin, original), names | {"_mixin": mixin, "_original": original})


def restore(mixin: str, original: type) -> Any:
    """Pickles name this function and the mixins, so those names stay."""
    mixins: dict[str, Any] = {each.__name__: each for each in Swapped.__subclasses__()}
    return object.__new__(_class_for(mixins[mixin], original))


def _is_our_class(kind: type) -> bool:
    """A user's subclass of one has code of its own."""
    return issubclass(kind, Swapped) and "_original" in vars(kind)


def original_class(module: torch.nn.Module) -> Any:
    return module._original if _is_our_class(type(module)) else type(module)


def swap(module: Any, mixin: Any) -> None:
    if not isinstance(module, mixin):
        module.__class__ = _class_for(mixin, original_class(module))
    module._look_over()
