// One warp's attention of 16 queries, over tiles of 16 keys.
#pragma once

#include "attention/partial.cuh"

constexpr int kTile = 16;

// 16 heads' vectors in shared memory, arranged so that eight rows of one chunk fall in different banks.
template <int kWidth>
struct HeadTile {
  static constexpr int kChunks = kWidth / 8;
  static constexpr bool kSwizzled = kChunks % 8 == 0;

  uint4 chunks[kTile][kChunks + !kSwizzled];

  TM_DEVICE uint4& at(int row, int chunk) { return chunks[row][kSwizzled ? chunk ^ row % 8 : chunk]; }
};

template <int kWidth>
struct KeyTile {
  HeadTile<kWidth> keys, values;
};

// The positions that a query sees.
struct Span {
  int first, last;
};

// A lane holds rows lane / 4 and lane / 4 + 8: its two halves.
template <typename H, int kWidth>
struct WarpAttention {
  static constexpr int kSteps = kWidth / 16;

  Pair queries[kSteps][4];
  float sums[2 * kSteps][4] = {};
  float top[2] = {kNoScore, kNoScore};
  float total[2] = {};  // of this lane's keys
  Span spans[2];
  float scale;

  TM_DEVICE static int row(int half) { return lane_id() / 4 + 8 * half; }

  TM_DEVICE void load_queries(HeadTile<kWidth>& tile) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step)
      load_matrices(queries[step], &tile.at(lane_id() % 16, 2 * step + lane_id() / 16));
  }

  // Rows of the tiles from position `end` on are ignored, and must hold finite values.
  template <int kTiles = 1>
  TM_DEVICE void attend(KeyTile<kWidth>* tiles, int position, int end) {
    constexpr int kChains = kTiles == 1 ? 2 : 1;  // for each eight keys, so that enough products are independent
    const int lane = lane_id();
    float products[kChains][2 * kTiles][4] = {};
#pragma unroll
    for (int i = 0; i < kSteps * kTiles; ++i) {
      const int step = i / kTiles, tile = i % kTiles;
      Pair keys[4];
      load_matrices(keys, &tiles[tile].keys.at(lane % 8 + lane / 16 * 8, 2 * step + lane / 8 % 2));
      H::mma(products[step % kChains][2 * tile], queries[step], keys[0], keys[1]);
      H::mma(products[step % kChains][2 * tile + 1], queries[step], keys[2], keys[3]);
    }

    Pair weights[kTiles][4];
    float shrink[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float scores[4 * kTiles], best = top[half];
#pragma unroll
      for (int i = 0; i < 4 * kTiles; ++i) {
        const int key = position + i / 2 * 8 + lane % 4 * 2 + i % 2, place = 2 * half + i % 2;
        const bool is_seen = key >= spans[half].first && key <= min(spans[half].last, end - 1);
        const float first = products[0][i / 2][place];
        const float product = kChains == 1 ? first : first + products[kChains - 1][i / 2][place];
        scores[i] = is_seen ? product * scale : -infinity();
        best = fmaxf(best, scores[i]);
      }
      best = fmaxf(best, __shfl_xor_sync(kAllLanes, best, 1));
      best = fmaxf(best, __shfl_xor_sync(kAllLanes, best, 2));
#pragma unroll
      for (int i = 0; i < 4 * kTiles; ++i) scores[i] = fast_exp2(scores[i] - best);
      shrink[half] = fast_exp2(top[half] - best), top[half] = best;
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        const float* own = scores + 4 * tile;
        total[half] = fmaf(total[half], tile ? 1.0f : shrink[half], (own[0] + own[1]) + (own[2] + own[3]));
        weights[tile][half] = H::to_pair(own[0], own[1]), weights[tile][2 + half] = H::to_pair(own[2], own[3]);
      }
    }

#pragma unroll
    for (int i = 0; i < kTiles * kSteps; ++i) {
      const int tile = i / kSteps, step = i % kSteps;
      Pair values[4];
      load_matrices_transposed(values, &tiles[tile].values.at(lane % 16, 2 * step + lane / 16));
#pragma unroll
      for (int j = 0; j < 8 && tile == 0; ++j) sums[2 * step + j / 4][j % 4] *= shrink[j / 2 % 2];
      H::mma(sums[2 * step], weights[tile], values[0], values[1]);
      H::mma(sums[2 * step + 1], weights[tile], values[2], values[3]);
    }
  }
};

// What a warp has found, in shared memory.
template <int kWidth>
struct WarpResult {
  float4 sums[kTile][kWidth / 4 + 2];  // padded against bank conflicts
  float2 stats[kTile];

  template <typename H>
  TM_DEVICE void write(const WarpAttention<H, kWidth>& warp, int rows) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (8 * half >= rows) break;
      const int row = lane_id() / 4 + 8 * half;
      const float total = warp_sum<4>(warp.total[half]);
      if (lane_id() % 4 == 0) stats[row] = {warp.top[half], total};
#pragma unroll
      for (int i = 0; i < kWidth / 8; ++i)
        reinterpret_cast<float2*>(sums[row])[4 * i + lane_id() % 4] = {warp.sums[i][2 * half],
                                                                       warp.sums[i][2 * half + 1]};
    }
  }

  TM_DEVICE Partial read(int row, int quad) const { return {stats[row].x, stats[row].y, sums[row][quad]}; }
};
