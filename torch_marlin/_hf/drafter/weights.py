"""The sizes of the weights that a pass through some modules reads."""

from collections.abc import Iterable
from typing import Any

from ..._engine.drafters.costs import Weights
from ..._weights.weight import QuantizedWeight
from ...nn import Experts
from ..experts import is_experts
from ..wrappers import decoder_layers, lm_head

_TOP_K_NAMES = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_k", "moe_topk", "moe_top_k")
_HOST_SLOWNESS = 50  # of a GPU's link to the host, against its own memory


def _sizes(module: Any) -> tuple[int, int]:
    """The bytes and the values of its own weights."""
    if isinstance(module, QuantizedWeight):
        cache = module._expert_cache
        missing = 0.0 if cache is None else 1 - cache.slots / len(module.packed)
        return round(module.nbytes * (1 + missing * _HOST_SLOWNESS)), module.shape.numel()
    tensors = list(module.parameters(recurse=False))
    return sum(each.nbytes for each in tensors), sum(each.numel() for each in tensors)


def weights_of(roots: Iterable[Any], layers: float = 0, config: Any = None) -> Weights:
    """config: tells how many experts a token takes."""
    modules = [module for root in roots if root is not None for module in root.modules()]
    stacks = [module for module in modules if isinstance(module, Experts) or is_experts(module)]
    routed = {part for stack in stacks for part in stack.modules()}
    totals = [
        sum(_sizes(module)[field] for module in modules if (module in routed) == is_routed)
        for is_routed in (False, True)
        for field in (0, 1)
    ]
    share = 0.0
    if stacks:
        top_k = next((count for name in _TOP_K_NAMES if isinstance(count := getattr(config, name, None), int)), 2)
        experts = stacks[0].num_experts if isinstance(stacks[0], Experts) else len(stacks[0].down_proj)
        share = min(1.0, top_k / max(1, experts))
    return Weights(layers, totals[0], totals[1], totals[2], totals[3], share)


def model_weights(model: Any, with_head: bool = True) -> Weights:
    layers = decoder_layers(model)
    return weights_of([*layers, lm_head(model) if with_head else None], len(layers), model.config.get_text_config())
