// The first pass over vocabulary-wide rows: each chunk's best entry and, if asked, its mass.
// Grid (rows, at most kThreads chunks).
#include "sampling/choosing.cuh"

struct Params {
  Rows scores;
  Summary* summaries;
  int columns, chunk_columns;
  int with_mass;
};

extern "C" __global__ void __launch_bounds__(kThreads) summarize_rows(const __grid_constant__ Params p) {
  release_next_kernel();
  wait_for_previous_kernel();
  const int begin = blockIdx.y * p.chunk_columns + threadIdx.x,
            end = min(int(blockIdx.y + 1) * p.chunk_columns, p.columns);
  float scores[kBatch];
  u64 best = 0;
  for (int first = begin; first < end; first += kBatch * kThreads) {
    p.scores.load(scores, blockIdx.x, first, kThreads, end);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) best = max(best, make_entry(scores[i], min(first + i * kThreads, end - 1)));
  }
  best = block_max(best);

  float mass = 0.0f;
  if (p.with_mass) {
    for (int first = begin; first < end; first += kBatch * kThreads) {
      if (p.chunk_columns > kBatch * kThreads) p.scores.load(scores, blockIdx.x, first, kThreads, end);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (first + i * kThreads < end) mass += weight_of(scores[i], value_of(best), 1.0f);
      }
    }
    mass = block_sum(mass);
  }
  if (threadIdx.x == 0) p.summaries[i64(blockIdx.x) * gridDim.y + blockIdx.y] = {best, mass, 0.0f};
}
