// A dense product with too few items to fill the GPU. Grid (shares of K, token tiles, blocks of rows).
//
// A block has one item and one share of its K. It stores its sums in float32, and sum_shares.cu adds them up. Clusters
// could do that in shared memory, but those of more than two blocks leave up to a quarter of an H100's SMs idle.
#pragma once

#include "gemm/grouped/store.cuh"

namespace grouped {

template <typename C>
TM_DEVICE Item split_item(const Params& p) {
  const int tile_tokens = ceil_div(p.dense_tokens, 8 * gridDim.y) * 8, first = blockIdx.y * tile_tokens;
  return {0, int(blockIdx.z) * C::kSlabs, first, min(tile_tokens, p.dense_tokens - first)};
}

template <typename C, int kTokens>
TM_DEVICE void store_split(const Consumer<C>& consumer, const LaneRows<C>& rows, const Sums<kTokens>& sums) {
  const Params& p = consumer.p;
  const int first_token = 2 * (lane_id() % 4), left = rows.exist ? consumer.item.count - first_token : 0;
  const i64 first_row = blockIdx.x * p.dense_tokens + consumer.item.first + first_token;
  float* first = reinterpret_cast<float*>(p.output.data) + first_row * p.output.width + rows.row;
#pragma unroll
  for (int i = 0; i < kTokens / 4; ++i) {
    const int token = i / 2 * 8 + i % 2;
    float v[4];
    rows.values_of(v, sums, i / 2, i % 2, 1.0f);
    if (token < left) *reinterpret_cast<float4*>(first + token * p.output.width) = {v[0], v[1], v[2], v[3]};
  }
}

}  // namespace grouped
