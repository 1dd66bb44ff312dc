// Speculative sampling: accepts drafts by their probability ratio, then draws from what is left.
//
// Grid (requests, chunks) first sums each chunk of the row that the bonus comes from; grid (requests)
// then draws. Every block finds that row for itself, which takes only a few loads.
#include "sampling/verdict.cuh"

struct Params {
  Verdict verdict;
  Rows target, draft;    // no draft data: a point mass
  const i64* draft_ids;  // null: dense
  const float* uniforms;
  const float* bonus_uniforms;
  float2* masses;  // [requests, chunks]: of the residual, and of the target
  int columns, chunk_columns, chunks;
  int candidates;
  int drawing;
};

TM_DEVICE float probability(float value) { return value >= 0.0f && value <= 1.0f ? value : 0.0f; }

TM_DEVICE float target_law(const Params& p, int slot, int token) {
  return probability(p.target.at(blockIdx.x * (p.verdict.slots + 1) + slot, token));
}

TM_DEVICE float draft_law(const Params& p, int slot, int token) {
  if (!p.draft.data) return p.verdict.draft(slot) == token;
  const u32 row = blockIdx.x * p.verdict.slots + slot;
  if (!p.draft_ids) return probability(p.draft.at(row, token));
  int place = -1;
  for (int i = 0; i < p.candidates; ++i) place = p.draft_ids[i64(row) * p.candidates + i] == token ? i : place;
  return place < 0 ? 0.0f : probability(p.draft.at(row, place));
}

TM_DEVICE bool accepts(const Params& p, int slot) {
  const i64 token = p.verdict.draft(slot);
  if (u64(token) >= p.columns) return false;
  const float q = draft_law(p, slot, token), uniform = __ldcg(p.uniforms + i64(blockIdx.x) * p.verdict.slots + slot);
  return q > 0.0f && pick_target(uniform, q) < target_law(p, slot, token);
}

extern "C" __global__ void __launch_bounds__(kThreads, 2) verify_sampling(const __grid_constant__ Params p) {
  release_next_kernel();
  wait_for_previous_kernel();
  const int trial = p.verdict.on_trial();
  u32 stop = ~u32(trial);
  for (int slot = threadIdx.x; slot < trial; slot += kThreads) stop = accepts(p, slot) ? stop : max(stop, ~u32(slot));
  const int accepted = ~u32(block_max(stop));
  // A slot that was cut, not rejected, leaves the target's law as it is.
  const auto weights = [&](int token) {
    const float target = target_law(p, accepted, token);
    return float2{accepted < trial ? fmaxf(target - draft_law(p, accepted, token), 0.0f) : target, target};
  };
  float2* masses = p.masses + i64(blockIdx.x) * p.chunks;

  if (!p.drawing) {
    float2 mass = {};
    const int end = min(int(blockIdx.y + 1) * p.chunk_columns, p.columns);
#pragma unroll 4
    for (int token = blockIdx.y * p.chunk_columns + threadIdx.x; token < end; token += kThreads) {
      const float2 w = weights(token);
      mass = {mass.x + w.x, mass.y + w.y};
    }
    mass = {block_sum(mass.x), block_sum(mass.y)};
    if (threadIdx.x == 0) masses[blockIdx.y] = mass;
    return;
  }

  const float2 own = threadIdx.x < p.chunks ? __ldcg(masses + threadIdx.x) : float2{};
  const bool residual = __syncthreads_or(own.x > 0.0f);
  const float mass = residual ? own.x : own.y;
  const auto own_chunk = [&](int) { return mass; };  // a thread's run is one chunk
  const Pick chunk = block_pick<1>(own_chunk, p.chunks, __ldcg(p.bonus_uniforms + blockIdx.x), 0.0f);
  const int first = chunk.index * p.chunk_columns, count = min(p.chunk_columns, p.columns - first);
  const auto weight = [&](int i) { return residual ? weights(first + i).x : weights(first + i).y; };
  p.verdict.write(accepted, first + block_pick<4>(weight, count, 0.0f, chunk.rest).index);
}
