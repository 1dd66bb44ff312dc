// Turns the engines' routing tables, whatever they hold, into safe tables for the grouped product.
// Grid (blocks, pieces of a block that fit a tile); one warp takes one piece.
#include "common/numbers.cuh"
#include "routing/tiles.cuh"

struct Params {
  const int* sorted_token_ids;
  const int* expert_ids;
  const int* num_tokens_post_padded;
  const void* topk_weights;  // or null
  TileTable table;
  int* sources;
  float* gains;
  int* targets;
  int* route_experts;  // or null; preset to -1
  FloatType weights_type;
  int entries;  // of sorted_token_ids
  int block_size;
  int max_tokens;
  int experts;
  int routes;
  int routes_per_row;
};

extern "C" __global__ void __launch_bounds__(32) adopt_tables(const __grid_constant__ Params p) {
  follow_previous_kernel();
  const int used = max(0, min(__ldcg(p.num_tokens_post_padded), p.entries));
  const int first = blockIdx.x * p.block_size + blockIdx.y * p.max_tokens, expert = __ldcg(p.expert_ids + blockIdx.x);
  const int end =
      u32(expert) < u32(p.experts) ? min(min(first + p.max_tokens, int(blockIdx.x + 1) * p.block_size), used) : first;
  int count = 0;
  for (int position = first + lane_id(); position < end; position += 32) {
    const int route = __ldcg(p.sorted_token_ids + position);
    const bool real = u32(route) < u32(p.routes);
    p.sources[position] = real ? route / p.routes_per_row : 0;
    p.targets[position] = real ? route : -1;
    p.gains[position] = real && p.topk_weights ? load_float(p.topk_weights, route, p.weights_type) : 1.0f;
    if (real && p.route_experts) p.route_experts[route] = expert;
    if (real) count = position - first + 1;
  }
  count = __reduce_max_sync(kAllLanes, count);
  if (lane_id() == 0) {
    p.table.tiles[blockIdx.x * gridDim.y + blockIdx.y] = {expert, first, count, 0};
    if (first == 0) p.table.publish(ceil_div(used, p.block_size) * gridDim.y);
  }
}
