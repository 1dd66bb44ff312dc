// Which items a team computes. See grouped_gemm.cu.
//
// Items are numbered by section, then by tile, then by block of rows.
#pragma once

#include "gemm/grouped/ring.cuh"

namespace grouped {

// The launcher cuts a dense product's tokens into tiles. The wider ones come first, which spreads them over the teams.
template <typename C>
TM_DEVICE Job make_dense_job(const Params& p, int tile_index, int block) {
  const int band = u32(tile_index) / kBandTiles * kBandTiles;
  const u32 tiles = min(p.tile_capacity - band, kBandTiles), in_band = (tile_index - band) * p.row_blocks + block;
  const int tile = band + in_band % tiles;
  const int first = tile * p.dense_width + min(tile, p.wider_tiles) * C::kTokenStep;
  const int width = p.dense_width + (tile < p.wider_tiles ? C::kTokenStep : 0);
  return {{0, int(in_band / tiles) * C::kSlabs, first, min(width, p.dense_tokens - first)}, 0, band, int(tiles)};
}

TM_DEVICE TokenTile load_tile(const Params& p, int index) {
  const int4 words = __ldca(reinterpret_cast<const int4*>(p.tiles) + index);
  return {words.x, words.y, words.z, words.w};
}

// Within a band the token tile changes fastest, and the tiles are as equal as kTokenStep allows.
template <typename C>
TM_DEVICE Job make_job(const Params& p, int section, int tile_index, int block) {
  if (C::kMayBeDense && !p.tiles) return make_dense_job<C>(p, tile_index, block);
  const TokenTile tile = load_tile(p, tile_index);
  const u32 in_band = tile.index * p.row_blocks + block, first_block = section * p.row_blocks;
  const u32 tiles = ceil_div(tile.band_count, C::kMaxTokens), steps = ceil_div(tile.band_count, C::kTokenStep);
  Item item = {tile.expert, int(first_block + in_band) * C::kSlabs, tile.band_first, tile.band_count};
  if (tiles > 1) {
    const u32 which = in_band % tiles;
    const int begin = steps * which / tiles * C::kTokenStep, end = steps * (which + 1) / tiles * C::kTokenStep;
    item.slab = (first_block + in_band / tiles) * C::kSlabs;
    item.first += begin, item.count = min(end, tile.band_count) - begin;
  }
  return {item, section, tile_index - tile.index, int(tiles)};
}

// Over a few rounds teams take turns, and some stay idle if the last round would otherwise have too few to keep the
// memory busy. Over many, or if blocks start at different times, some pull ahead, so teams claim their items. A claim
// takes about a microsecond, so with short items they take turns for the first half.
template <typename C>
struct Schedule {
  static constexpr int kShortKTiles = 32;

  u32 section_items, items;
  int working;       // the teams that take part
  int fixed_rounds;  // in which they take turns

  TM_DEVICE Schedule(const Params& p, bool starts_early)
      : section_items((p.tiles ? __ldca(p.tile_count) : p.tile_capacity) * p.row_blocks),
        items(section_items * p.sections) {
    const u32 teams = C::kTeams * gridDim.x, rounds = max(1u, (items + teams - 1) / teams);
    const bool ends_thin = 3 * items < (3 * rounds - 2) * teams;
    // Teams that share the tensor cores need their SMs evenly loaded, which two rounds of claims do not give.
    const bool suits_two_rounds = !ends_thin && !(C::kTeams > 1 && C::kUsesWgmma);
    const bool claims = p.tiles && rounds > (!starts_early ? 4 : suits_two_rounds ? 1 : 2);
    working = !claims && ends_thin ? (items + rounds - 1) / rounds : teams;
    fixed_rounds = !claims ? rounds + 1 : rounds > 4 && C::k_tiles(p) <= kShortKTiles ? rounds / 2 : 1;
  }

  TM_DEVICE u32 fixed_index(int team, int round) const { return team < working ? team + round * working : items; }

  TM_DEVICE u32 claimed_index(int claimed) const { return fixed_rounds * working + claimed; }

  TM_DEVICE Job job(const Params& p, u32 index) const {
    if (index >= items) return {{0, 0, 0, -1}};
    const u32 section = p.sections > 1 ? index / section_items : 0, in_section = index - section * section_items;
    return make_job<C>(p, section, in_section / p.row_blocks, in_section % p.row_blocks);
  }
};

}  // namespace grouped
