"""Modules over the ops."""

from ._capture import AuxHiddenCapture
from ._experts import Experts
from ._group_quant import GroupQuant
from ._heads import CandidateSelector, ConfidenceHead, MarkovHead
from ._linear import Linear
from ._moe import MoE, Router

__all__ = [
    "AuxHiddenCapture",
    "CandidateSelector",
    "ConfidenceHead",
    "Experts",
    "GroupQuant",
    "Linear",
    "MarkovHead",
    "MoE",
    "Router",
]

# Pickles then name the public place, which stays.
for _name in __all__:
    globals()[_name].__module__ = __name__
