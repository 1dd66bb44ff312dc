"""One projection's update, and its gradient, between PEFT's form and the kernels'."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..._runtime.chain import Chain
from ..._runtime.params import Pointer
from ...meta.adapters import LowRank
from ..gemm.operands import Tokens
from ..routing.tables import Tables
from .convert_floats import convert_floats
from .factor import Addend
from .factor_gradient import factor_gradient
from .low_rank_terms import low_rank_terms
from .transpose_factor import transpose_factor


def _empty_b(chain: Chain, given: LowRank, dtype: torch.dtype) -> Tensor:
    return chain.empty(given.b, given.rank, given.experts, len(given.b), dtype=dtype).transpose(0, 1)


def _as_rows(b: Tensor) -> Tensor:
    return b.transpose(0, 1).flatten(0, 1)


class Update(NamedTuple):
    a: Tensor  # [experts, rank, K]
    b: Tensor  # [experts, rank, N], with N in the packed weights' order
    scale: float
    terms: Tensor  # of the forward pass, by position. See `_adapted_moe` in meta/adapters.py

    @staticmethod
    def of(chain: Chain, given: LowRank | None, terms: Tensor | None, dtype: torch.dtype) -> "Update | None":
        if given is None or terms is None:
            return None
        a, b = chain.empty(given.a, *given.a.shape, dtype=dtype), _empty_b(chain, given, dtype)
        convert_floats(chain, a, given.a)
        transpose_factor(chain, _as_rows(b), given.b, source_has_halves=given.has_halves)
        return Update(a.unflatten(0, (given.experts, -1)), b, given.scale, terms)

    def for_tokens(self, part: slice) -> "Update":
        return self._replace(terms=self.terms[part])

    @property
    def kept(self) -> Addend:
        """What `forward` gave."""
        return Addend(self.terms, self.b)

    def forward(self, chain: Chain, x: Tokens, sources: Pointer, tables: Tables) -> Addend:
        low_rank_terms(chain, self.terms, x, sources, self.a, self.scale, tables)
        return self.kept

    def backward(self, chain: Chain, of_y: Tokens, sources: Pointer, tables: Tables) -> Addend:
        terms = chain.empty(self.terms, *self.terms.shape)
        low_rank_terms(chain, terms, of_y, sources, self.b, self.scale, tables)
        return Addend(terms, self.a)


class UpdateGradient:
    """Fills the gradients of PEFT's two tensors, from one piece of the tokens after another."""

    def __init__(self, chain: Chain, given: LowRank, of_a: Tensor, of_b: Tensor) -> None:
        self._given, self._of_a, self._of_b = given, of_a, of_b
        wide = of_a if of_a.dtype == torch.float32 else chain.empty(of_a, *of_a.shape, dtype=torch.float32)
        self._totals = {"a": wide.unflatten(0, (given.experts, -1)), "b": _empty_b(chain, given, torch.float32)}
        self._started: set[str] = set()

    def add(
        self, chain: Chain, name: str, terms: Tensor, x: Tokens, sources: Pointer, tables: Tables, gains: Pointer = None
    ) -> None:
        factor_gradient(chain, self._totals[name], terms, x, sources, gains, tables, adds=name in self._started)
        self._started.add(name)

    def finish(self, chain: Chain) -> None:
        transpose_factor(chain, self._of_b, _as_rows(self._totals["b"]), out_has_halves=self._given.has_halves)
        if self._of_a.dtype != torch.float32:
            convert_floats(chain, self._of_a, self._totals["a"])
