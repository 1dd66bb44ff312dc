"""What the routing kernels leave for the grouped product."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..._runtime.chain import Chain
from ..._runtime.params import Writes
from ..tuning.rules import MAX_SECTIONS

_ITEM_COUNTERS = 3  # kItemCounters of csrc/routing/tiles.cuh


class TileTableParams(NamedTuple):
    tiles: Writes
    tile_count: Writes
    item_counters: Writes


class Tables:
    """Addresses within one allocation, for `capacity` token tiles, `entries` positions and the extents of `experts`."""

    def __init__(
        self, chain: Chain, like: Tensor, capacity: int, max_tokens: int, entries: int, experts: int = 0
    ) -> None:
        self.capacity, self.max_tokens, self.entries = capacity, max_tokens, entries
        words = 5 * capacity + 2 * experts + 1 + _ITEM_COUNTERS + 3 * entries + MAX_SECTIONS
        self.tiles = chain.empty(like, words, dtype=torch.int32).data_ptr()
        self.extents = self.tiles + 16 * capacity if experts else None
        self.tile_count = self.tiles + 16 * capacity + 8 * experts
        self._counters = [self.tile_count + 4 * (1 + index) for index in range(_ITEM_COUNTERS)]
        self.sources = self._counters[-1] + 4
        self.gains = self.sources + 4 * entries
        # Sorting writes the position of each route here, and adopting the route at each position.
        self.positions = self.targets = self.gains + 4 * entries
        self.band_reports = self.positions + 4 * entries
        self.section_reports = self.band_reports + 4 * capacity
        self.params = TileTableParams(tiles=self.tiles, tile_count=self.tile_count, item_counters=self._counters[0])

    def take_item_counter(self) -> int:
        if not self._counters:
            raise RuntimeError(f"the routing kernels clear a counter for only {_ITEM_COUNTERS} products")
        return self._counters.pop(0)
