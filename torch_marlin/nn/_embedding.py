"""`Embedding`."""

import torch
from torch import Tensor

from .._weights.layout import parse_layout
from .._weights.tiling import untile_rows
from .._weights.weight import QuantizedWeight
from ..meta.checks import FLOAT_DTYPES
from ._shared import check_quantized


def _rows(packed: Tensor, layout: str, ids: Tensor, count: int) -> Tensor:
    return untile_rows(packed, parse_layout(layout), ids, count).dequantize()[0]


# Dynamo cannot trace a layout's Python. It takes this op whole, and the compiler behind it sees the plain ops within.
_library = torch.library.Library("marlin_internal", "DEF")
_library.define("rows(Tensor packed, str layout, Tensor ids, int count) -> Tensor")
_library.impl("rows", _rows, "CompositeImplicitAutograd")


class Embedding(torch.nn.Embedding):
    """`torch.nn.Embedding` on a weight [num_embeddings, embedding_dim] of integers, which a `Linear` may share.

    dtype: of the results. It follows the module's `to`.
    """

    weight: QuantizedWeight  # type: ignore[assignment]
    _like: Tensor

    def __init__(self, weight: QuantizedWeight, dtype: torch.dtype = torch.float32) -> None:
        torch.nn.Module.__init__(self)
        check_quantized("weight", weight, ("num_embeddings", "embedding_dim"))
        if weight._layout.format.code.is_float or weight._layout.orders:
            raise ValueError(f"weight: must be integers without activation order, got {weight.extra_repr()}")
        if dtype not in FLOAT_DTYPES:
            raise ValueError(f"dtype: must be one of {list(FLOAT_DTYPES)}, got {dtype!r}")
        self.num_embeddings, self.embedding_dim = weight.shape
        self.weight = weight.with_gating(False)
        self.padding_idx = self.max_norm = None
        self.norm_type = 2.0
        self.scale_grad_by_freq = self.sparse = False
        self.register_buffer("_like", torch.zeros((), dtype=dtype, device=weight.device), persistent=False)

    def reset_parameters(self) -> None:
        """It has none."""

    def forward(self, input: Tensor) -> Tensor:
        """input: ids of any shape. Returns [..., embedding_dim]."""
        read = torch.ops.marlin_internal.rows if torch.compiler.is_dynamo_compiling() else _rows
        rows = read(self.weight.packed, self.weight.layout, input.flatten(), self.num_embeddings)
        return rows.to(self._like.dtype).reshape(*input.shape, self.embedding_dim)

    def _stand_in(self) -> Tensor:
        """It has a float table's shape, dtype and device, and one element of memory."""
        return self._like.expand(self.weight.shape)
