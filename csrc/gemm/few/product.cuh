// One warp's share of the few-token product. See few_tokens.cu.
#pragma once

#include "gemm/few/copier.cuh"
#include "gemm/few/fp8_tokens.cuh"
#include "gemm/few/low_rank.cuh"

namespace few {

template <typename C>
TM_DEVICE void multiply_tile(float (&sums)[C::kTokenBlocks][4], const typename C::Lane& weights,
                             const u32 (&tokens)[C::kTokenBlocks][2][4]) {
#pragma unroll
  for (int step = 0; step < 4; ++step) {
    Pair fragment[4];
    weights.decode(fragment, step);
#pragma unroll
    for (int block = 0; block < C::kTokenBlocks; ++block) {
      const u32* pairs = tokens[block][step / 2] + step % 2 * 2;
      C::F::H::mma(sums[block], fragment, pairs[0], pairs[1]);
    }
  }
}

// A group's scales come with its first stage, and stay in `weights`.
template <typename C>
TM_DEVICE void load_weights(typename C::Lane (&weights)[C::kTiles], const u8* stage, bool starts_group) {
  using F = typename C::F;
  const u8 *scales = stage + C::kCodeBytes, *zeros = scales + 16 * C::kScaleChunks;
#pragma unroll
  for (int tile = 0; tile < C::kTiles; ++tile) {
    weights[tile].codes.load(stage + tile * F::kTileCodeBytes);
    if (starts_group) weights[tile].load_scales(scales + tile * F::kTileScaleBytes, zeros + tile * F::kTileZeroBytes);
  }
}

template <typename C>
TM_DEVICE void multiply_stage(Sums<C>& sums, Squares (&squares)[C::kTokenBlocks],
                              const typename C::Lane (&weights)[C::kTiles], const u8* stage, int count) {
  using F = typename C::F;
  const int lane = threadIdx.x;
  const u8* x = stage + C::kWeightBytes;
  u32 tokens[C::kTokenBlocks][2][4];
#pragma unroll
  for (int block = 0; block < C::kTokenBlocks; ++block) {
    const u8* row = x + min(8 * block + lane % 8, count - 1) * C::kTokenBytes + 16 * (lane / 8);
#pragma unroll
    for (int i = 0; i < 2; ++i) load_matrices(tokens[block][i], row + 64 * i);
  }
  if constexpr (C::kNormed) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      Pair gains[4];
      load_matrices(gains, stage + C::kNormStart + 16 * (lane / 8) + 64 * i);
#pragma unroll
      for (int block = 0; block < C::kTokenBlocks; ++block) {
        squares[block].template add<typename F::H>(tokens[block][i]);
        weigh<typename F::H>(tokens[block][i], gains);
      }
    }
  }
#pragma unroll
  for (int tile = 0; tile < C::kTiles; ++tile) multiply_tile<C>(sums[tile], weights[tile], tokens);
}

// What turns a lane's sums into its share of the rows' values. It is fetched while the first stages are on their way.
template <typename C>
struct LaneRows {
  using E = typename C::E;
  static constexpr int kTokens = 2 * C::kTokenBlocks;

  float2 scales[C::kTiles];
  float biases[C::kTiles][2] = {};
  float gains[kTokens] = {};

  TM_DEVICE static int token(int j) { return j / 2 * 8 + 2 * (int(threadIdx.x) % 4) + j % 2; }

  TM_DEVICE LaneRows(const Params& p, const Job<C>& job, int tile) {
    const u64 shift = C::kCached ? p.cache.shift(p.weights, job.expert) : 0;
    const float* row_scales = p.weights.row_scales(job.expert) + i64(shift) / 4;
#pragma unroll
    for (int i = 0; i < C::kTiles; ++i) {
      const int row = first_row(tile + i, int(threadIdx.x) / 4);
      scales[i] = __ldca(reinterpret_cast<const float2*>(row_scales + row));
      if (!C::kNormed && threadIdx.y == 0 && row < p.weights.rows)
        p.weights.load_bias(biases[i], job.expert, row, E::kGated);
    }
    if constexpr (E::kGain != Gain::none && C::kMaxTokens == 1) {
      gains[0] = p.routing.gain_of(job.first);
    } else if constexpr (E::kGain != Gain::none) {
#pragma unroll
      for (int j = 0; j < kTokens; ++j) gains[j] = p.routing.gain_of(job.member(min(token(j), job.count - 1)));
    }
  }

  // As float2 [token][tile][quad].
  TM_DEVICE void write(u8* ring, const Sums<C>& sums, int count) const {
#pragma unroll
    for (int i = 0; i < C::kTiles; ++i) {
#pragma unroll
      for (int j = 0; j < kTokens; ++j) {
        const float* sum = sums[i][j / 2] + j % 2;
        if (token(j) < count) {
          reinterpret_cast<float2*>(ring)[(token(j) * C::kTiles + i) * 8 + int(threadIdx.x) / 4] = {
              E::value(sum[0], C::Lane::sum_factor(scales[i].x), biases[i][0], gains[j]),
              E::value(sum[2], C::Lane::sum_factor(scales[i].y), biases[i][1], gains[j])};
        }
      }
    }
  }
};

// Multiplies this warp's share of K, and leaves its partial sums at the start of its ring.
template <typename C, typename Fetch>
TM_DEVICE void run_warp(const Params& p, const Job<C>& job, int tile, u8* rings, Copier<C> copier,
                        Fetch fetch_after_wait) {
  constexpr int kStages = C::kStages;
  u8* ring = copier.ring;
  int left = min(p.warp_k_tiles, p.weights.k_tiles - copier.k_tile);
  copier.aim_at(p, job);
#pragma unroll
  for (int stage = 0; stage < kStages; ++stage) {
    if (stage < left) copier.copy_weights(stage);
    if (stage < left && !C::kEarly) copier.copy_tokens(stage);
    if (!C::kEarly) commit_copies();
  }
  LaneRows<C> rows(p, job, tile);
  if (C::kEarly) {
    follow_previous_kernel();
#pragma unroll
    for (int stage = 0; stage < kStages; ++stage) {
      if (stage < left) copier.copy_tokens(stage);
      commit_copies();
    }
  }
  fetch_after_wait();
  if constexpr (C::kAdapted && C::kRole == Role::down)
    add_terms<C>(rows.biases[0], p, job, first_row(tile, threadIdx.x / 4));
  const u8* groups = nullptr;
  if constexpr (C::F::kFp8) groups = quantize_share<C>(p, job, copier.k_tile, left, rings);

  Sums<C> sums = {};
  Squares squares[C::kTokenBlocks];
  typename C::Lane weights[C::kTiles];
  for (; left > 0; left -= kStages, groups += kStages / 2 * kGroupBytes<C>) {
    copier.next_round();
#pragma unroll
    for (int stage = 0; stage < kStages; ++stage) {
      if (stage >= left) break;
      wait_for_copies<kStages - 1>();
      __syncwarp();  // the other lanes' copies have landed too
      load_weights<C>(weights, ring + stage * C::kStageBytes, stage % C::F::kSpanTiles == 0);
      if constexpr (C::F::kFp8)
        multiply_stage_fp8<C>(sums, weights, groups + stage / 2 * kGroupBytes<C>, stage % 2, job.count);
      else multiply_stage<C>(sums, squares, weights, ring + stage * C::kStageBytes, job.count);
      __syncwarp();  // every lane has read the stage
      if (stage + kStages < left) {
        copier.copy_weights(stage);
        copier.copy_tokens(stage);
      }
      commit_copies();
    }
  }
  rows.write(ring, sums, job.count);
  if constexpr (C::kNormed) {
#pragma unroll
    for (int block = 0; block < C::kTokenBlocks; ++block)
      squares[block].write(reinterpret_cast<float*>(ring + C::kSquaresStart) + 8 * block);
  }
}

}  // namespace few
