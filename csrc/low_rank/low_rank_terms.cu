// Each position's token times its expert's factor. See factor.cuh.
//
// Grid (token tiles, pieces of a tile, steps of the rank). A block's warps split the width. Both operands go from
// memory straight to the tensor cores, since a sum does not mind in which order it takes its columns.
#include "gemm/operands.cuh"
#include "low_rank/factor.cuh"
#include "routing/tiles.cuh"
#include "settings.cuh"

using H = Half<settings::kDtype>;

struct Params {
  Factor<const u16> factor;
  Tokens x;
  const TokenTile* tiles;
  const int* tile_count;
  const int* sources;  // by position: the row of x; null for the position itself
  u16* terms;
  int max_tokens;  // of a tile
  float scale;
};

constexpr int kWarps = 4, kPieceTokens = 32, kBlocks = kPieceTokens / 8;
static_assert(2 * kPieceTokens <= 32 * kWarps, "two threads store a token's terms");

// It is never skipped, and keeps its place, so that all of a round's loads are in flight together.
TM_DEVICE uint4 load_16(const void* chunk) {
  uint4 out;
  asm volatile("ld.global.cg.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(out.x), "=r"(out.y), "=r"(out.z), "=r"(out.w)
               : "l"(chunk));
  return out;
}

extern "C" __global__ void __launch_bounds__(32 * kWarps, 16 / kWarps)
    low_rank_terms(const __grid_constant__ Params p) {
  __shared__ __align__(16) float parts[kWarps][kPieceTokens][kRankStep + 4];  // padded against bank conflicts
  follow_previous_kernel();
  const int4 tile = __ldcg(reinterpret_cast<const int4*>(p.tiles) + blockIdx.x);
  if (blockIdx.x >= __ldcg(p.tile_count)) return;
  const auto [expert, band_first, band_count, index] = tile;
  const int in_tile = blockIdx.y * kPieceTokens, before = index * p.max_tokens + in_tile, first = band_first + before;
  const int count = min(min(band_count - before, p.max_tokens - in_tile), kPieceTokens);
  if (count <= 0) return;

  const int lane = lane_id(), warp = threadIdx.x / 32, rank = blockIdx.z * kRankStep + 2 * (lane / 4);
  u32 rows[kBlocks];
#pragma unroll
  for (int block = 0; block < kBlocks; ++block) {
    const int position = first + min(8 * block + lane / 4, count - 1);
    rows[block] = p.sources ? __ldcg(p.sources + position) : position;
  }
  float sums[kBlocks][4] = {};
  for (int start = 64 * warp; start < p.factor.width; start += 64 * kWarps) {
    uint4 factors[2][2], tokens[2][kBlocks];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int column = start + 32 * half + 8 * (lane % 4);
      const int inside = min(column, p.factor.width - 8);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const uint4 chunk = load_16(p.factor.row(expert, min(rank + i, p.factor.rank - 1)) + inside);
        factors[half][i] = column == inside && rank + i < p.factor.rank ? chunk : uint4{};
      }
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) tokens[half][block] = load_16(p.x.row(rows[block]) + 2 * inside);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint4 even = factors[half][0], odd = factors[half][1];
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        H::mma(sums[block], {even.x, odd.x, even.y, odd.y}, tokens[half][block].x, tokens[half][block].y);
        H::mma(sums[block], {even.z, odd.z, even.w, odd.w}, tokens[half][block].z, tokens[half][block].w);
      }
    }
  }

#pragma unroll
  for (int i = 0; i < 2 * kBlocks; ++i) {
    float* place = &parts[warp][i / 2 * 8 + 2 * (lane % 4) + i % 2][2 * (lane / 4)];
    *reinterpret_cast<float2*>(place) = {sums[i / 2][i % 2], sums[i / 2][2 + i % 2]};
  }
  __syncthreads();  // every warp's part is written
  const int token = threadIdx.x / 2, offset = threadIdx.x % 2 * 8;
  if (token >= count) return;
  float totals[8] = {};
#pragma unroll
  for (int i = 0; i < 8 * kWarps; ++i) totals[i % 8] += p.scale * parts[i / 8][token][offset + i % 8];
  u16* target = p.terms + i64(first + token) * p.factor.padded_rank() + blockIdx.z * kRankStep + offset;
  *reinterpret_cast<uint4*>(target) = Eight<H>::pack(totals);
}
