"""Remembers the generation configs that transformers prepares. Each takes it a tenth of a short prompt's time."""

import copy
import weakref
from collections.abc import Callable
from typing import Any

Prepared = tuple[Any, dict[str, Any]]  # the config, and the arguments that are the model's
_SCALARS = (type(None), bool, int, float, str)
_MAX_KEPT = 16
_kept: weakref.WeakKeyDictionary[Any, dict[str, Prepared]] = weakref.WeakKeyDictionary()


def _is_plain(value: Any) -> bool:
    return type(value) in _SCALARS or (type(value) is list and all(map(_is_plain, value)))


def prepared_config(model: Any, prepare: Callable[..., Prepared], arguments: dict[str, Any]) -> Prepared:
    """What `prepare(None, **arguments)` returns."""
    defaults = vars(model.generation_config)
    settings = {name: value for name, value in arguments.items() if name in defaults}
    misplaced = vars(model.config).keys() & defaults.keys()  # transformers refuses most of these
    sources = (settings, defaults, {name: getattr(model.config, name) for name in sorted(misplaced)})
    if not all(_is_plain(value) for source in sources for value in source.values()):
        return prepare(None, **arguments)
    known = _kept.setdefault(model, {})
    key = repr(sources)
    if (prepared := known.get(key)) is None:
        if len(known) >= _MAX_KEPT:
            known.clear()
        prepared = known[key] = prepare(None, **copy.deepcopy(settings))
    config = copy.copy(prepared[0])
    others = {name: value for name, value in arguments.items() if name not in settings}
    if any(hasattr(config, name) for name in others):
        return prepare(None, **arguments)
    return config, others | prepared[1]
