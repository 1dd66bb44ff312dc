"""Fused quantized Mixture-of-Experts layers for PyTorch.

Importing registers `torch.ops.marlin.*`. It compiles nothing and touches no GPU.
"""

from . import nn, ops
from ._checkpoints.stored import read_weight
from ._generation.generate import GenerationStats, Logprobs, generate
from ._generation.kept import free_caches
from ._hf.compare import Comparison, compare
from ._hf.drafter.eagle import Eagle3Drafter
from ._hf.drafter.load import load_drafter
from ._hf.drafter.module import Drafter
from ._hf.load import from_pretrained
from ._hf.quantize import quantize_model
from ._hf.save import save_pretrained
from ._hf.summary import summary
from ._hf.tokenizer import load_tokenizer
from ._offload import offload_experts
from ._parallel import shard
from ._peft.load import load_adapter
from ._version import __version__ as __version__
from ._warm_up import warm_up
from ._weights.sketch import Sketch, sketch
from ._weights.weight import QuantizedWeight, UnpackedWeight, pack, quantize
from .ops._layers import LayerWeights

__all__ = [
    "Comparison",
    "Drafter",
    "Eagle3Drafter",
    "GenerationStats",
    "LayerWeights",
    "Logprobs",
    "QuantizedWeight",
    "Sketch",
    "UnpackedWeight",
    "compare",
    "free_caches",
    "from_pretrained",
    "generate",
    "load_adapter",
    "load_drafter",
    "load_tokenizer",
    "nn",
    "offload_experts",
    "ops",
    "pack",
    "quantize",
    "quantize_model",
    "read_weight",
    "save_pretrained",
    "shard",
    "sketch",
    "summary",
    "warm_up",
]

# Pickles then name the public place, which stays.
for _public in (Comparison, Drafter, Eagle3Drafter, LayerWeights, Logprobs, Sketch, UnpackedWeight):
    _public.__module__ = __name__
