"""Modules over the ops."""

from ._experts import Experts
from ._group_quant import GroupQuant
from ._linear import Linear
from ._moe import MoE, Router

__all__ = ["Experts", "GroupQuant", "Linear", "MoE", "Router"]

# Pickles then name the public place, which stays.
for _class in (Experts, GroupQuant, Linear, MoE, Router):
    _class.__module__ = __name__
