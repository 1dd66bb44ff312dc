// Draws a token from each row of float32 scores, after markov_scores.cu.
// Grid (rows, 1 + pieces): the first block draws, and any others write the probabilities.
#include "sampling/choosing.cuh"

constexpr int kPieceLoads = 8;  // of a thread

struct Params {
  const float* scores;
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

extern "C" __global__ void __launch_bounds__(kThreads) draw_tokens(const __grid_constant__ Params p) {
  release_next_kernel();
  wait_for_previous_kernel();
  const i64 row = blockIdx.x, slot = row * p.slots;
  const float* scores = p.scores + row * p.columns;
  const float temperature = __ldcg(p.temperatures + row), uniform = __ldcg(p.uniforms + slot);
  const bool greedy = __ldcg(p.greedy_mask + row);
  const int piece_first = (blockIdx.y - 1) * kPieceLoads * kThreads + threadIdx.x;
  float piece[kPieceLoads] = {};
#pragma unroll
  for (int i = 0; i < kPieceLoads; ++i) {
    if (blockIdx.y && piece_first + i * kThreads < p.columns) piece[i] = __ldcg(scores + piece_first + i * kThreads);
  }
  const RowSummary summary(p.summaries + row * p.chunks, p.chunks);
  const float best = value_of(summary.best), inverse_temperature = 1.0f / temperature;
  const bool sampled = may_sample(temperature, greedy) && is_finite(best);

  if (blockIdx.y) {
    const float inverse_total = sampled ? 1.0f / summary.total(inverse_temperature) : 0.0f;
#pragma unroll
    for (int i = 0; i < kPieceLoads; ++i) {
      const int column = piece_first + i * kThreads;
      const float share = weight_of(piece[i], best, inverse_temperature) * inverse_total;
      if (column < p.q_columns)
        p.q[slot * p.q_columns + column] = sampled && column < p.columns ? share : column == column_of(summary.best);
    }
    return;
  }
  int token = column_of(summary.best);
  if (sampled) {
    const auto mass = [&](int i) { return summary.mass(i, inverse_temperature); };
    const Pick chunk = block_pick<6>(mass, p.chunks, uniform, 0.0f);
    const int first = chunk.index * p.chunk_columns;
    const auto weight = [&](int i) { return weight_of(__ldca(scores + first + i), best, inverse_temperature); };
    token = first + block_pick<1>(weight, min(p.chunk_columns, p.columns - first), 0.0f, chunk.rest).index;
  }
  if (threadIdx.x == 0) p.tokens[slot] = token;
}
