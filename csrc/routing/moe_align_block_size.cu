// The engines' routing tables: routes in a stable order by expert, each expert padded to whole blocks.
#include "routing/counting.cuh"

struct Params {
  Routing routing;
  int* sorted_token_ids;
  int* expert_ids;
  int* num_tokens_post_padded;
  int block_size;
  int capacity;  // in blocks
  int pieces;
  int block_pieces;  // of each thread block; their number is bounded, so the time is linear in the routes
};

extern "C" __global__ void __launch_bounds__(1024) moe_align_block_size(const __grid_constant__ Params p) {
  extern __shared__ int later[];
  int* next = later + p.routing.experts;
  const int thread = blockIdx.x * blockDim.x + threadIdx.x, threads = gridDim.x * blockDim.x;
  const int first_piece = blockIdx.x * p.block_pieces, end_piece = min(first_piece + p.block_pieces, p.pieces);
  int mine = count_routes(p.routing, p.pieces, first_piece, later, next);

  const int blocks =
      scan_experts(p.routing.experts, later, next, p.block_size, [&](int expert, int count, int, int block) {
        const int first = block * p.block_size, own_blocks = ceil_div(count, p.block_size);
        next[expert] += first;
        for (int i = blockIdx.x; i < own_blocks; i += gridDim.x) p.expert_ids[block + i] = expert;
        for (int i = count + blockIdx.x; i < own_blocks * p.block_size; i += gridDim.x) {
          p.sorted_token_ids[first + i] = p.routing.routes;
        }
      });
  if (thread == 0) *p.num_tokens_post_padded = blocks * p.block_size;
  for (int i = blocks + thread; i < p.capacity; i += threads) p.expert_ids[i] = -1;
  for (int i = blocks * p.block_size + thread; i < p.capacity * p.block_size; i += threads) {
    p.sorted_token_ids[i] = p.routing.routes;
  }

  for (int piece = first_piece; piece < end_piece; ++piece) {
    const int route = piece * blockDim.x + threadIdx.x;
    if (piece > first_piece) mine = p.routing.expert_of(route);
    const int place = place_in_order(mine, next);
    if (mine >= 0) p.sorted_token_ids[place] = route;
  }
}
