// Activation order: copies each route's input with its columns in the order of its expert's weights.
// A block takes one route, and gathers from a copy of the row in shared memory.
#include "routing.cuh"

struct Params {
  Routing routing;  // no ids: one dense matrix
  const u16* x;
  i64 x_stride;
  const u8* orders;  // int32 [out_columns] for each expert
  i64 expert_bytes;
  const int* positions;  // the output's row for each route, or null for the route itself
  uint4* out;
  int routes_per_row;  // 0: x is in the output's row order
  int columns;
  int out_columns;
  int early;  // the previous kernel is ours and writes only x
};
static_assert(sizeof(Params) == TM_PARAMS_BYTES, "the launcher packs this struct");

extern "C" __global__ void __launch_bounds__(256) reorder_columns(const __grid_constant__ Params p) {
  extern __shared__ uint4 chunks[];
  const u16* row = reinterpret_cast<const u16*>(chunks);
  if (!p.early) wait_for_previous_kernel();
  release_next_kernel();
  const int route = blockIdx.x, expert = p.routing.ids ? p.routing.expert_of(route) : 0;
  const int target = p.positions ? __ldcg(p.positions + route) : route;
  if (expert < 0) return wait_for_previous_kernel();
  const uint4* source =
      reinterpret_cast<const uint4*>(p.x + (p.routes_per_row ? route / p.routes_per_row : target) * p.x_stride);
  const uint4* order = reinterpret_cast<const uint4*>(p.orders + expert * p.expert_bytes);
  if (p.early) {
    for (int i = 8 * threadIdx.x; i < p.out_columns / 4; i += 8 * blockDim.x) prefetch_line(order + i);
    wait_for_previous_kernel();
  }
  for (int i = threadIdx.x; i < p.columns / 8; i += blockDim.x) copy_16(chunks + i, source + i);
  commit_copies();
  const auto pair = [&](u32 a, u32 b) { return row[min(a, p.columns - 1)] | u32(row[min(b, p.columns - 1)]) << 16; };
  for (int first = 0; first < p.out_columns / 8; first += blockDim.x) {
    const int i = min(first + threadIdx.x, p.out_columns / 8 - 1);
    const uint4 low = __ldcg(order + 2 * i), high = __ldcg(order + 2 * i + 1);
    if (first == 0) {
      wait_for_copies<0>();
      __syncthreads();  // the whole row has landed
    }
    if (i == first + threadIdx.x) {
      p.out[i64(target) * (p.out_columns / 8) + i] = {pair(low.x, low.y), pair(low.z, low.w), pair(high.x, high.y),
                                                      pair(high.z, high.w)};
    }
  }
}
