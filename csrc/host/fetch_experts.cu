// Copies the experts that have a route from host memory to the same places in a tensor on the GPU.
//
// The products would read some weights more than once, and in runs too short to fill the link. Every block finds the
// experts in use for itself, and then takes its share of each.
#include "routing/routing.cuh"

struct Params {
  Routing routing;
  const uint4* packed;
  uint4* out;
  i64 expert_chunks;
};

extern "C" __global__ void __launch_bounds__(1024) fetch_experts(const __grid_constant__ Params p) {
  extern __shared__ bool is_used[];
  for (int expert = threadIdx.x; expert < p.routing.experts; expert += blockDim.x) is_used[expert] = false;
  __syncthreads();
  follow_previous_kernel();
  for (int route = threadIdx.x; route < p.routing.routes; route += blockDim.x) {
    if (const int expert = p.routing.expert_of(route); expert >= 0) is_used[expert] = true;
  }
  __syncthreads();

  const int threads = gridDim.x * blockDim.x;
  i64 chunk = blockIdx.x * blockDim.x + threadIdx.x;  // it runs on from one expert into the next in use
  for (int expert = 0; expert < p.routing.experts; ++expert) {
    if (!is_used[expert]) continue;
    const i64 first = expert * p.expert_chunks;
    for (; chunk < p.expert_chunks; chunk += threads) p.out[first + chunk] = __ldcg(p.packed + first + chunk);
    chunk -= p.expert_chunks;
  }
}
