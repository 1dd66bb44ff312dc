"""Splits expert layers over the ranks of a device mesh.

Every rank sees all tokens and computes its part of each one's sum; one all-reduce adds the parts.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from ._weights.formats import PER_CHANNEL, in_units
from ._weights.layout import Layout
from ._weights.plain import Plain
from ._weights.weight import QuantizedWeight, build
from .nn import Experts

Module = TypeVar("Module", bound=torch.nn.Module)


@dataclass(frozen=True)
class Share:
    parallel: str
    rank: int
    ranks: int
    group_name: str | None = None  # None leaves the parts unsummed

    @staticmethod
    def of(mesh: Any, parallel: str) -> "Share":
        if parallel not in ("expert", "tensor"):
            raise ValueError(f"parallel: must be 'expert' or 'tensor', got {parallel!r}")
        if getattr(mesh, "ndim", None) != 1:
            raise ValueError(f"mesh: must be a one-dimensional DeviceMesh, such as mesh['experts'], got {mesh!r}")
        return Share(parallel, mesh.get_local_rank(), mesh.size(), mesh.get_group().group_name)

    def experts(self, count: int) -> slice:
        return slice(count * self.rank // self.ranks, count * (self.rank + 1) // self.ranks)

    def expert_map(self, count: int, device: torch.device) -> Tensor:
        own, ids = self.experts(count), torch.arange(count, device=device)
        return torch.where((ids >= own.start) & (ids < own.stop), ids - own.start, -1)

    def channels(self, count: int, group_size: int) -> slice:
        """This rank's run of the down projection's columns, in the order in which they are grouped."""
        unit = 16 if group_size == PER_CHANNEL else group_size
        fitting = [ranks for ranks in range(1, count + 1) if ranks == 1 or count % (ranks * unit) == 0]
        if self.ranks not in fitting:
            raise ValueError(
                f"mesh: tensor parallelism must leave each rank whole groups of {unit} of the {count} "
                f"intermediate channels, which takes one of {fitting} ranks, got {self.ranks}"
            )
        return slice(count // self.ranks * self.rank, count // self.ranks * (self.rank + 1))

    def check(self, layer: Experts) -> None:
        if layer.expert_map is not None or layer._sum_over is not None:
            raise ValueError("module: must hold whole layers, got experts that are split or mapped already")
        if self.parallel == "tensor":
            self.channels(layer.down.shape[2], layer.down.group_size)
            if layer.down._layout.orders == 2:
                raise ValueError(
                    "down: tensor parallelism needs one activation order for all rows, got one for each half"
                )

    def take(self, layer: Experts) -> Experts:
        self.check(layer)
        parts = self._take_experts(layer) if self.parallel == "expert" else self._take_channels(layer)
        settings = ("activation", "alpha", "limit", "activation_format", "batch_invariant")
        return self.joined(Experts(**parts, **{name: getattr(layer, name) for name in settings}).train(layer.training))

    def joined(self, layer: Experts) -> Experts:
        layer._sum_over = self.group_name
        return layer

    def _take_experts(self, layer: Experts) -> dict[str, Any]:
        own = self.experts(layer.num_experts)
        parts: dict[str, Any] = {"expert_map": self.expert_map(layer.num_experts, layer.down.device)}
        for name, weight in (("gate_up", layer.gate_up), ("down", layer.down)):
            bias, packed = getattr(layer, f"{name}_bias"), weight.packed[own].clone()
            parts[name] = QuantizedWeight(packed, weight.layout, torch.Size((len(packed), *weight.shape[1:])))
            parts[f"{name}_bias"] = None if bias is None else bias[own]
        return parts

    def _take_channels(self, layer: Experts) -> dict[str, Any]:
        down = layer.down._layout
        own = self.channels(down.columns, down.group_size)
        # With activation order a rank takes the channels of whole groups, wherever they lie. They are
        # then in order, so its down projection needs no reordering.
        order = torch.arange(down.columns, device=layer.down.device).expand(layer.num_experts, -1)
        if down.orders:
            order = layer.down.packed[:, down.sections["order"]].view(torch.uint16).long()
        columns = order[:, own]
        rows = torch.cat((columns, columns + down.columns), 1) if layer.gate_up.gated else columns
        groups = slice(None) if down.group_size == PER_CHANNEL else in_units(own, down.group_size)

        def first(part: slice) -> Plain:
            plain = layer.gate_up._plain(part)
            experts = torch.arange(len(plain.codes), device=rows.device)[:, None]
            return replace(
                replace(plain, g_idx=None).map(lambda tensor: tensor[experts, rows[part]]), g_idx=plain.g_idx
            )

        def second(part: slice) -> Plain:
            plain = layer.down._plain(part)
            codes, zeros = plain.codes.take_along_dim(columns[part, None], 2), plain.zeros
            return replace(
                plain,
                codes=codes,
                scales=plain.scales[..., groups],
                zeros=None if zeros is None else zeros[..., groups],
                g_idx=None,
            )

        def packed(source: Callable[[slice], Plain], layout: Layout) -> QuantizedWeight:
            return build(source, layout, torch.Size((layer.num_experts, layout.rows, layout.columns)), rows.device)

        return {
            "gate_up": packed(first, replace(layer.gate_up._layout, rows=rows.shape[1])),
            "down": packed(second, replace(down, columns=columns.shape[1], orders=0)),
            "gate_up_bias": None if layer.gate_up_bias is None else layer.gate_up_bias.gather(1, rows),
            "down_bias": layer.down_bias if self.rank == 0 else None,
        }


def shard(module: Module, mesh: Any, parallel: str = "expert") -> Module:
    """Keeps this rank's share of every `nn.Experts` in the module, in place. Returns the module, or a new `Experts`.

    mesh: a one-dimensional DeviceMesh. All its ranks hold the same module, and call it with the same input.
    parallel: "expert" gives a rank a run of experts, possibly none; "tensor" a run of every expert's
        intermediate channels, which must be whole scale groups.
    """
    share = Share.of(mesh, parallel)
    if isinstance(module, Experts):
        return share.take(module)  # type: ignore[return-value]
    names = [name for name, layer in module.named_modules() if isinstance(layer, Experts)]
    if not names:
        raise ValueError(f"module: must hold quantized experts, got a {type(module).__name__} without any")
    for name in names:
        share.check(module.get_submodule(name))  # type: ignore[arg-type]
    for name in names:
        module.set_submodule(name, share.take(module.get_submodule(name)))  # type: ignore[arg-type]
    return module
