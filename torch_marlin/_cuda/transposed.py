"""A gradient's way back through one quantized weight."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._runtime.chain import Chain
from .._runtime.params import Pointer
from .._runtime.spec import Spec
from .._runtime.target import Target
from .._weights.layout import parse_layout
from .gemm.grouped_gemm import GroupedGemm, Variant
from .gemm.operands import EpilogueSettings, FormatSettings, Tokens, Weights
from .gemm.reorder_columns import ReorderColumns, in_stored_order, restore_columns
from .low_rank.factor import Addend
from .routing.adopt_tables import AdoptTables
from .routing.routing import NO_ROUTING, RoutingParams
from .routing.tables import Tables


class Routes(NamedTuple):
    """Which rows go with which expert."""

    routing: RoutingParams = NO_ROUTING
    tables: Tables | None = None  # None for one matrix
    sources: Pointer = None  # by position: the row that is read, if it is not the position itself
    targets: Pointer = None  # and the one that is written


_DENSE = Routes()


class TransposedPlan:
    """The kernels that take a gradient back through one weight."""

    def __init__(self, target: Target, dtype: torch.dtype, layout: str, adapted: bool = False) -> None:
        self.target, self.layout = target, parse_layout(layout)
        format, variant = FormatSettings.of(self.layout, dtype), Variant(transposed=True, adapted=adapted)
        self.grouped = GroupedGemm.family(self.layout, format, EpilogueSettings(dtype), target, variant)
        self.tiles = [spec.tile for spec in self.grouped]
        self.specs: list[Spec] = [*reversed(self.grouped), AdoptTables(), ReorderColumns()]

    def launch(
        self,
        chain: Chain,
        which: int,
        out: Tensor,
        of_y: Tokens,
        weights: Weights,
        routes: Routes = _DENSE,
        addend: Addend | None = None,
    ) -> None:
        routing, tables, sources, targets = routes
        stored = out
        if self.layout.orders:
            stored = chain.empty(out, len(out), self.layout.stored_columns)
            addend = addend and addend._replace(factor=in_stored_order(addend.factor, weights))
        output = Tokens(stored).as_output()
        self.grouped[which].launch(
            chain, self.target, output, of_y, weights, tables, sources=sources, targets=targets, addend=addend
        )
        if self.layout.orders:
            restore_columns(chain, out, stored, weights, routing, tables.positions if tables and not targets else None)
