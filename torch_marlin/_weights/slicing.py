"""Choosing experts, rows and columns of a weight, without rounding anything."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .formats import PER_CHANNEL, SUPERBLOCK
from .layout import Layout
from .plain import Plain

Index = slice | Tensor | None


def indexes(name: str, index: Index, size: int, device: torch.device, experts: int | None = None) -> Tensor:
    """int64 [n]; or, given `experts`, [experts, n]."""
    if index is None or isinstance(index, slice):
        index = torch.arange(size, device=device)[index or slice(None)]
    elif not isinstance(index, Tensor) or index.dtype not in (torch.int32, torch.int64):
        got = index.dtype if isinstance(index, Tensor) else type(index).__name__
        raise TypeError(f"{name}: must be a slice or a tensor of integers, got {got}")
    elif index.dim() != 1 and (index.dim() != 2 or len(index) != experts):
        shapes = "[n]" if experts is None else f"[n] or [{experts}, n]"
        raise ValueError(f"{name}: shape must be {shapes}, got {list(index.shape)}")
    elif index.numel() and not index.is_meta and not 0 <= index.min() <= index.max() < size:
        raise ValueError(f"{name}: must lie in 0..{size - 1}, got {int(index.min())} to {int(index.max())}")
    index = index.to(device, torch.int64)
    return index if experts is None else index.expand(experts, index.shape[-1])


@dataclass(frozen=True)
class Selection:
    """What to take from each of E matrices."""

    layout: Layout  # of the result
    rows: Tensor  # [E, n]
    columns: Tensor  # [E, k]
    groups: Tensor  # [E, halves, g]: the old group behind each new one
    g_idx: Tensor | None

    @staticmethod
    def of(layout: Layout, g_idx: Tensor | None, rows: Tensor, columns: Tensor) -> "Selection":
        """g_idx: as in `Plain`."""
        if g_idx is not None:
            old_groups = _orders_for(rows, g_idx, layout.rows).long().take_along_dim(columns[:, None], 2)
        else:
            old_groups = columns[:, None] // (layout.columns if layout.group_size == PER_CHANNEL else layout.group_size)
        groups, new_g_idx = _regroup(old_groups, layout.group_size)
        if layout.format.has_superblocks and not _are_runs(columns[:, None] // SUPERBLOCK, SUPERBLOCK):
            raise ValueError(f"columns: must be whole superblocks of {SUPERBLOCK}, got a part of one")
        orders = 0 if new_g_idx is None else new_g_idx.shape[1]
        result = replace(layout, rows=rows.shape[1], columns=columns.shape[1], orders=orders)
        return Selection(result, rows, columns, groups, new_g_idx)

    def take(self, plain: Plain, part: slice) -> Plain:
        """`plain` holds the matrices `part`."""
        matrices = torch.arange(len(plain.codes), device=plain.codes.device)[:, None]
        plain = replace(plain, g_idx=None).map(lambda tensor: tensor[matrices, self.rows[part]])

        def by_group(side: Tensor) -> Tensor:
            halves = side.view(torch.uint8) if side.itemsize == 1 else side  # gather takes no FP8
            halves = halves.unflatten(1, (self.groups.shape[1], -1))
            return halves.take_along_dim(self.groups[part, :, None], 3).flatten(1, 2).view(side.dtype)

        if plain.format.has_superblocks and plain.global_scale is not None:
            superblocks = self.columns[part, None, ::SUPERBLOCK, None] // SUPERBLOCK
            plain = replace(plain, global_scale=plain.global_scale.take_along_dim(superblocks, 2))
        return replace(
            plain,
            codes=plain.codes.take_along_dim(self.columns[part, None], 2),
            scales=by_group(plain.scales),
            zeros=None if plain.zeros is None else by_group(plain.zeros),
            g_idx=None if self.g_idx is None else self.g_idx[part],
        )


def _orders_for(rows: Tensor, g_idx: Tensor, old_rows: int) -> Tensor:
    """The activation orders of the two halves of the chosen rows, or one if they agree."""
    if g_idx.shape[1] == 1:
        return g_idx
    in_second_half = (rows >= old_rows // 2).unflatten(1, (2, -1))
    if (in_second_half != in_second_half[..., :1]).any():
        raise ValueError("rows: each half of the weight has its own activation order, and so must each half of these")
    orders = g_idx.take_along_dim(in_second_half[..., :1].long(), 1)
    return orders[:, :1] if torch.equal(orders[:, 0], orders[:, 1]) else orders


def _are_runs(groups: Tensor, length: int) -> bool:
    leaders = groups[..., ::length].repeat_interleave(length, 2)
    return groups.is_meta or torch.equal(leaders[..., : groups.shape[2]], groups)


def _regroup(old_groups: Tensor, group_size: int) -> tuple[Tensor, Tensor | None]:
    """From each chosen column's old group [E, halves, k]: the old group behind each new one, and the new g_idx."""
    if group_size == PER_CHANNEL:
        return old_groups[..., :1], None
    if _are_runs(old_groups, group_size):
        return old_groups[..., ::group_size], None
    in_order, order = old_groups.sort(stable=True)
    if not _are_runs(in_order, group_size):
        raise ValueError(f"columns: must be whole groups of {group_size}, got a part of one")
    return in_order[..., ::group_size], (order.argsort() // group_size).int()
