// Activation order: copies each route's input with its columns in the order of its expert's weights.
// A block takes up to 32 routes that share a row, and gathers from a copy of that row in shared memory.
#include "routing/routing.cuh"

struct Params {
  Routing routing;  // no ids: one dense matrix
  const u16* x;
  i64 x_stride;
  const u8* orders;  // 16 bits for each output column, for each expert
  i64 expert_bytes;
  const int* positions;  // the output's row for each route, or null for the route itself
  uint4* out;
  int routes_per_row;  // 0: x is in the output's row order
  int block_routes;
  int columns;
  int out_columns;
};

extern "C" __global__ void __launch_bounds__(256) reorder_columns(const __grid_constant__ Params p) {
  extern __shared__ uint4 chunks[];
  const int first = blockIdx.x * p.block_routes, route = first + min(lane_id(), p.block_routes - 1);  // a lane's own
  if (blockIdx.x == 0) p.routing.prefetch(threadIdx.x);
  follow_previous_kernel();
  const int own_expert = p.routing.ids ? p.routing.expert_of(route) : 0;
  const int own_target = p.positions ? __ldcg(p.positions + route) : route;
  if (__all_sync(kAllLanes, own_expert < 0)) return;
  const u16* source = p.x + (p.routes_per_row ? first / p.routes_per_row : own_target) * p.x_stride;
  for (int i = threadIdx.x; i < p.columns / 8; i += blockDim.x) copy_16(chunks + i, source + 8 * i);
  commit_copies();

  const u16* row = reinterpret_cast<const u16*>(chunks);
  const auto pair = [&](u32 two) {
    return row[min(two & 0xffff, p.columns - 1)] | u32(row[min(two >> 16, p.columns - 1)]) << 16;
  };
  const int out_chunks = p.out_columns / 8;
  bool landed = false;
  for (int slot = 0; slot < p.block_routes; ++slot) {
    const int expert = __shfl_sync(kAllLanes, own_expert, slot), target = __shfl_sync(kAllLanes, own_target, slot);
    if (expert < 0) continue;
    const uint4* orders = reinterpret_cast<const uint4*>(p.orders + expert * p.expert_bytes);
    for (int start = 0; start < out_chunks; start += blockDim.x) {
      const int chunk = start + threadIdx.x;
      const uint4 order = __ldcg(orders + min(chunk, out_chunks - 1));
      if (!landed) {
        wait_for_copies<0>();
        __syncthreads();  // the whole row is there
        landed = true;
      }
      if (chunk < out_chunks)
        p.out[i64(target) * out_chunks + chunk] = {pair(order.x), pair(order.y), pair(order.z), pair(order.w)};
    }
  }
}
