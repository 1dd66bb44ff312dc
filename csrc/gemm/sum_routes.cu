// Adds up each token's routes, slot by slot. Grid (tokens, pieces of a row); a thread takes eight columns.
#include "common/half.cuh"
#include "settings.cuh"

using H = Half<settings::kDtype>;

struct Params {
  const uint4* routes;  // by position
  const int* positions;
  const uint4* residual;  // or null
  uint4* out;
  int row_chunks;
  int top_k;
};

extern "C" __global__ void __launch_bounds__(256) sum_routes(const __grid_constant__ Params p) {
  constexpr int kBatch = 8;  // loads in flight
  const int chunk = blockIdx.y * blockDim.x + threadIdx.x;
  const i64 place = i64(blockIdx.x) * p.row_chunks + chunk;
  float sums[8] = {};
  uint4 residual = {};
  for (int first = 0; first < p.top_k; first += kBatch) {
    int positions[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      positions[i] = first + i < p.top_k ? __ldcg(p.positions + blockIdx.x * p.top_k + first + i) : -1;
    }
    if (first == 0) follow_previous_kernel();
    if (first == 0 && p.residual && chunk < p.row_chunks) residual = __ldcg(p.residual + place);
    uint4 parts[kBatch] = {};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (positions[i] >= 0 && chunk < p.row_chunks)
        parts[i] = __ldcg(p.routes + i64(positions[i]) * p.row_chunks + chunk);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i >= p.top_k) break;
      Eight<H>(parts[i]).add_to(sums);
    }
  }
  if (chunk >= p.row_chunks) return;
  Eight<H>(residual).add_to(sums);
  p.out[place] = Eight<H>::pack(sums);
}
