"""One projection's update, and its gradient, between PEFT's form and the kernels'."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..._runtime.chain import Chain
from ..._runtime.params import Pointer
from ..._runtime.spec import Spec
from ...meta.training import LowRank
from ..gemm.sum_shares import SumShares
from .add_later_runs import AddLaterRuns
from .convert_floats import ConvertFloats, convert_floats
from .factor import Addend
from .factor_products import FactorProducts, Gradient, Rows, Terms, factor_products
from .transpose_factor import TransposeFactor, transpose_factor


def update_kernels(dtype: torch.dtype) -> list[Spec]:
    return [FactorProducts(dtype), SumShares(dtype), AddLaterRuns(), TransposeFactor(), ConvertFloats()]


def _b_by_expert(b: Tensor, given: LowRank) -> Tensor:
    """From b^T, whose rows are PEFT's columns."""
    return b.view(given.rank, given.experts, -1).transpose(0, 1)


def _b_as_rows(b: Tensor) -> Tensor:
    return b.transpose(0, 1).flatten(0, 1)


class Update(NamedTuple):
    """Views of what the forward pass keeps."""

    a: Tensor  # [experts, rank, K]
    b: Tensor  # [experts, rank, N], with N in the packed weights' order
    scale: float
    terms: Tensor  # by position

    @staticmethod
    def of(given: LowRank, factors: Tensor, terms: Tensor) -> "Update":
        a, b = factors.split([given.a.numel(), given.b.numel()])
        return Update(a.view(given.experts, given.rank, -1), _b_by_expert(b, given), given.scale, terms)

    def convert_factors(self, chain: Chain, given: LowRank) -> None:
        convert_floats(chain, self.a, given.a)
        transpose_factor(chain, _b_as_rows(self.b), given.b, source_has_halves=given.has_halves)

    def for_tokens(self, part: slice) -> "Update":
        return self._replace(terms=self.terms[part])

    def forward(self, chain: Chain, x: Rows) -> Addend:
        factor_products(chain, x, Terms(self.terms, self.a, self.scale))
        return Addend(self.terms, self.b)


class UpdateGradient:
    """Fills the gradients of PEFT's two tensors, from one piece of the tokens after another."""

    def __init__(self, chain: Chain, given: LowRank, of_a: Tensor, of_b: Tensor) -> None:
        self._given, self._of_a, self._of_b, self._adds = given, of_a, of_b, False
        wide = of_a if of_a.dtype == torch.float32 else chain.empty(of_a, *of_a.shape, dtype=torch.float32)
        self._a = wide.unflatten(0, (given.experts, -1))
        self._b = _b_by_expert(chain.empty(of_b, of_b.numel(), dtype=torch.float32), given)

    def through_b(self, chain: Chain, update: Update, of_y: Rows, gains: Pointer = None) -> Addend:
        """Adds to b's gradient, and gives what the update adds to that of the input."""
        terms = Terms(chain.empty(update.terms, *update.terms.shape), update.b, update.scale)
        factor_products(chain, of_y, terms, Gradient(self._b, update.terms, gains, self._adds))
        return Addend(terms.out, update.a)

    def through_a(self, chain: Chain, from_b: Addend, x: Rows) -> None:
        """Adds to a's gradient, which ends the piece."""
        factor_products(chain, x, gradient=Gradient(self._a, from_b.terms, None, self._adds))
        self._adds = True

    def finish(self, chain: Chain) -> None:
        transpose_factor(chain, self._of_b, _b_as_rows(self._b), out_has_halves=self._given.has_halves)
        if self._of_a.dtype != torch.float32:
            convert_floats(chain, self._of_a, self._a)
