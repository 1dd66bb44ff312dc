// A dense product with too few items to fill the GPU. Grid (shares of K, token tiles, blocks of rows).
//
// A block has one item and one share of its K, and the shares form a cluster. Its blocks take the item's runs of eight
// tokens in turn. Each gets its runs' sums from all, in the memory that was its ring, and adds them in the order of K.
#pragma once

#include "common/cluster.cuh"
#include "gemm/grouped/store.cuh"

namespace grouped {

constexpr int kMaxShares = 8;

template <typename C>
TM_DEVICE Item split_item(const Params& p) {
  const int tile_tokens = ceil_div(p.dense_tokens, 8 * gridDim.y) * 8, first = blockIdx.y * tile_tokens;
  return {0, int(blockIdx.z) * C::kSlabs, first, min(tile_tokens, p.dense_tokens - first)};
}

template <typename C, int kTokens>
TM_DEVICE void store_split(const Consumer<C>& consumer, const LaneRows<C>& rows, const Sums<kTokens>& sums) {
  using Part = float4[2][128 * C::kSlabs];  // one run's sums from one share
  static_assert(C::kTeams == 1 && (C::kMaxTokens / 8 + kMaxShares - 1) * sizeof(Part) <=
                                      sizeof(consumer.ring.tokens) + sizeof(consumer.ring.weights),
                "the parts take the ring's place");
  Part* parts = reinterpret_cast<Part*>(consumer.ring.tokens);
  const int thread = 128 * consumer.slab + 32 * consumer.warp + lane_id(), shares = gridDim.x, own = blockIdx.x;
  const Item& item = consumer.item;

  sync_cluster();  // every block has read its ring for the last time
  int owner = 0, place = own;
#pragma unroll
  for (int run = 0; run < kTokens / 8; ++run) {
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      if (8 * run < item.count) store_in_block(owner, &parts[place][which][thread], sums[which] + 4 * run);
    }
    if (++owner == shares) owner = 0, place += shares;
  }
  sync_cluster();  // all parts have arrived

  const Output& output = consumer.p.output;
  for (int run = own; 8 * run < item.count && rows.exist; run += shares) {
    Sums<8> total = {};
    for (int share = 0; share < shares; ++share) {
#pragma unroll
      for (int which = 0; which < 2; ++which) {
        const float4 part = parts[run - own + share][which][thread];
        total[which][0] += part.x, total[which][1] += part.y, total[which][2] += part.z, total[which][3] += part.w;
      }
    }
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const int token = 8 * run + 2 * (lane_id() % 4) + j;
      float values[4];
      rows.values_of(values, total, 0, j, 1.0f);
      C::E::store_4(output, output.data + i64(item.first + token) * output.width + rows.row, values,
                    token < item.count);
    }
  }
}

}  // namespace grouped
