"""An expert layer's weights, however the checkpoint names and stacks them."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from .._checkpoints.files import FLOATS, Entry, Tensors
from .._checkpoints.floats import read_stacked_fp8, read_stacked_mxfp4, scales_divide
from .._checkpoints.matrix import Matrix, Reader
from .._checkpoints.settings import Settings
from .._checkpoints.stacked import read_stacked_packed
from .._checkpoints.stored import StoredWeight
from .experts import FloatExperts
from .sources import ExpertNames, Source

Stored = Matrix | Entry


def as_floats(stored: Stored, device: torch.device) -> Tensor:
    return stored.read(device) if isinstance(stored, Entry) else StoredWeight([stored], device).dequantize()


@dataclass
class StoredProjection:
    matrices: list[Stored]  # for each expert; if gated, its gate and up in turn
    bias: Callable[[], Tensor] | None = None  # [E, N], with the gate's rows first

    def floats(self, experts: FloatExperts, projection: str, like: Tensor, device: torch.device) -> Tensor:
        """As the module holds them."""
        out = torch.zeros_like(like, device=device)
        parts = experts.parts(projection, out.mT if experts.module.is_transposed else out)
        for index, stored in enumerate(self.matrices):
            parts[index % len(parts)][index // len(parts)].copy_(as_floats(stored, device))
        return out


def _shape(experts: FloatExperts, projection: str) -> tuple[int, int]:
    _, hidden, inner = experts.matrices("down_proj").shape
    return (hidden, inner) if projection == "down_proj" else (inner, hidden)


def read_apart(
    experts: FloatExperts, projection: str, names: ExpertNames, tensors: Tensors, reader: Reader
) -> StoredProjection:
    """Each expert has tensors of its own."""
    words = names.words[2:] if projection == "down_proj" else names.words[:2] if experts.gated else names.words[1:2]
    shape, count = _shape(experts, projection), experts.count
    stored = [names.projection(expert, word) for expert in range(count) for word in words]
    matrices = [reader(name, *shape) or tensors.claim(f"{name}.weight", FLOATS, shape) for name in stored]
    for expert in range(count, len(getattr(experts.module, projection))):  # see WithIdentityExperts
        for name in (names.projection(expert, word) for word in words):
            if not reader(name, *shape):
                tensors.claim_if_present(f"{name}.weight", FLOATS, shape)
    if not experts.module.has_bias and not any(f"{name}.bias" in tensors for name in stored):
        return StoredProjection(matrices)
    biases = [tensors.claim(f"{name}.bias", FLOATS, shape[:1]) for name in stored]
    return StoredProjection(matrices, lambda: torch.stack([entry.read() for entry in biases]).view(count, -1))


def read_stacked(
    experts: FloatExperts, projection: str, source: Source, tensors: Tensors, settings: Settings
) -> StoredProjection:
    """Quantized tensors that hold all the experts: one, or one for the gates and one for the ups."""
    keys, (rows, columns), count = source.in_order(), _shape(experts, projection), experts.count
    halves = 2 if projection == "gate_up_proj" else 1
    if f"{keys[0]}_blocks" in tensors:
        return StoredProjection([*read_stacked_mxfp4(tensors, keys[0], count, rows, columns, halves)])
    if experts.alternates(projection) or not set(source.operations()) <= {"Concatenate", "Transpose"}:
        raise ValueError(f"{keys[0]}: stacked experts must have the gate's rows first, got them rearranged")
    height = rows * halves // len(keys)
    may_be_either = "Transpose" in source.operations()
    if f"{keys[0]}_packed" in tensors:
        if experts.module.is_transposed or (may_be_either and height == columns):
            raise ValueError(
                f"{keys[0]}_packed: must be packed along its inputs, which this family's layout leaves open"
            )
        stacks = [read_stacked_packed(tensors, settings, key, count, height, columns) for key in keys]
    else:
        transposed = tensors[keys[0]].shape[1:] != (height, columns) if may_be_either else experts.module.is_transposed
        divide = scales_divide(settings)
        stacks = [read_stacked_fp8(tensors, key, count, height, columns, transposed, divide) for key in keys]
    by_expert = zip(*stacks, strict=True)
    runs = [slice(start, start + rows) for start in range(0, height, rows)]
    return StoredProjection([matrix.with_rows(run) for matrices in by_expert for matrix in matrices for run in runs])
