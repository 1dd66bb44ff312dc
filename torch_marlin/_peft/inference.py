"""Reads the active LoRA adapters out of PEFT's wrappers, for `fused_linear` and `low_rank_moe`.

Importing this does not import PEFT. A wrapper that does anything but add its products is left to be called.
"""

import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..nn import Experts
from .experts import Factors


class Adapters(NamedTuple):
    """Those of one matrix, which become one of a higher rank."""

    terms: list[Factors]
    experts: int | None = None
    has_halves: bool = False  # their b has all the gate's rows before the up's

    @property
    def device(self) -> torch.device:
        return self.terms[0].a.device

    def shapes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Of a and of b, as the ops take them."""
        lead = () if self.experts is None else (self.experts,)
        rank = sum(len(term.a) for term in self.terms) // (self.experts or 1)
        return (*lead, rank, self.terms[0].a.shape[1]), (*lead, rank, len(self.terms[0].b))

    def write(self, a: Tensor, b: Tensor) -> None:
        experts = self.experts or 1
        halves = 2 if self.has_halves else 1
        ranks = [len(term.a) // experts for term in self.terms]
        parts = (each.view(experts, sum(ranks), -1).split(ranks, 1) for each in (a, b))
        for term, own_a, own_b in zip(self.terms, *parts, strict=True):
            own_a.copy_(term.a.unflatten(0, (experts, -1)))
            by_expert = term.b.unflatten(0, (halves, -1)).unflatten(2, (-1, experts)).permute(3, 2, 1, 0)
            torch.mul(by_expert, term.scale, out=own_b.unflatten(2, (-1, halves)))


def _ours(name: str) -> Any:
    return getattr(sys.modules.get(f"{__package__}.layers"), name, None)


def _active(wrapper: Any) -> list[Factors] | None:
    if wrapper.merged:
        return None if wrapper.disable_adapters else []  # a call would unmerge it first
    names = [] if wrapper.disable_adapters else [name for name in wrapper.active_adapters if name in wrapper.lora_A]
    if any(name in wrapper.lora_variant or wrapper.lora_bias[name] for name in names):
        return None
    factors = [(wrapper.lora_A[name], wrapper.lora_B[name]) for name in names]
    if any(type(factor) is not torch.nn.Linear for pair in factors for factor in pair):
        return None
    return [Factors(a.weight, b.weight, wrapper.scaling[name]) for (a, b), name in zip(factors, names, strict=True)]


def of_linear(module: Any) -> tuple[Any, Adapters] | None:
    """The layer within the wrapper, and its adapters."""
    theirs = getattr(sys.modules.get("peft.tuners.lora.layer"), "Linear", None)
    if type(module) not in (theirs, _ours("Linear")) or (terms := _active(module)) is None:
        return None
    return module.base_layer, Adapters(terms)


def of_experts(module: Any) -> tuple[Experts, Adapters, Adapters] | None:
    """The packed layer within the wrappers, and the adapters of its two products."""
    terms: dict[str, list[Factors]] = {"gate_up": [], "down": []}
    rows_alternate = False
    base = module
    while type(base) is _ours("ParamWrapper"):
        if (active := _active(base)) is None:
            return None
        terms[base._weight_name] += active
        rows_alternate |= base._rows_alternate
        base = base.base_layer
    if base is module or type(base) is not Experts:
        return None
    has_halves = base.gate_up.gated and not rows_alternate
    return base, Adapters(terms["gate_up"], base.num_experts, has_halves), Adapters(terms["down"], base.num_experts)
