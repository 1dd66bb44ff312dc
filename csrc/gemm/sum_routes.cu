// Adds up each token's routes, slot by slot. Grid (tokens, pieces of a row); a thread takes eight columns.
#include "common/half.cuh"
#include "settings.cuh"

using H = Half<settings::kDtype>;

struct Params {
  const uint4* routes;  // by position
  const int* positions;
  uint4* out;
  int row_chunks;
  int top_k;
};

extern "C" __global__ void __launch_bounds__(256) sum_routes(const __grid_constant__ Params p) {
  constexpr int kBatch = 8;  // loads in flight
  const int chunk = blockIdx.y * blockDim.x + threadIdx.x;
  float sums[8] = {};
  for (int first = 0; first < p.top_k; first += kBatch) {
    int positions[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      positions[i] = first + i < p.top_k ? __ldcg(p.positions + blockIdx.x * p.top_k + first + i) : -1;
    }
    if (first == 0) follow_previous_kernel();
    uint4 parts[kBatch] = {};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (positions[i] >= 0 && chunk < p.row_chunks)
        parts[i] = __ldcg(p.routes + i64(positions[i]) * p.row_chunks + chunk);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i >= p.top_k) break;
      const Pair pairs[4] = {parts[i].x, parts[i].y, parts[i].z, parts[i].w};
#pragma unroll
      for (int j = 0; j < 8; ++j) sums[j] += H::to_float(pairs[j / 2], j % 2);
    }
  }
  if (chunk < p.row_chunks) {
    p.out[i64(blockIdx.x) * p.row_chunks + chunk] = {H::to_pair(sums[0], sums[1]), H::to_pair(sums[2], sums[3]),
                                                     H::to_pair(sums[4], sums[5]), H::to_pair(sums[6], sums[7])};
  }
}
