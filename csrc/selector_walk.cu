// A walk through a lattice of candidates. One block takes one request.
//
// Every (slot, previous candidate) row is decided at once, a thread each, so the walk itself only
// follows indices. Slots go in passes of as many as fit a block.
#include "choosing.cuh"

struct Params {
  const i64* candidate_ids;
  const void* scores;
  const float* uniforms;
  const float* temperatures;
  const bool* greedy_mask;
  i64* tokens;
  float* q;
  int scores_type;
  int slots, k, pass_slots;
};
static_assert(sizeof(Params) == TM_PARAMS_BYTES, "the launcher packs this struct");

// Returns the drawn candidate, and leaves weights in `row` that `inverse_total` makes probabilities; 0 for one-hot.
TM_DEVICE int draw(float* row, int k, bool sampled, float inverse_temperature, float uniform, float& inverse_total) {
  u64 entry = 0;
#pragma unroll 8
  for (int i = 0; i < k; ++i) entry = max(entry, make_entry(row[i], i));
  const float best = value_of(entry);
  inverse_total = 0.0f;
  if (!sampled || !is_finite(best)) return column_of(entry);
  float total = 0.0f;
#pragma unroll 8
  for (int i = 0; i < k; ++i) total += row[i] = weight_of(row[i], best, inverse_temperature);
  inverse_total = __frcp_rn(total);
  const float target = pick_target(uniform, total);
  float sum = 0.0f;
  int choice = 0;
#pragma unroll 8
  for (int i = 0; i < k; ++i) {
    if (row[i] > 0.0f && sum <= target) choice = i;  // the last positive weight that starts by the target
    sum += row[i];
  }
  return choice;
}

// Block (k rounded up to a power of two, rows).
extern "C" __global__ void __launch_bounds__(1024, 1) selector_walk(const __grid_constant__ Params p) {
  extern __shared__ float weights[];
  const int k = p.k, pitch = k | 1, thread = threadIdx.y * blockDim.x + threadIdx.x, slot = thread / k,
            own = thread % k;
  float* inverse_totals = weights + p.pass_slots * k * pitch;
  int* choices = reinterpret_cast<int*>(inverse_totals + p.pass_slots * k);
  release_next_kernel();
  wait_for_previous_kernel();
  const float temperature = __ldcg(p.temperatures + blockIdx.x);
  const bool greedy = __ldcg(reinterpret_cast<const u8*>(p.greedy_mask) + blockIdx.x);

  for (int first = 0, previous = 0; first < p.slots; first += p.pass_slots) {
    const int slots = min(p.pass_slots, p.slots - first), rows = slots * k;
    const i64 first_slot = i64(blockIdx.x) * p.slots + first;
    const float uniform = thread < rows ? __ldcg(p.uniforms + first_slot + slot) : 0.0f;
    const i64 id = thread < rows ? __ldcg(p.candidate_ids + first_slot * k + thread) : 0;
    constexpr int kLoads = 8;
    for (int row = threadIdx.y; row < rows && threadIdx.x < k; row += kLoads * blockDim.y) {
      float scores[kLoads];
      const i64 base = first_slot * k * k;
      load_floats(scores, p.scores, p.scores_type,
                  [&](int i) { return base + (min(row + i * int(blockDim.y), rows - 1) * k + threadIdx.x); });
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        if (row + i * blockDim.y < rows) weights[(row + i * blockDim.y) * pitch + threadIdx.x] = scores[i];
      }
    }
    __syncthreads();  // the scores are in place
    if (thread < rows) {
      choices[thread] = draw(weights + thread * pitch, k, may_sample(temperature, greedy), __frcp_rn(temperature),
                             uniform, inverse_totals[thread]);
    }
    __syncthreads();  // every row is decided
    if (thread >= p.pass_slots * k && first + p.pass_slots >= p.slots) return;
    int row = 0;
    for (int step = 0; step < slots; ++step) {
      if (step == slot) row = step * k + previous;
      previous = choices[step * k + previous];
    }
    if (thread < rows) {
      const float inverse_total = inverse_totals[row];
      p.q[first_slot * k + thread] =
          inverse_total > 0.0f ? weights[row * pitch + own] * inverse_total : own == choices[row];
      if (own == choices[row]) p.tokens[first_slot + slot] = id;
    }
    if (first + p.pass_slots < p.slots) __syncthreads();  // before the next pass overwrites them
  }
}
