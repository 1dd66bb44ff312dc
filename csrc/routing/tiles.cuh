// How an expert's tokens are cut into tiles for the grouped product.
#pragma once

#include "common/ptx.cuh"

// Up to kBandTiles tiles of one expert form a band. A band's tiles take each block of weight rows at
// the same time, so those weights come from memory once and the band's tokens stay in L2.
constexpr int kBandTiles = 8;

struct alignas(16) TokenTile {
  int expert;
  int band_first;  // position of the band's first token in the sorted order
  int band_count;  // 0: nothing to do
  int index;       // of this tile in its band
};

// Tile `index` of an expert whose `count` tokens start at position `first`.
TM_DEVICE TokenTile make_tile(int expert, int first, int count, int index, int max_tokens) {
  const int before = index / kBandTiles * kBandTiles * max_tokens;
  return {expert, first + before, min(count - before, kBandTiles * max_tokens), index % kBandTiles};
}

constexpr int kItemCounters = 3;  // one for each product that may read the tiles

// What the routing kernels leave for the grouped products.
struct TileTable {
  TokenTile* tiles;
  int* tile_count;
  int* item_counters;

  TM_DEVICE void publish(int count) const {
    *tile_count = count;
#pragma unroll
    for (int i = 0; i < kItemCounters; ++i) item_counters[i] = 0;
  }
};
