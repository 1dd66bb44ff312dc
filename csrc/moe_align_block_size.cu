// The engines' routing tables: routes in a stable order by expert, each expert padded to whole blocks.
#include "counting.cuh"

struct Params {
  Routing routing;
  int* sorted_token_ids;
  int* expert_ids;
  int* num_tokens_post_padded;
  int block_size;
  int capacity;  // in blocks
};
static_assert(sizeof(Params) == TM_PARAMS_BYTES, "the launcher packs this struct");

extern "C" __global__ void __launch_bounds__(1024) moe_align_block_size(const __grid_constant__ Params p) {
  extern __shared__ int later[];
  int* next = later + p.routing.experts;
  const int route = blockIdx.x * blockDim.x + threadIdx.x, threads = gridDim.x * blockDim.x;
  const int mine = count_routes(p.routing, later, next);

  const int blocks =
      scan_experts(p.routing.experts, later, next, p.block_size, [&](int expert, int count, int, int block) {
        const int first = block * p.block_size, own_blocks = ceil_div(count, p.block_size);
        next[expert] += first;
        for (int i = blockIdx.x; i < own_blocks; i += gridDim.x) p.expert_ids[block + i] = expert;
        for (int i = count + blockIdx.x; i < own_blocks * p.block_size; i += gridDim.x) {
          p.sorted_token_ids[first + i] = p.routing.routes;
        }
      });
  if (route == 0) *p.num_tokens_post_padded = blocks * p.block_size;
  for (int i = blocks + route; i < p.capacity; i += threads) p.expert_ids[i] = -1;
  for (int i = blocks * p.block_size + route; i < p.capacity * p.block_size; i += threads) {
    p.sorted_token_ids[i] = p.routing.routes;
  }

  // Warps take turns, which keeps an expert's routes in order.
  const u32 peers = __match_any_sync(kAllLanes, mine);
  const int rank = __popc(peers & ((1u << lane_id()) - 1));
  for (int turn = 0; turn < blockDim.x / 32; ++turn) {
    if (turn == threadIdx.x / 32 && mine >= 0) {
      const int position = next[mine] + rank;
      p.sorted_token_ids[position] = route;
      __syncwarp(peers);
      if (rank == 0) next[mine] += __popc(peers);
    }
    __syncthreads();
  }
}
