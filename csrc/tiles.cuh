// How an expert's tokens are cut into tiles for the grouped product.
#pragma once

#include "ptx.cuh"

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

// After the count come two counts of claimed items, one for each product. See grouped_producer.cuh.
TM_DEVICE void publish_tile_count(int* counts, int tiles) { counts[0] = tiles, counts[1] = counts[2] = 0; }
