"""Which of a transformers model's linear layers can be packed."""

import functools
import inspect
import re
import sys
from typing import Any

import torch

from ..nn import Experts
from .experts import is_experts

_FEED_FORWARD_NAMES = {"mlp", "feed_forward", "ffn", "experts"}
_ROUTER_NAMES = {"gate", "router", "shared_expert_gate"}


@functools.cache
def _weights_read_in(module_name: str) -> frozenset[str]:
    """The attributes whose `.weight` the classes of a source file use themselves, beyond its device and shape."""
    try:
        source = inspect.getsource(sys.modules[module_name])
    except (OSError, TypeError):  # a class typed at the prompt
        return frozenset()
    return frozenset(re.findall(r"\bself\.(?:[\w\[\]]+\.)*(\w+)\.weight\b(?!\.(?:device|shape|size))", source))


def obstacle(model: Any, name: str, any_rows: bool = False) -> str | None:
    """Why the model would not run with an `nn.Linear` of ours in this module's place."""
    module, (parent_name, _, attribute) = model.get_submodule(name), name.rpartition(".")
    if type(module) is not torch.nn.Linear:
        return f"a {type(module).__name__} is no plain linear layer"
    if (module.out_features % 8 and not any_rows) or module.in_features % 16:
        return f"its shape {[module.out_features, module.in_features]} is no multiple of [8, 16]"
    if attribute in _weights_read_in(type(model.get_submodule(parent_name)).__module__):
        return "the model reads its weight directly"
    kept = (getattr(model, key, None) or () for key in ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict"))
    if any(f".{pattern}." in f".{name}.weight." for patterns in kept for pattern in patterns):
        return "the model keeps it in float32"
    return None


def outside_the_decoder(model: Any, name: str) -> str | None:
    """Why `linears=True` does not mean this layer."""
    parts = name.split(".")
    enclosing = (model.get_submodule(".".join(parts[:end])) for end in reversed(range(len(parts))))
    part = next((module for module in enclosing if hasattr(module, "base_model_prefix")), None)
    if not any(each.isdigit() for each in parts):
        return "outside the decoder layers"
    if part is not None and part.config.model_type != model.config.get_text_config().model_type:
        return "outside the decoder layers"
    return "a router" if _ROUTER_NAMES & set(parts) else None


def is_sensitive(model: Any, name: str) -> bool:
    """Beside experts, all linear layers are: every token passes them, and they are few of the weights.

    In a model without experts, the feed-forward blocks take their place.
    """
    if not _FEED_FORWARD_NAMES & set(name.split(".")):
        return True
    return any(isinstance(module, Experts) or is_experts(module) for module in model.modules())
