"""Brings the factors of one expert layer, however they were written, to the form that PEFT now holds."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._hf.experts import FloatExperts, is_experts
from ..nn import Experts
from .layers import weight_names


class Pair(NamedTuple):
    a: Tensor
    b: Tensor


@dataclass(frozen=True)
class ExpertLayer:
    """Packed, or in floats."""

    shapes: dict[str, torch.Size]  # [experts, N, K] of each projection, the first one first
    rows_alternate: bool

    @staticmethod
    def of(module: Any) -> "ExpertLayer | None":
        if isinstance(module, Experts):
            shapes = {theirs: getattr(module, ours).shape for theirs, ours in weight_names(module).items()}
            return ExpertLayer(shapes, getattr(module, "_rows_alternate", False))
        if not is_experts(module):
            return None
        floats = FloatExperts("", module)
        shapes = {projection: floats.matrices(projection).shape for projection in floats.projections}
        return ExpertLayer(shapes, floats.alternates(floats.projections[0]))

    @property
    def count(self) -> int:
        return self.shapes["down_proj"][0]

    def parts(self, projection: str) -> tuple[int, ...]:
        """Which of an expert's gate, up and down matrices it holds."""
        return {"gate_up_proj": (0, 1), "up_proj": (1,), "down_proj": (2,)}[projection]

    def stacked(self, projection: str, pairs: Mapping[tuple[int, int], Pair]) -> Pair:
        """From float32 factors [rank, K] and [n, rank] by expert and part. Zeros fill up the lesser ranks."""
        experts, rows, columns = self.shapes[projection]
        parts = self.parts(projection)
        ranks = [sum(len(pairs[e, part].a) for part in parts if (e, part) in pairs) for e in range(experts)]
        a = torch.zeros(experts, max(ranks), columns, dtype=torch.float32, device="cpu")
        b = a.new_zeros(experts, rows, max(ranks))
        alternates = self.rows_alternate and len(parts) == 2
        halves = (b[:, 0::2], b[:, 1::2]) if alternates else b.chunk(len(parts), 1)
        for expert in range(experts):
            start = 0
            for part, half in zip(parts, halves, strict=True):
                if (pair := pairs.get((expert, part))) is not None:
                    own = slice(start, start + len(pair.a))
                    a[expert, own] = pair.a
                    half[expert, :, own] = pair.b
                    start = own.stop
        return _flattened(a, b)

    def shapes_transpose(self, name: str, projection: str, pair: Pair) -> bool | None:
        """Whether stacked factors are those of the transposed matrices. None if they fit either way."""
        experts, rows, columns = self.shapes[projection]
        a, b = pair
        fits = a.dim() == b.dim() == 2 and len(a) == b.shape[1] and not len(a) % experts
        if not fits or (len(b), a.shape[1]) not in ((rows, columns), (columns, rows)):
            raise ValueError(
                f"{name}.{projection}: its factors must be [{experts} * rank, {columns}] and "
                f"[{rows}, rank * {experts}], got {list(a.shape)} and {list(b.shape)}"
            )
        return None if rows == columns else len(b) != rows

    def rearranged(self, pair: Pair, is_transposed: bool, groups_by_expert: bool) -> Pair:
        a = pair.a.unflatten(0, (self.count, -1))
        if groups_by_expert:
            b = pair.b.unflatten(1, (self.count, -1)).permute(1, 0, 2)
        else:
            b = pair.b.unflatten(1, (-1, self.count)).permute(2, 0, 1)
        return _flattened(b.mT, a.mT) if is_transposed else _flattened(a, b)


def _flattened(a: Tensor, b: Tensor) -> Pair:
    """From [experts, rank, K] and [experts, N, rank]."""
    return Pair(a.flatten(0, 1), b.permute(1, 2, 0).flatten(1))
