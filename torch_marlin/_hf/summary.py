"""`summary`."""

import re
from collections import defaultdict

import torch

from .._weights.weight import QuantizedWeight


def leave(module: torch.nn.Module, reason: str) -> None:
    """Notes, for the summary, why a module stays in floats, or in a wider format than it was stored in."""
    module._marlin_left = reason  # type: ignore[assignment]


def summary(model: torch.nn.Module) -> str:
    """A table of what is packed and how, and of the matrices that were left in floats and why."""
    rows: dict[tuple[str, str], list[int]] = defaultdict(list)
    seen: set[int] = set()
    for name, module in model.named_modules():
        weights = [child for child in module.children() if isinstance(child, QuantizedWeight)]
        floats = [each for each in module.parameters(recurse=False) if each.dim() > 1 and id(each) not in seen]
        seen.update(map(id, floats))
        reason = getattr(module, "_marlin_left", None)
        note = f": {reason}" if reason else ""
        if weights:
            schemes = (f"{each.format}, group {each.group_size}".replace("group -1", "per row") for each in weights)
            size = sum(each.nbytes for each in weights if id(each) not in seen)
            state = " and ".join(dict.fromkeys(schemes)) + (note if size else ": shared")
            seen.update(map(id, weights))
        elif floats:
            state = str(floats[0].dtype).removeprefix("torch.") + note
            size = sum(each.nbytes for each in floats)
        elif reason:
            state = f"shared{note}"
            size = 0
        else:
            continue
        rows[re.sub(r"\b\d+\b", "*", name), state].append(size)
    width = max((len(name) for name, _ in rows), default=0)
    lines = [
        f"{name:{width}} {len(sizes):4} x {sum(sizes) / len(sizes) / 1e6:8.1f} MB  {state}"
        for (name, state), sizes in rows.items()
    ]
    return "\n".join((*lines, f"{sum(map(sum, rows.values())) / 1e9:.2f} GB in all"))
