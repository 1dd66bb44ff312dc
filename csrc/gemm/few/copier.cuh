// Filling a warp's ring. See few_tokens.cu.
#pragma once

#include "gemm/few/job.cuh"

namespace few {

// As `copy_16`, and L2 fetches the whole line at once.
TM_DEVICE void copy_16_of_line(void* shared, const void* global) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(shared_address(shared)), "l"(global)
               : "memory");
}

// A lane's part. It points at the k tile that goes to stage 0, so the other stages' addresses are constants away.
template <typename C>
struct Copier {
  using F = typename C::F;
  static constexpr int kTokenPasses = ceil_div(C::kMaxTokens, 4);  // eight lanes copy a token
  static_assert(C::kSideChunks <= 64, "a warp copies them in two passes");

  u8* ring;
  int k_tile;
  const u8* codes;
  const u8* side[2];  // scales and zeros
  const u8* x[kTokenPasses];
  const u8* norm;
  int bytes_left;  // of x, from this lane's chunk on
  int count;

  TM_DEVICE static u32 span_bytes(int pass) {
    const bool of_scales = !F::kZeroBytes || 32 * pass + int(threadIdx.x) < C::kScaleChunks;
    return kSlabTiles * (of_scales ? F::kTileScaleBytes : F::kTileZeroBytes);
  }

  // All that can be worked out before the routing is known, while the previous kernel still runs.
  TM_DEVICE Copier(const Params& p, u32 tile, u32 k_tile, u8* ring) : ring(ring), k_tile(k_tile) {
    const u32 lane = threadIdx.x, slab = tile / kSlabTiles, place = tile % kSlabTiles;
    const u32 in_slab = k_tile * kSlabTiles + place, in_side = k_tile / F::kSpanTiles * kSlabTiles + place;
    codes = p.weights.codes<F>(0, slab) + (in_slab * F::kTileCodeBytes + 16 * lane);
#pragma unroll
    for (int pass = 0; pass < 2; ++pass) {
      const int chunk = 32 * pass + lane;
      side[pass] = !F::kZeroBytes || chunk < C::kScaleChunks
                       ? p.weights.scales<F>(0, slab) + (in_side * F::kTileScaleBytes + 16 * chunk)
                       : p.weights.zeros<F>(0, slab) + (in_side * F::kTileZeroBytes + 16 * (chunk - C::kScaleChunks));
    }
    bytes_left = p.x.valid_bytes - (k_tile * C::kLineBytes + 16 * (lane % 8));
    if (C::kNormed) norm = reinterpret_cast<const u8*>(p.norm.weight) + (p.x.valid_bytes - bytes_left);
    work_out_now(codes);
    work_out_now(side[0]);
    work_out_now(bytes_left);
  }

  TM_DEVICE void aim_at(const Params& p, const Job<C>& job) {
    u64 expert_offset = u32(job.expert) * u64(p.weights.expert_bytes);
    if (C::kCached) expert_offset += p.cache.shift(p.weights, job.expert);
    codes += expert_offset, side[0] += expert_offset, side[1] += expert_offset;
    count = job.count;
#pragma unroll
    for (int pass = 0; pass < kTokenPasses; ++pass) {
      const u32 row = job.row_of_x(p, C::kMaxTokens == 1 ? 0 : 4 * pass + threadIdx.x / 8);
      x[pass] = p.x.row(row) + u32(p.x.valid_bytes - bytes_left);
    }
  }

  TM_DEVICE void next_round() {
    constexpr int kStages = C::kStages;
    codes += kStages * kSlabTiles * F::kTileCodeBytes;
    side[0] += kStages / F::kSpanTiles * span_bytes(0);
    side[1] += kStages / F::kSpanTiles * span_bytes(1);
#pragma unroll
    for (int pass = 0; pass < kTokenPasses; ++pass) x[pass] += kStages * C::kLineBytes;
    if (C::kNormed) norm += kStages * C::kLineBytes;
    bytes_left -= kStages * C::kLineBytes;
  }

  TM_DEVICE void copy_weights(int stage) const {
    u8* target = ring + stage * C::kStageBytes + 16 * threadIdx.x;
#pragma unroll
    for (int offset = 0; offset < C::kCodeBytes; offset += 512) {
      if (offset + 512 <= C::kCodeBytes || offset + 16 * threadIdx.x < C::kCodeBytes)
        copy_16_of_line(target + offset, codes + stage * kSlabTiles * F::kTileCodeBytes + offset);
    }
#pragma unroll
    for (int pass = 0; 32 * pass < C::kSideChunks; ++pass) {
      if (stage % F::kSpanTiles == 0 && 32 * pass + int(threadIdx.x) < C::kSideChunks) {
        copy_16(target + C::kCodeBytes + 512 * pass, side[pass] + stage / F::kSpanTiles * span_bytes(pass));
      }
    }
    if (C::kNormed && 16 * threadIdx.x < C::kLineBytes) {
      copy_16_cached(target + C::kNormStart, norm + stage * C::kLineBytes, stage * C::kLineBytes >= bytes_left);
    }
  }

  TM_DEVICE void copy_tokens(int stage) const {
    u8* target =
        ring + stage * C::kStageBytes + C::kWeightBytes + threadIdx.x / 8 * C::kTokenBytes + 16 * (threadIdx.x % 8);
#pragma unroll
    for (int pass = 0; pass < kTokenPasses; ++pass) {
      if (!F::kFp8 && 4 * pass + threadIdx.x / 8 < count)
        copy_16_cached(target + 4 * pass * C::kTokenBytes, x[pass] + stage * C::kLineBytes,
                       stage * C::kLineBytes >= bytes_left);
    }
  }
};

// Asks L2 for the start of this warp's weights. Unlike a copy, this is safe while an earlier kernel may write them.
template <typename C>
TM_DEVICE void prefetch_dense(const Params& p, int tile) {
  using F = typename C::F;
  constexpr int kLines = ceil_div(C::kCodeBytes, 128), kAhead = 2 * C::kStages;
  const u8* codes = p.weights.codes<F>(0, tile / kSlabTiles) + tile % kSlabTiles * F::kTileCodeBytes;
  for (int line = int(threadIdx.x); line < min(kAhead, p.warp_k_tiles) * kLines; line += 32) {
    const int k_tile = threadIdx.y * p.warp_k_tiles + line / kLines;
    if (k_tile < p.weights.k_tiles)
      prefetch_line(codes + i64(k_tile) * (kSlabTiles * F::kTileCodeBytes) + line % kLines * 128);
  }
}

}  // namespace few
