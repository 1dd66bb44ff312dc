// A consumer warp's place in its team and in the ring. See grouped_gemm.cu.
#pragma once

#include "grouped_ring.cuh"

template <int kTokens>
using Sums = float[2][kTokens / 2];  // for each of the warp's two tiles, four for every eight tokens

struct Consumer {
  const Params& p;
  Ring& ring;
  const int team;
  const int slab;  // of the item
  const int warp;  // of the warpgroup; it multiplies tiles 2 * warp and 2 * warp + 1
  Cursor cursor;
  Item item;

  TM_DEVICE StageWeights& stage() const { return ring.weights[cursor.stage]; }
  TM_DEVICE StageTokens& tokens() const { return ring.tokens[cursor.stage]; }

  TM_DEVICE void next_stage() {
    arrive_at(empty_barrier(team, cursor.stage), kTeamThreads);
    cursor.advance();
    ring.full[cursor.stage].wait(cursor.parity);
  }

  // Calls `work` on each stage of the item, whose first has arrived. Keeps the last.
  template <typename Work>
  TM_DEVICE void for_each_stage(Work work) {
    for (int k_tile = 0;;) {
      work();
      if ((k_tile += kDepth) >= p.weights.k_tiles) break;
      next_stage();
    }
  }

  // A group's scales stay in `weights` from its first k tile.
  template <typename Lane>
  TM_DEVICE void load_weights(Lane& weights, int which, int depth) const {
    const int tile = 2 * warp + which, in_span = depth / kSpanTiles * kSlabTiles + tile;
    weights.load_codes(stage().codes[slab][depth][tile]);
    if (depth % kSpanTiles == 0) {
      weights.load_scales(stage().scales(slab) + in_span * kTileScaleBytes,
                          stage().zeros(slab) + in_span * kTileZeroBytes);
    }
  }

  // Four 16-byte chunks of eight tokens, as mma.sync takes them.
  TM_DEVICE void load_tokens(u32 (&out)[4], int line, int block, int first_chunk) const {
    const int lane = lane_id();
    load_matrices(out, &tokens().chunks[line][8 * block + lane % 8][(first_chunk + lane / 8) ^ lane % 8]);
  }
};
