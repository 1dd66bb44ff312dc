"""The first half of an unquantized MLP for a handful of tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ..._runtime.chain import Chain
from ..._runtime.params import Reads
from ..._runtime.spec import Order, Spec
from ..._runtime.target import Target
from ..._weights.formats import ceil_div
from ..tuning import rules
from .few_floats import TILE_ROWS, FloatSettings, InputParams, MatrixParams
from .fusion import NormParams
from .operands import EpilogueSettings, OutputParams


class GateUpParams(NamedTuple):
    gate: MatrixParams
    up: MatrixParams
    weigher: Reads
    x: InputParams
    output: OutputParams


@dataclass(frozen=True)
class FewGateUp(Spec):
    source = "gemm/floats/few_gate_up.cu"
    params = GateUpParams

    floats: FloatSettings
    registers: int
    epilogue: EpilogueSettings

    def order(self, params: GateUpParams) -> Order:
        constants = (params.gate.data, params.up.data, params.weigher, params.x.norm.weight)
        return Order(early=constants if params.x.early else ())

    def launch(
        self,
        chain: Chain,
        target: Target,
        output: OutputParams,
        rows: Tensor,
        norm: NormParams,
        matrices: Sequence[MatrixParams],
        weigher: Tensor | None,
    ) -> None:
        """matrices: the gate's, if there is one, and the up's."""
        *_, gate, up = MatrixParams(), *matrices
        x = InputParams.of(rows, norm, early=chain.is_settled(gate.data, up.data, weigher, norm.weight))
        tile_rows = TILE_ROWS if weigher is None else TILE_ROWS - 2
        grid = (ceil_div(len(matrices) * up.rows, tile_rows), ceil_div(x.tokens, self.floats.max_tokens), 1)
        warps = rules.float_warps(target, grid[0] * grid[1], x.columns, self.registers)
        chain.launch(self, GateUpParams(gate, up, weigher, x, output), grid, (32 * warps, 1, 1))
