// Sorts routes by expert and cuts them into the grouped product's tiles.
//
// The order within an expert may differ from run to run. Only a sum over an expert's routes would depend on it. Such a
// sum needs `extents`, and with them the routes keep their order.
#include "gemm/progress.cuh"
#include "routing/counting.cuh"
#include "routing/tiles.cuh"

struct Params {
  Routing routing;
  TileTable table;
  int* sources;          // by position: the token
  float* gains;          // by position
  int* positions;        // by route; -1 if it is skipped
  int2* extents;         // by expert: its first position, and their number; or null
  int* section_reports;  // see gemm/progress.cuh
  int* band_reports;
  const int* piece_counts;  // see count_pieces.cu; or null
  int max_tokens;
};

extern "C" __global__ void __launch_bounds__(1024) sort_routes(const __grid_constant__ Params p) {
  extern __shared__ int later[];
  int* next = later + p.routing.experts;
  const int route = blockIdx.x * blockDim.x + threadIdx.x;
  release_next_kernel();
  const int mine = p.piece_counts ? add_piece_counts(p.routing, p.piece_counts, later, next)
                                  : count_routes(p.routing, gridDim.x, blockIdx.x, later, next);
  const float gain = mine >= 0 ? p.routing.gain_of(route) : 0.0f;

  const int tiles =
      scan_experts(p.routing.experts, later, next, p.max_tokens, [&](int expert, int count, int first, int tile) {
        next[expert] += first;
        if (p.extents && blockIdx.x == 0) p.extents[expert] = {first, count};
        for (int index = blockIdx.x; index * p.max_tokens < count; index += gridDim.x) {
          p.table.tiles[tile + index] = make_tile(expert, first, count, index, p.max_tokens);
          p.band_reports[tile + index] = 0;
        }
      });
  if (route == 0) p.table.publish(tiles);
  if (route < kMaxSections) p.section_reports[route] = 0;

  const int position = p.extents ? place_in_order(mine, next) : mine >= 0 ? atomicAdd(next + mine, 1) : -1;
  if (route < p.routing.routes) p.positions[route] = position;
  if (mine >= 0) {
    p.sources[position] = route / p.routing.top_k;
    p.gains[position] = gain;
  }
}
