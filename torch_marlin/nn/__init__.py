"""Modules over the ops."""

from ._attention import CachedAttention, LatentAttention, PagedAttention
from ._capture import AuxHiddenCapture
from ._checksum import Checksum
from ._decoder import FusedLinear, FusedQKV, FusedRouter
from ._embedding import Embedding
from ._experts import Experts
from ._group_quant import GroupQuant
from ._heads import CandidateSelector, ConfidenceHead, MarkovHead, PromptLookup
from ._layers import DecoderLayers
from ._linear import Linear
from ._low_rank import LowRankExperts
from ._mlp import FusedMlp, SharedExperts
from ._moe import MoE, Router
from ._recurrent import CausalConv, GatedNorm, GatedRecurrence
from ._running import RunningRequests
from ._screened import ScreenedLinear

__all__ = [
    "AuxHiddenCapture",
    "CachedAttention",
    "CandidateSelector",
    "CausalConv",
    "Checksum",
    "ConfidenceHead",
    "DecoderLayers",
    "Embedding",
    "Experts",
    "FusedLinear",
    "FusedMlp",
    "FusedQKV",
    "FusedRouter",
    "GatedNorm",
    "GatedRecurrence",
    "GroupQuant",
    "LatentAttention",
    "Linear",
    "LowRankExperts",
    "MarkovHead",
    "MoE",
    "PagedAttention",
    "PromptLookup",
    "Router",
    "RunningRequests",
    "ScreenedLinear",
    "SharedExperts",
]

# Pickles then name the public place, which stays.
for _name in __all__:
    globals()[_name].__module__ = __name__
