// Which items a team computes. See grouped_gemm.cu.
#pragma once

#include "gemm/grouped/ring.cuh"

namespace grouped {

template <typename C>
TM_DEVICE TokenTile load_tile(const Params& p, int item_index) {
  const int index = min(u32(item_index) / p.row_blocks, p.tile_capacity - 1);
  if (!p.tiles) return make_tile(0, 0, p.dense_tokens, index, C::kMaxTokens);
  const int4 words = __ldcg(reinterpret_cast<const int4*>(p.tiles) + index);
  return {words.x, words.y, words.z, words.w};
}

// Within a band the token tile changes fastest, and the tiles are as equal as kTokenStep allows.
template <typename C>
TM_DEVICE Item find_item(const Params& p, int item_index, const TokenTile& tile) {
  const u32 in_band = tile.index * p.row_blocks + u32(item_index) % p.row_blocks;
  if (tile.band_count <= C::kMaxTokens)
    return {tile.expert, int(in_band) * C::kSlabs, tile.band_first, tile.band_count};
  const u32 tiles = ceil_div(tile.band_count, C::kMaxTokens), steps = ceil_div(tile.band_count, C::kTokenStep);
  const u32 which = in_band % tiles;
  const int begin = steps * which / tiles * C::kTokenStep, end = steps * (which + 1) / tiles * C::kTokenStep;
  return {tile.expert, int(in_band / tiles) * C::kSlabs, tile.band_first + begin, min(end, tile.band_count) - begin};
}

// Over many rounds some SMs pull ahead, so teams claim their items. Over a few, they take turns, and
// some stay idle if the last round would otherwise have too few to keep the memory busy.
template <typename C>
struct Schedule {
  u32 items, teams;
  bool claiming;
  int working;  // the teams that take part

  TM_DEVICE explicit Schedule(const Params& p)
      : items((p.tiles ? __ldca(p.tile_count) : p.tile_capacity) * p.row_blocks), teams(C::kTeams * gridDim.x) {
    const u32 rounds = max(1u, (items + teams - 1) / teams);
    claiming = p.tiles && rounds > 4;
    working = !claiming && 3 * items < (3 * rounds - 2) * teams ? (items + rounds - 1) / rounds : teams;
  }
};

}  // namespace grouped
