// Draws a token from each row of float32 scores, after summarize_rows.cu.
// Grid (rows, 1), or (rows, pieces) to write the probabilities too.
#include "choosing.cuh"

struct Params {
  const float* scores;
  i64 scores_stride;
  const Summary* summaries;
  const float* uniforms;
  const float* temperatures;
  const u8* greedy_mask;
  i64* tokens;
  float* q;   // or null
  int slots;  // uniforms, tokens and q point at one slot of [rows, slots]
  int columns, chunk_columns, chunks;
  int q_columns;
};
static_assert(sizeof(Params) == TM_PARAMS_BYTES, "the launcher packs this struct");

extern "C" __global__ void __launch_bounds__(kThreads) draw_tokens(const __grid_constant__ Params p) {
  __shared__ float masses[kThreads];
  release_next_kernel();
  wait_for_previous_kernel();
  const i64 row = blockIdx.x, slot = row * p.slots;
  const float temperature = __ldcg(p.temperatures + row), inverse_temperature = 1.0f / temperature;
  const float uniform = __ldcg(p.uniforms + slot);
  const bool greedy = __ldcg(p.greedy_mask + row);
  const RowSummary summary(p.summaries + row * p.chunks, p.chunks, inverse_temperature);
  const bool sampled = may_sample(temperature, greedy) && is_finite(value_of(summary.best));
  const float* scores = p.scores + row * p.scores_stride;
  const auto weight = [&](int column) {
    return weight_of(__ldcg(scores + column), value_of(summary.best), inverse_temperature);
  };

  if (blockIdx.y == 0) {
    int token = column_of(summary.best);
    if (sampled) {
      masses[threadIdx.x] = summary.chunk_mass;  // each thread reads back only its own
      const Pick chunk = block_pick([&](int i) { return masses[i]; }, p.chunks, pick_target(uniform, summary.total));
      const int first = chunk.index * p.chunk_columns;
      token = first +
              block_pick([&](int i) { return weight(first + i); }, min(p.chunk_columns, p.columns - first), chunk.rest)
                  .index;
    }
    if (threadIdx.x == 0) p.tokens[slot] = token;
  }
  if (!p.q) return;
  const float inverse_total = 1.0f / summary.total;
#pragma unroll 4
  for (int column = blockIdx.y * kThreads + threadIdx.x; column < p.q_columns; column += gridDim.y * kThreads) {
    p.q[slot * p.q_columns + column] =
        sampled && column < p.columns ? weight(column) * inverse_total : column == column_of(summary.best);
  }
}
