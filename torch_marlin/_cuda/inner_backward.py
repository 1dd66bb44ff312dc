"""An expert layer's gradient, from its output back through the down weights and the activation."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from .._runtime.chain import Chain
from .._runtime.spec import Spec
from .._runtime.target import Target
from .._weights.formats import ceil_div
from .._weights.layout import SLAB_ROWS, Layout
from .gemm.activation_backward import ActivationBackward, ActivationParams, FirstProductParams, GainGradientParams
from .gemm.grouped_gemm import GroupedGemm
from .gemm.operands import EpilogueSettings, OutputParams, Tokens
from .gemm.sum_gain_parts import GainPartsParams, SumGainParts
from .layer import Layer
from .low_rank.factor import Addend
from .routing.routing import RoutingParams
from .routing.tables import Tables
from .transposed import Routes, TransposedPlan
from .tuning.tiles import GroupedTile


class InnerWork(NamedTuple):
    routing: RoutingParams
    tables: Tables
    layer: Layer
    which: int  # of the tiles
    of_out: Tokens
    addend: Addend | None
    first: FirstProductParams
    of_gains: GainGradientParams
    activations: Tensor | None  # by position, if the down matrix's update needs them


def can_step_back(tile: GroupedTile, layout: Layout) -> bool:
    """Whether the product has registers for the activation's step, and its columns in their own order."""
    format = layout.format
    decodes_simply = format.code.is_float or (format.is_integer and format.bits in (2, 4, 8))
    return tile.teams == 1 and tile.wgmma_steps > 0 and decodes_simply and not layout.orders


class InnerBackwardPlan:
    """Wide tiles take the activation's step as their epilogue. After the others it is a kernel of its own."""

    def __init__(self, target: Target, layout: str, epilogue: EpilogueSettings, adapted: bool) -> None:
        self._down = down = TransposedPlan(target, epilogue.dtype, layout, adapted)
        self._activation = ActivationBackward(epilogue)
        self._sum = SumGainParts(epilogue.dtype)
        self._stepping: dict[int, GroupedGemm] = {
            which: replace(spec, epilogue=epilogue)
            for which, spec in enumerate(down.grouped)
            if can_step_back(spec.tile, down.layout)
        }
        self.specs: list[Spec] = [*reversed(self._stepping.values()), *down.specs, self._activation]
        if self._stepping:
            self.specs.append(self._sum)

    def launch(self, chain: Chain, work: InnerWork, batch_invariant: bool) -> None:
        """The two ways sum a gain's gradient in different orders."""
        if work.which in self._stepping and not batch_invariant:
            self._in_the_epilogue(chain, work)
        else:
            self._apart(chain, work)

    def _in_the_epilogue(self, chain: Chain, work: InnerWork) -> None:
        routing, tables, layer = work[:3]
        width = layer.down.layout.columns
        slabs = ceil_div(width, SLAB_ROWS)
        parts = chain.empty(work.of_out.values, routing.routes, slabs, 4, dtype=torch.float32)
        self._stepping[work.which].launch(
            chain,
            self._down.target,
            OutputParams(work.activations, width, *layer.settings, scales=None),
            work.of_out,
            layer.down,
            tables,
            sources=tables.sources,
            gains=tables.gains,
            addend=work.addend,
            first=work.first,
            gain_parts=parts,
        )
        self._sum.launch(chain, GainPartsParams(routing, tables.positions, parts, work.of_gains, slabs))

    def _apart(self, chain: Chain, work: InnerWork) -> None:
        routing, tables, layer = work[:3]
        inner = work.activations
        if inner is None:
            inner = chain.empty(work.of_out.values, routing.routes, layer.down.layout.columns)
        by_token = Routes(routing, tables, tables.sources)
        self._down.launch(chain, work.which, inner, work.of_out, layer.down, by_token, work.addend)
        params = ActivationParams(
            routing=routing,
            positions=tables.positions,
            first=work.first,
            inner=Tokens(inner).as_output(*layer.settings),
            of_gains=work.of_gains,
            keeps_activations=work.activations is not None,
        )
        self._activation.launch(chain, params)
