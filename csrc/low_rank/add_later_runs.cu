// Adds the gradients of each expert's later runs, in their order, to that of its first. See runs.cuh.
// Grid (pieces of the width, experts, pieces of the rank); a thread takes four columns of kRanks rows.
#include "low_rank/factor.cuh"
#include "low_rank/runs.cuh"

struct Params {
  Factor<float> out;
  Factor<const float> later;  // by slot
  const int2* extents;
};

constexpr int kRanks = 4;

extern "C" __global__ void __launch_bounds__(256) add_later_runs(const __grid_constant__ Params p) {
  follow_previous_kernel();
  const int2 extent = __ldcg(p.extents + blockIdx.y);
  const int column = 4 * (blockIdx.x * blockDim.x + threadIdx.x), first_rank = blockIdx.z * kRanks;
  if (later_runs(extent) == 0 || column >= p.out.width) return;
  const auto load = [&](const float* row) { return __ldcg(reinterpret_cast<const float4*>(row + column)); };
  const auto rank = [&](int i) { return min(first_rank + i, p.out.rank - 1); };
  float4 sums[kRanks];
#pragma unroll
  for (int i = 0; i < kRanks; ++i) sums[i] = load(p.out.row(blockIdx.y, rank(i)));
#pragma unroll 2
  for (int run = 0; run < later_runs(extent); ++run) {
#pragma unroll
    for (int i = 0; i < kRanks; ++i) {
      const float4 part = load(p.later.row(first_slot(extent) + run, rank(i)));
      sums[i].x += part.x, sums[i].y += part.y, sums[i].z += part.z, sums[i].w += part.w;
    }
  }
#pragma unroll
  for (int i = 0; i < kRanks; ++i) {
    if (first_rank + i < p.out.rank)
      *reinterpret_cast<float4*>(p.out.row(blockIdx.y, first_rank + i) + column) = sums[i];
  }
}
