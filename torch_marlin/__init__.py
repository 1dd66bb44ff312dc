"""Fused quantized Mixture-of-Experts layers for PyTorch.

Importing registers `torch.ops.marlin.*`. It compiles nothing and touches no GPU.
"""

from . import nn, ops
from ._warm_up import warm_up
from ._weights.weight import QuantizedWeight, pack, quantize

__version__ = "0.1.0"
__all__ = ["QuantizedWeight", "nn", "ops", "pack", "quantize", "warm_up"]
