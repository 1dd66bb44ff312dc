"""The kernels that multiply by weights of one layout, and how each is launched."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._weights.formats import ceil_div
from .._weights.layout import SLAB_ROWS, Layout
from . import specs, tuning
from .arguments import NO_ROUTING, Routing, Tokens, float_type, pointer
from .compiler import Spec
from .driver import Kernel, Launch
from .target import Target
from .tuning import FewTile

FewLaunch = tuple[tuple[int, int, int], tuple[int, int, int], int, int]  # grid, block, shared bytes, warp_k_tiles


class Projection:
    def __init__(
        self,
        layout: Layout,
        dtype: torch.dtype,
        target: Target,
        few_tiles: Sequence[FewTile],
        activation: str = "none",
        settings: tuple[float, float] = (0.0, 0.0),
        fp8: bool = False,
    ) -> None:
        self.layout = layout
        self.target = target
        self.width = layout.rows // (1 + layout.gated)
        self.few_tiles = [tile.fitted_to(layout, fp8) for tile in few_tiles]
        self.grouped_tiles = tuning.grouped_tiles(target, fp8)
        self._settings = settings
        self._offsets = (
            layout.expert_bytes,
            *(layout.sections[name].start for name in ("scales", "zeros", "row_scales")),
        )
        self._sizes = (layout.rows, layout.k_tiles)
        self._few_specs = [specs.few_tokens(layout, dtype, activation, fp8, tile) for tile in self.few_tiles]
        self._grouped_specs = [
            specs.grouped_gemm(layout, dtype, activation, fp8, tile, target) for tile in self.grouped_tiles
        ]
        self._few_launches: dict[tuple[int, int, int], FewLaunch] = {}
        # The slowest to compile come first.
        self.specs = [*reversed(self._grouped_specs), *self._few_specs, *[specs.REORDER_COLUMNS] * bool(layout.orders)]

    def bind(self, kernels: dict[Spec, Kernel]) -> None:
        self._few = [kernels[spec] for spec in self._few_specs]
        self._grouped = [kernels[spec] for spec in self._grouped_specs]
        self._kernels = kernels

    def _weights(self, packed: Tensor, bias: Tensor | None) -> tuple[int, ...]:
        address = packed.data_ptr()
        if address % 16:
            raise ValueError(f"weight: packed data must start at a multiple of 16 bytes, got address {address:#x}")
        return (address, *self._offsets, pointer(bias), float_type(bias), *self._sizes)

    def reorder(
        self, x: Tokens, packed: Tensor, routing: tuple[int, ...], rows: int, per_row: int, positions: int = 0
    ) -> Tokens:
        """`rows` rows of `x` with their columns in activation order. See csrc/reorder_columns.cu."""
        layout, values = self.layout, x.values
        out = values.new_empty(rows, layout.stored_columns)
        orders = self._weights(packed, None)[0] + layout.sections["order"].start
        block_routes = per_row if 0 < per_row <= 32 and rows >= 8 * per_row * self.target.sm_count else 1
        self._kernels[specs.REORDER_COLUMNS].launch(
            (rows // block_routes, 1, 1),
            (min(256, 32 * ceil_div(layout.columns, 256)), 1, 1),
            2 * layout.columns,
            *(*routing, values.data_ptr(), values.stride(0), orders, layout.expert_bytes, positions, out.data_ptr()),
            *(per_row, block_routes, layout.columns, layout.stored_columns),
        )
        return Tokens(out)

    def places(self, packed: Tensor) -> tuple[int, int]:
        """For the product that makes this one's input: the address of its columns' places, and the experts' stride."""
        return self._weights(packed, None)[0] + self.layout.sections["places"].start, self.layout.expert_bytes

    def _plan_few(self, which: int, tokens: int, top_k: int) -> FewLaunch:
        tile = self.few_tiles[which]
        row_blocks = tile.row_blocks(self.layout)
        grid = (row_blocks, tokens * top_k) if tile.role == "up" else (ceil_div(tokens, tile.max_tokens), row_blocks)
        slots = top_k if tile.role == "down" else 1
        share = tuning.warp_k_tiles(tile, self.layout, self.target, grid[0] * grid[1], slots)
        splits = ceil_div(self.layout.k_tiles, share)
        shared_bytes = splits * slots * tile.warp_bytes(self.layout) + tile.gathering_bytes()
        return (*grid, 1), (32, splits, slots), shared_bytes, share

    def few(
        self,
        out: Tokens,
        x: Tokens,
        packed: Tensor,
        bias: Tensor | None,
        routing: Routing | None,
        per_row: int = 1,
        which: int = 0,
        places: tuple[int, int] = (0, 0),
    ) -> Launch:
        """See csrc/few_tokens.cu."""
        key = (which, routing.tokens, routing.top_k) if routing else (which, len(x.values), 1)
        if key not in self._few_launches:
            self._few_launches[key] = self._plan_few(*key)
        grid, block, shared_bytes, share = self._few_launches[key]
        return self._few[which].launch(
            grid,
            block,
            shared_bytes,
            *self._weights(packed, bias),
            *(routing.params if routing else NO_ROUTING),
            *(out.values.data_ptr(), self.width, *self._settings, pointer(out.scales)),
            *(*x.params(), *places, key[1], share, ceil_div(1 << 16, per_row)),
        )

    def grouped(
        self,
        which: int,
        out: Tokens,
        x: Tokens,
        packed: Tensor,
        bias: Tensor | None,
        capacity: int,
        tiles: tuple[int, int] = (0, 0),
        sources: int = 0,
        targets: int = 0,
        gains: int = 0,
        settled: bool = False,
    ) -> None:
        """See csrc/grouped_gemm.cu. `tiles` is the address of the table and that of its length."""
        tile = self.grouped_tiles[which]
        row_blocks = ceil_div(self.layout.rows, tile.slabs * SLAB_ROWS)
        self._grouped[which].launch(
            (min(self.target.sm_count, capacity * row_blocks), 1, 1),
            (128 * (1 + tile.teams * tile.slabs), 1, 1),
            self.target.shared_bytes,
            *self._weights(packed, bias),
            *(out.values.data_ptr(), out.values.shape[-1], *self._settings, pointer(out.scales)),
            *(
                *x.params(),
                *tiles,
                sources,
                targets,
                gains,
                capacity,
                len(x.values),
                row_blocks,
                settled,
            ),
        )
