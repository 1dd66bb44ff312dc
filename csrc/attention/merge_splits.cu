// Adds up what the splits of decode.cuh found, in a fixed order. A block takes 128 columns of a row, a lane four.
#include "attention/partial.cuh"
#include "settings.cuh"

struct Params {
  Results results;
  int heads;
  int quads;  // of a row
};

extern "C" __global__ void __launch_bounds__(512) merge_splits(const __grid_constant__ Params p) {
  constexpr int kBatch = 8;  // loads in flight
  __shared__ Partial by_warp[16][32];
  const Results& results = p.results;
  const int own = 32 * blockIdx.y + threadIdx.x, quad = min(own, p.quads - 1), head = blockIdx.x % p.heads;
  results.prefetch_sink(head);
  follow_previous_kernel();

  const float sink = results.load_sink(head);
  Partial whole;
  for (int first = kBatch * threadIdx.y; first < results.splits; first += kBatch * blockDim.y) {
    Partial parts[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i >= results.splits) break;
      const i64 place = i64(blockIdx.x) * results.splits + first + i;
      const float2 stats = __ldcg(results.split_stats + place);
      parts[i] = {stats.x, stats.y, __ldcg(results.split_sums + place * p.quads + quad)};
    }
    whole.add(Partial::sum_of(parts));
  }
  by_warp[threadIdx.y][threadIdx.x] = whole;
  __syncthreads();  // every warp's part is written
  if (threadIdx.y || own >= p.quads) return;
  for (int first = 1; first < blockDim.y; first += 8) {
    Partial parts[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (first + i < blockDim.y) parts[i] = by_warp[first + i][threadIdx.x];
    }
    whole.add(Partial::sum_of(parts));
  }
  results.finish<Half<settings::kDtype>>(i64(blockIdx.x) * p.quads + quad, whole, sink);
}
