"""A checkpoint's weight that has not been read yet, and `read_weight`."""

import builtins
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from .._weights.plain import Plain, checked_plain
from .._weights.slicing import Index, indexes
from .._weights.weight import QuantizedWeight, build
from .files import CPU, Tensors
from .floats import read_stacked_mxfp4
from .matrix import Matrix, read_codes
from .readers import choose_reader
from .settings import Settings


@dataclass(frozen=True)
class StoredWeight:
    """It slices as a `QuantizedWeight` does, and then reads only the codes that it needs."""

    matrices: Sequence[Matrix]  # one, one for each expert, or each expert's gate and up in turn
    device: torch.device
    stacked: bool = False
    gated: bool = False

    def __post_init__(self) -> None:
        first = self.matrices[0]
        for matrix in self.matrices:
            if (matrix.format, matrix.group_size) != (first.format, first.group_size):
                raise ValueError(
                    f"{matrix.name}: must be {first.format.name} with group size {first.group_size}, like {first.name} "
                    f"with which it is fused; got {matrix.format.name} with group size {matrix.group_size}"
                )

    @property
    def _halves(self) -> int:
        return 1 + self.gated

    @property
    def _experts(self) -> int:
        return len(self.matrices) // self._halves

    @property
    def shape(self) -> torch.Size:
        rows, columns = self.matrices[0].shape
        return torch.Size((*[self._experts] * self.stacked, self._halves * rows, columns))

    @property
    def _column_unit(self) -> int:
        return self.matrices[0].format.column_unit(self.matrices[0].group_size)

    def column_groups(self) -> Tensor | None:
        if all(matrix.is_in_order() for matrix in self.matrices):
            return None
        groups = torch.stack([matrix.groups() for matrix in self.matrices])
        return groups.view(*self.shape[:-2], self._halves, -1).squeeze(-2)

    def slice(self, experts: Index = None, rows: Index = None, columns: Index = None) -> QuantizedWeight:
        if experts is not None:
            if not self.stacked:
                raise ValueError(f"experts: the weight must be [E, N, K] to choose from, got {list(self.shape)}")
            chosen = indexes("experts", experts, self._experts, CPU).tolist()
            own = [
                self.matrices[self._halves * expert + half] for expert in chosen or [0] for half in range(self._halves)
            ]
            part = replace(self, matrices=own).slice(None, rows, columns)
            return part if chosen else part.slice(experts=builtins.slice(0))  # no expert, but still a layout
        height, width = self.matrices[0].shape
        matrices = self.matrices
        if run := _aligned_run(rows, height, unit=16):
            matrices, rows = [matrix.with_rows(run) for matrix in matrices], None
        run = _aligned_run(columns, width, unit=max(32, self._column_unit))  # so it starts with a word, at any width
        if run and self.column_groups() is None:
            matrices, columns = [matrix.with_columns(run) for matrix in matrices], None
        weight = replace(self, matrices=matrices).read()
        return weight if rows is None and columns is None else weight.slice(None, rows, columns)

    def read(self, any_rows: bool = False) -> QuantizedWeight:
        """Reads a few experts' codes at a time. any_rows: as for a vocabulary, they need be no multiple of 8."""
        try:
            sides = self._side_tensors()
            return build(self._source(sides), sides.layout(self.gated, any_rows), self.shape, self.device)
        except ValueError as error:
            for matrix in self.matrices if len(self.matrices) > 1 else ():
                StoredWeight([matrix], self.device).read()  # raises for the one at fault
            raise ValueError(f"{self.matrices[0].name}: {error}") from None

    def dequantize(self) -> Tensor:
        """float32, for what stays unpacked, such as a router."""
        return self.plain().dequantize().view(self.shape)

    def plain(self) -> Plain:
        try:
            return self._source(self._side_tensors())(builtins.slice(0, self._experts))
        except ValueError as error:
            raise ValueError(f"{self.matrices[0].name}: {error}") from None

    def _side_tensors(self) -> Plain:
        """Everything but the codes, which a tensor without storage stands in for."""
        matrices, first, experts, halves = self.matrices, self.matrices[0], self._experts, self._halves
        rows, columns = self.shape[-2:]
        scales = torch.stack([matrix.scales() for matrix in matrices])
        zeros = g_idx = global_scale = None
        if first.format.has_minima:
            zeros = torch.stack([matrix.zeros() for matrix in matrices if matrix.zeros]).view(experts, rows, -1)
        elif any(matrix.zeros for matrix in matrices):
            middle = torch.full_like(scales[0], first.format.middle, dtype=torch.uint8)
            zeros = torch.stack([matrix.zeros() if matrix.zeros else middle for matrix in matrices])
            zeros = None if (zeros == middle).all() else zeros.view(experts, rows, -1)
        if any(matrix.g_idx for matrix in matrices):
            g_idx = torch.stack([matrix.groups() for matrix in matrices]).view(experts, halves, columns).squeeze(1)
        if first.global_scale:
            by_matrix = [matrix.global_scale() for matrix in matrices if matrix.global_scale]
            if first.format.has_superblocks:
                global_scale = torch.cat(by_matrix).unflatten(0, (experts, rows))
            else:
                global_scale = torch.stack([each.reshape(()) for each in by_matrix]).view(experts, halves)
        codes = torch.zeros((), dtype=torch.uint8, device=CPU).expand(experts, rows, columns)
        scales = scales.view(experts, rows, -1)
        return checked_plain(codes, scales, first.format, first.group_size, zeros, g_idx, global_scale)

    def _source(self, sides: Plain) -> Callable[[builtins.slice], Plain]:
        def read(part: slice) -> Plain:
            matrices = self.matrices[self._halves * part.start : self._halves * part.stop]
            codes = read_codes(matrices, self.device)
            sides.format.code.check(codes)
            plain = replace(sides.select(part), codes=codes.view(-1, *sides.codes.shape[1:]))
            return plain.map(lambda tensor: tensor.to(self.device))

        return read


def _aligned_run(index: Index, size: int, unit: int) -> slice | None:
    """`index`, if it is a run of whole units."""
    if not isinstance(index, slice):
        return None
    start, stop, step = index.indices(size)
    return slice(start, stop) if step == 1 and start < stop and start % unit == stop % unit == 0 else None


def read_weight(
    tensors: Mapping[str, Tensor],
    names: str | Sequence[str] | Sequence[tuple[str, str]],
    shape: tuple[int, int],
    quantization_config: Mapping[str, Any],
    *,
    device: torch.device | str | None = None,
    experts: Index = None,
    rows: Index = None,
    columns: Index = None,
) -> QuantizedWeight:
    """Packs a weight from a checkpoint's tensors, in any format that `from_pretrained` reads. Nothing is rounded.

    tensors: by their names in the checkpoint. Only this weight's are looked up, so the mapping may be lazy.
    names: a projection, such as "model.layers.0.self_attn.q_proj"; one for each expert; or for each expert a
        pair of gate and up, which gives a gated weight. gpt-oss's stacked "...experts.gate_up_proj" is one name.
    shape: (N, K) of one projection.
    quantization_config: as in the checkpoint's config.json.
    device: torch's default device unless given.
    experts, rows, columns: as in `QuantizedWeight.slice`. Of a run, only its own codes are read.
    """
    if not isinstance(tensors, Mapping):
        raise TypeError(f"tensors: must be a mapping from names to tensors, got {type(tensors).__name__}")
    if not isinstance(shape, Sequence) or len(shape) != 2 or not all(isinstance(n, int) and n > 0 for n in shape):
        raise ValueError(f"shape: must be the (N, K) of one projection, got {shape!r}")
    source, place = Tensors.of(tensors), torch.empty(0, device=device).device
    values = dict(quantization_config) if isinstance(quantization_config, Mapping) else quantization_config
    reader = choose_reader(source, Settings("quantization_config", values))
    if isinstance(names, str) and f"{names}_blocks" in source:
        gated = names.endswith("gate_up_proj")
        matrices = read_stacked_mxfp4(source, names, source[f"{names}_blocks"].shape[0], *shape, halves=1 + gated)
        return StoredWeight(matrices, place, stacked=True, gated=gated).slice(experts, rows, columns)

    by_expert = [[names]] if isinstance(names, str) else [[each] if isinstance(each, str) else each for each in names]
    if {len(each) for each in by_expert} not in ({1}, {2}):
        raise ValueError(f"names: must be a name, a list of names or a list of pairs, got {names!r}")
    matrices = []
    for name in (name for each in by_expert for name in each):
        if (matrix := reader(name, *shape)) is None:
            raise ValueError(f"names: each must be stored quantized as quantization_config says, got {name!r}")
        matrices.append(matrix)
    weight = StoredWeight(matrices, place, stacked=not isinstance(names, str), gated=len(by_expert[0]) == 2)
    return weight.slice(experts, rows, columns)
