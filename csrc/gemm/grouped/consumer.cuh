// A consumer warp's place in its team and in the ring. See grouped_gemm.cu.
#pragma once

#include "gemm/grouped/ring.cuh"

namespace grouped {

template <int kTokens>
using Sums = float[2][kTokens / 2];  // for each of the warp's two tiles, four for every eight tokens

template <typename C>
struct Consumer {
  const Params& p;
  Ring<C>& ring;
  const int team;
  const int slab;  // of the item
  const int warp;  // of the warpgroup; it multiplies tiles 2 * warp and 2 * warp + 1
  Cursor<C> cursor;
  Item item;
  float unit;

  TM_DEVICE StageWeights<C>& stage() const { return ring.weights[cursor.stage]; }
  TM_DEVICE StageTokens<C>& tokens() const { return ring.tokens[cursor.stage]; }

  // wgmma reads tokens that cp.async wrote, with no proxy fence between them. The barrier turns only once the copies
  // have landed in shared memory, and wgmma reads that memory through no cache, so there is nothing left to flush.
  // On an H100 a fence here changes no bit and costs up to 3%.
  TM_DEVICE void wait_for_stage() const { ring.full[cursor.stage].wait(cursor.parity); }

  TM_DEVICE void release(int stage) const { arrive_at(Ring<C>::empty_barrier(team, stage), C::kTeamThreads); }

  TM_DEVICE void next_stage() {
    release(cursor.stage);
    cursor.advance();
    wait_for_stage();
  }

  // Calls `work` on each stage of the item, whose first has arrived. Keeps the last.
  template <typename Work>
  TM_DEVICE void for_each_stage(Work work) {
    for (int k_tile = 0;;) {
      work();
      if ((k_tile += C::kDepth) >= C::k_tiles(p)) break;
      next_stage();
    }
  }

  // A rank of 0 has one, of zeros.
  template <typename Work>
  TM_DEVICE void for_each_low_rank_stage(Work work) {
#pragma unroll 1
    for (int rank = 0; C::kAdapted;) {
      next_stage();
      work();
      if ((rank += kRankStep) >= p.factor.rank) break;
    }
  }

  TM_DEVICE const u8* tile_codes(int which, int depth) const { return stage().codes[slab][depth][2 * warp + which]; }

  // Only a group's first k tile has them.
  TM_DEVICE LaneSide<typename C::F> load_side(int which, int depth) const {
    const int in_span = depth / C::F::kSpanTiles * kSlabTiles + 2 * warp + which;
    return {stage().scales(slab) + in_span * C::F::kTileScaleBytes,
            stage().zeros(slab) + in_span * C::F::kTileZeroBytes};
  }

  // Four 16-byte chunks of eight tokens, as mma.sync takes them.
  TM_DEVICE void load_tokens(u32 (&out)[4], int line, int block, int first_chunk) const {
    const int lane = lane_id();
    load_matrices(out, &tokens().chunks[line][8 * block + lane % 8][(first_chunk + lane / 8) ^ lane % 8]);
  }
};

}  // namespace grouped
