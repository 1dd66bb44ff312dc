// One warp's attention of up to eight queries, as tiles.cuh has it for 16. The keys are the tensor cores' rows and the
// queries their columns, which takes half the products and half the registers.
#pragma once

#include "attention/tiles.cuh"

// A lane holds queries 2 * (lane % 4) and the next: its two halves.
template <typename H, int kWidth>
struct NarrowAttention {
  static constexpr int kSteps = kWidth / 16;

  Pair queries[ceil_div(kSteps, 2)][4];
  float sums[kSteps][4] = {};
  float top[2] = {kNoScore, kNoScore};
  float total[2] = {};  // of this lane's keys
  Span spans[2];
  float scale;

  TM_DEVICE static int row(int half) { return 2 * (lane_id() % 4) + half; }

  TM_DEVICE void load_queries(HeadTile<kWidth>& tile) {
#pragma unroll
    for (int step = 0; step < kSteps; step += 2)
      load_matrices(queries[step / 2], &tile.at(lane_id() % 8, min(2 * step + lane_id() / 8, 2 * kSteps - 1)));
  }

  // Rows of the tile from position `end` on are ignored, and must hold finite values.
  TM_DEVICE void attend(KeyTile<kWidth>* tile, int position, int end) {
    const int lane = lane_id();
    float products[2][4] = {};  // two chains, so that enough products are independent
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      Pair keys[4];
      load_matrices(keys, &tile->keys.at(lane % 16, 2 * step + lane / 16));
      H::mma(products[step % 2], keys, queries[step / 2][step % 2 * 2], queries[step / 2][step % 2 * 2 + 1]);
    }

    float scores[4], shrink[2];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int key = position + lane / 4 + i / 2 * 8;
      const bool is_seen = key >= spans[i % 2].first && key <= min(spans[i % 2].last, end - 1);
      scores[i] = is_seen ? (products[0][i] + products[1][i]) * scale : -infinity();
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float best = fmaxf(top[half], fmaxf(scores[half], scores[2 + half]));
#pragma unroll
      for (int distance = 4; distance < 32; distance *= 2)
        best = fmaxf(best, __shfl_xor_sync(kAllLanes, best, distance));
      scores[half] = fast_exp2(scores[half] - best);
      scores[2 + half] = fast_exp2(scores[2 + half] - best);
      shrink[half] = fast_exp2(top[half] - best);
      top[half] = best;
      total[half] = fmaf(total[half], shrink[half], scores[half] + scores[2 + half]);
    }

    const Pair low = transpose_matrix(H::to_pair(scores[0], scores[1]));
    const Pair high = transpose_matrix(H::to_pair(scores[2], scores[3]));
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      Pair values[4];
      load_matrices_transposed(values, &tile->values.at(lane % 8 + lane / 16 * 8, 2 * step + lane / 8 % 2));
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[step][i] *= shrink[i % 2];
      H::mma(sums[step], values, low, high);
    }
  }
};

// What such a warp has found, in shared memory.
template <int kWidth>
struct NarrowResult {
  float4 sums[8][kWidth / 4 + 1];  // padded against bank conflicts
  float2 stats[8];

  template <typename H>
  TM_DEVICE void write(const NarrowAttention<H, kWidth>& warp, int) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float total = warp.total[half];
#pragma unroll
      for (int distance = 4; distance < 32; distance *= 2) total += __shfl_xor_sync(kAllLanes, total, distance);
      if (lane_id() < 4) stats[warp.row(half)] = {warp.top[half], total};
      float* columns = &sums[warp.row(half)][0].x + lane_id() / 4;
#pragma unroll
      for (int i = 0; i < kWidth / 8; ++i) columns[8 * i] = warp.sums[i / 2][i % 2 * 2 + half];
    }
  }

  TM_DEVICE Partial read(int row, int quad) const { return {stats[row].x, stats[row].y, sums[row][quad]}; }
};
