"""Hooks that take effect or raise. SGLang's registry only logs one that fails."""

import inspect
import pkgutil
from collections.abc import Callable
from typing import Any

from sglang import __version__
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

_hooked: set[str] = set()


def wrap(target: str, hook: Callable[..., Any]) -> None:
    """Puts `hook` around the function of that dotted name. It takes that function, and then the same parameters."""
    if target in _hooked:
        return
    problem = f"torch_marlin must hook {target}, but in SGLang {__version__}"
    try:
        original = pkgutil.resolve_name(target)
    except (ImportError, AttributeError) as error:
        raise RuntimeError(f"{problem} it is not there: {error}") from error
    theirs = list(inspect.signature(original).parameters)
    ours = list(inspect.signature(hook).parameters)[1:]
    if theirs != ours:
        raise RuntimeError(f"{problem} it takes {theirs} and not {ours}")
    HookRegistry.register(target, hook, HookType.AROUND)
    HookRegistry.apply_hooks()
    if pkgutil.resolve_name(target) is original:
        raise RuntimeError(f"{problem} the hook was not applied; another plug-in may have hooked it first")
    _hooked.add(target)
