// Adds the low-rank terms of the experts' second product to the layer's output, summed over each token's slots.
// See activate_low_rank.cu.
//
// Grid (blocks of 64 columns, tokens). A row is one rank of one slot, and eight threads take a row. Only the last
// addition waits for the product itself.
#include "low_rank/factor.cuh"
#include "low_rank/few.cuh"
#include "routing/routing.cuh"
#include "settings.cuh"

using namespace few_low_rank;
using H = Half<settings::kDtype>;

constexpr int kColumns = 64, kRowsAtOnce = kThreads / 8, kMaxTopK = 16;

struct Params {
  Routing routing;
  const float* term_parts;
  Factor<const u16> b;
  Pair* output;
  int parts;
};

extern "C" __global__ void __launch_bounds__(kThreads) sum_low_rank(const __grid_constant__ Params p) {
  __shared__ float terms[kMaxTopK * kMaxRank];
  __shared__ int experts[kMaxTopK];
  __shared__ float by_warp[kThreads / 32][kColumns];
  release_next_kernel();
  const int rank = p.b.rank, rows = p.routing.top_k * rank;
  for (int row = threadIdx.x; row < rows; row += kThreads) {
    const int route = blockIdx.y * p.routing.top_k + row / rank;
    const int expert = p.routing.expert_of(route);
    const float gain = p.routing.gain_of(route);
    float sum = 0.0f;
#pragma unroll 8
    for (int part = 0; part < p.parts; ++part)
      sum += __ldcg(p.term_parts + (i64(route) * p.parts + part) * rank + row % rank);
    terms[row] = expert < 0 ? 0.0f : sum * gain;
    if (row % rank == 0) experts[row / rank] = expert;
  }
  __syncthreads();  // the terms and the experts are written

  const int column = blockIdx.x * kColumns + threadIdx.x % 8 * 8;
  float sums[8] = {};
  for (int first = threadIdx.x / 8; first < rows; first += 4 * kRowsAtOnce) {
    uint4 words[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = first + i * kRowsAtOnce, expert = row < rows && column < p.b.width ? experts[row / rank] : -1;
      words[i] = expert < 0 ? uint4{} : __ldcg(reinterpret_cast<const uint4*>(p.b.row(expert, row % rank) + column));
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Eight<H> b(words[i]);
      const float term = first + i * kRowsAtOnce < rows ? terms[first + i * kRowsAtOnce] : 0.0f;
#pragma unroll
      for (int j = 0; j < 8; ++j) sums[j] = fmaf(term, b.values[j], sums[j]);
    }
  }
#pragma unroll
  for (int j = 0; j < 8; ++j) {
    sums[j] += __shfl_xor_sync(kAllLanes, sums[j], 8);
    sums[j] += __shfl_xor_sync(kAllLanes, sums[j], 16);
    if (lane_id() < 8) by_warp[threadIdx.x / 32][8 * lane_id() + j] = sums[j];
  }
  __syncthreads();  // every warp's sums are written

  const int own = blockIdx.x * kColumns + 2 * threadIdx.x;
  const bool has_columns = 2 * threadIdx.x < kColumns && own < p.b.width;
  float2 total = {};
  for (int warp = 0; warp < kThreads / 32 && has_columns; ++warp)
    total = {total.x + by_warp[warp][2 * threadIdx.x], total.y + by_warp[warp][2 * threadIdx.x + 1]};
  wait_for_previous_kernel();
  if (!has_columns) return;
  Pair* output = p.output + (i64(blockIdx.y) * p.b.width + own) / 2;
  const Pair old = __ldcg(output);
  *output = H::to_pair(H::to_float(old, 0) + total.x, H::to_float(old, 1) + total.y);
}
