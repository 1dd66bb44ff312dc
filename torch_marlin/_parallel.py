"""Splits expert layers over the ranks of a device mesh.

Every rank sees all tokens and computes its part of each one's sum; one all-reduce adds the parts.
"""

import builtins
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from ._weights.slicing import Index
from ._weights.weight import QuantizedWeight
from .nn import Experts

Module = TypeVar("Module", bound=torch.nn.Module)


class Sliceable(Protocol):
    """A `QuantizedWeight`, or a checkpoint's weight that has not been read yet."""

    @property
    def shape(self) -> torch.Size: ...
    @property
    def _column_unit(self) -> int: ...
    def column_groups(self) -> Tensor | None: ...
    def slice(self, experts: Index = None, rows: Index = None, columns: Index = None) -> QuantizedWeight: ...


def check_parallel(parallel: str) -> None:
    if parallel not in ("expert", "tensor"):
        raise ValueError(f"parallel: must be 'expert' or 'tensor', got {parallel!r}")


@dataclass(frozen=True)
class Share:
    parallel: str
    rank: int
    ranks: int
    group_name: str | None = None  # None leaves the parts unsummed

    @staticmethod
    def of(mesh: Any, parallel: str) -> "Share":
        check_parallel(parallel)
        if getattr(mesh, "ndim", None) != 1:
            raise ValueError(f"mesh: must be a one-dimensional DeviceMesh, such as mesh['experts'], got {mesh!r}")
        return Share(parallel, mesh.get_local_rank(), mesh.size(), mesh.get_group().group_name)

    def _run(self, count: int) -> builtins.slice:
        return slice(count * self.rank // self.ranks, count * (self.rank + 1) // self.ranks)

    def check(self, down: Sliceable) -> None:
        if self.parallel == "expert":
            return
        count = down.shape[2]
        unit = down._column_unit
        fitting = [ranks for ranks in range(1, count + 1) if ranks == 1 or count % (ranks * unit) == 0]
        if self.ranks not in fitting:
            raise ValueError(
                f"mesh: tensor parallelism must leave each rank whole groups of {unit} of the {count} "
                f"intermediate channels, which takes one of {fitting} ranks, got {self.ranks}"
            )
        if (groups := down.column_groups()) is not None and groups.dim() == 3:
            raise ValueError("down: tensor parallelism needs one activation order for all rows, got one for each half")

    def experts(
        self, gate_up: Sliceable, down: Sliceable, gate_up_bias: Tensor | None, down_bias: Tensor | None, **options: Any
    ) -> Experts:
        """This rank's share of the layer that `Experts` makes of these arguments."""
        self.check(down)
        take = self._take_experts if self.parallel == "expert" else self._take_channels
        layer = Experts(**take(gate_up, down, gate_up_bias, down_bias), **options)
        layer._sum_over = self.group_name
        if self.group_name is not None and self.ranks > 1:
            layer._share = f"rank_{self.rank}_of_{self.ranks}"
        return layer

    def take(self, layer: Experts) -> Experts:
        weights = layer.gate_up, layer.down, layer.gate_up_bias, layer.down_bias
        return layer._as_share(self.experts(*weights, **layer._options()).train(layer.training))

    def _take_experts(
        self, gate_up: Sliceable, down: Sliceable, gate_up_bias: Tensor | None, down_bias: Tensor | None
    ) -> dict[str, Any]:
        own = self._run(down.shape[0])
        own_down = down.slice(experts=own)
        ids = torch.arange(down.shape[0], device=own_down.device)
        return {
            "gate_up": gate_up.slice(experts=own),
            "down": own_down,
            "gate_up_bias": None if gate_up_bias is None else gate_up_bias[own],
            "down_bias": None if down_bias is None else down_bias[own],
            "expert_map": torch.where((ids >= own.start) & (ids < own.stop), ids - own.start, -1),
        }

    def _take_channels(
        self, gate_up: Sliceable, down: Sliceable, gate_up_bias: Tensor | None, down_bias: Tensor | None
    ) -> dict[str, Any]:
        inner, groups = down.shape[2], down.column_groups()
        # With activation order a rank takes the channels of whole groups, wherever they lie. They are
        # then in order, so its down projection needs no reordering.
        own = self._run(inner) if groups is None else groups.argsort(stable=True)[:, self._run(inner)]
        if gate_up_bias is not None:
            halves = gate_up_bias.unflatten(1, (-1, inner))
            chosen = (
                halves[..., own] if isinstance(own, slice) else halves.take_along_dim(own[:, None].to(halves.device), 2)
            )
            gate_up_bias = chosen.flatten(1)
        return {
            "gate_up": gate_up.slice(rows=own),
            "down": down.slice(columns=own),
            "gate_up_bias": gate_up_bias,
            "down_bias": down_bias if self.rank == 0 else None,
        }


def shard(module: Module, mesh: Any, parallel: str = "expert") -> Module:
    """Keeps this rank's share of every `nn.Experts` in the module, in place. Returns the module, or a new `Experts`.

    mesh: a one-dimensional DeviceMesh. All its ranks hold the same module, and call it with the same input.
    parallel: "expert" gives a rank a run of experts, possibly none; "tensor" a run of every expert's
        intermediate channels, which must be whole scale groups or superblocks.
    """
    share = Share.of(mesh, parallel)
    layers = {name: layer for name, layer in module.named_modules() if isinstance(layer, Experts)}
    if not layers:
        raise ValueError(
            f"module: must hold quantized experts in nn.Experts, got a {type(module).__name__} without any"
        )
    for layer in layers.values():
        if layer.expert_map is not None or layer._sum_over is not None:
            raise ValueError("module: must hold whole layers, got experts that are split or mapped already")
        share.check(layer.down)
    if isinstance(module, Experts):
        return share.take(module)  # type: ignore[return-value]
    for name in list(layers):
        module.set_submodule(name, share.take(layers.pop(name)))
    return module
