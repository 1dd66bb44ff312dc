"""An MLP's activation, on products that other kernels made."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ..._runtime.chain import Chain
from ..._runtime.params import Reads
from ..._runtime.spec import Spec
from ..._weights.formats import ceil_div
from .operands import EpilogueSettings, OutputParams

_MAX_THREADS = 256


class ActivateParams(NamedTuple):
    gate: Reads
    up: Reads
    x: Reads
    weigher: Reads
    output: OutputParams
    x_row_chunks: int
    weigher_chunks: int


@dataclass(frozen=True)
class Activate(Spec):
    source = "gemm/activate.cu"
    params = ActivateParams

    epilogue: EpilogueSettings

    def launch(
        self, chain: Chain, output: OutputParams, products: Sequence[Tensor], rows: Tensor, weigher: Tensor | None
    ) -> None:
        """products: the gate's, if there is one, and the up's. rows: the tokens that the weigher multiplies."""
        weigher_chunks = 0 if weigher is None else weigher.shape[1] // 8
        chunks = output.width // 8
        threads = min(_MAX_THREADS, 32 * ceil_div(max(chunks, weigher_chunks // 2), 32))
        params = ActivateParams(products[0], products[-1], rows, weigher, output, rows.stride(0) // 8, weigher_chunks)
        chain.launch(self, params, (len(rows), ceil_div(chunks, threads), 1), (threads, 1, 1))
