// Counts the routes of each expert in each piece, so that a long batch's sort_routes.cu need not. A block takes a
// piece.
#include "routing/routing.cuh"

struct Params {
  Routing routing;
  int* piece_counts;  // [piece][expert]
};

extern "C" __global__ void __launch_bounds__(1024) count_pieces(const __grid_constant__ Params p) {
  extern __shared__ int counts[];
  const int route = blockIdx.x * blockDim.x + threadIdx.x, experts = p.routing.experts;
  for (int expert = threadIdx.x; expert < experts; expert += blockDim.x) counts[expert] = 0;
  p.routing.prefetch(route);
  __syncthreads();  // the counts are cleared
  follow_previous_kernel();
  const int mine = p.routing.expert_of(route);
  if (mine >= 0) atomicAdd(counts + mine, 1);
  __syncthreads();  // they are complete
  for (int expert = threadIdx.x; expert < experts; expert += blockDim.x)
    p.piece_counts[blockIdx.x * experts + expert] = counts[expert];
}
