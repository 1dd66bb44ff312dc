// A walk through a lattice of candidates. One block takes one request.
//
// Every (slot, previous candidate) row is decided at once, a thread each, so the walk itself only
// follows indices. Slots go in passes of as many as fit a block.
#include "sampling/choosing.cuh"

struct Params {
  const i64* candidate_ids;
  const void* scores;
  const float* uniforms;
  const float* temperatures;
  const u8* greedy_mask;
  i64* tokens;
  float* q;
  FloatType scores_type;
  int slots, k, pass_slots;
};

// A row is padded with minus infinity to whole quads.
TM_DEVICE int first_best(const float4* row, int quads, float& best) {
  best = -infinity();
  int quad = 0;
#pragma unroll 4
  for (int i = 0; i < quads; ++i) {
    const float top = larger(larger(row[i].x, row[i].y), larger(row[i].z, row[i].w));
    if (!(top <= best) && best == best) quad = i;
    best = larger(best, top);
  }
  const float4 v = row[quad];
  const auto is_best = [&](float value) { return value == best || value != value; };
  return 4 * quad + (is_best(v.x) ? 0 : is_best(v.y) ? 1 : is_best(v.z) ? 2 : 3);
}

// Returns the drawn candidate, and leaves weights in `row` that `inverse_total` makes probabilities; 0 for one-hot.
TM_DEVICE int draw(float4* row, int quads, bool sampled, float inverse_temperature, float uniform,
                   float& inverse_total) {
  float best;
  int choice = first_best(row, quads, best);
  inverse_total = 0.0f;
  if (!sampled || !is_finite(best)) return choice;
  float total = 0.0f;
#pragma unroll 4
  for (int i = 0; i < quads; ++i) {
    float values[4] = {row[i].x, row[i].y, row[i].z, row[i].w};
#pragma unroll
    for (int j = 0; j < 4; ++j) total += values[j] = weight_of(values[j], best, inverse_temperature);
    row[i] = {values[0], values[1], values[2], values[3]};
  }
  inverse_total = __frcp_rn(total);
  const float target = pick_target(uniform, total);
  float sum = 0.0f;
#pragma unroll 4
  for (int i = 0; i < quads; ++i) {
    const float values[4] = {row[i].x, row[i].y, row[i].z, row[i].w};
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      if (values[j] > 0.0f && sum <= target) choice = 4 * i + j;  // the last positive weight that starts by the target
      sum += values[j];
    }
  }
  return choice;
}

// Block (quads of a row rounded up to a power of two, rows).
extern "C" __global__ void __launch_bounds__(1024, 1) selector_walk(const __grid_constant__ Params p) {
  extern __shared__ float4 weights[];
  const int k = p.k, quads = ceil_div(k, 4), pitch = quads | 1;
  const int thread = threadIdx.y * blockDim.x + threadIdx.x, slot = thread / k, own = thread % k;
  float* inverse_totals = reinterpret_cast<float*>(weights + p.pass_slots * k * pitch);
  int* choices = reinterpret_cast<int*>(inverse_totals + p.pass_slots * k);
  const bool whole_quads =
      p.scores_type == FloatType::float32 && k % 4 == 0 && reinterpret_cast<u64>(p.scores) % 16 == 0;
  // A warp loads the rows that it decides, so it starts while other warps' are still on their way.
  const int first_row = thread / 32 * 32 + thread % 32 / blockDim.x, row_step = 32 / blockDim.x;
  release_next_kernel();
  wait_for_previous_kernel();
  const float temperature = __ldcg(p.temperatures + blockIdx.x);
  const bool greedy = __ldcg(p.greedy_mask + blockIdx.x);

  for (int first = 0, previous = 0; first < p.slots; first += p.pass_slots) {
    const int slots = min(p.pass_slots, p.slots - first), rows = slots * k;
    const i64 first_slot = i64(blockIdx.x) * p.slots + first, first_score = first_slot * k * k + 4 * threadIdx.x;
    const float uniform = thread < rows ? __ldcg(p.uniforms + first_slot + slot) : 0.0f;
    const i64 id = thread < rows ? __ldcg(p.candidate_ids + first_slot * k + thread) : 0;
    const int end_row = min(rows, thread / 32 * 32 + 32);
    if (whole_quads && threadIdx.x < quads) {
      const float* scores = static_cast<const float*>(p.scores) + first_score;
#pragma unroll 1
      for (int row = first_row; row < end_row; row += row_step)
        copy_16(weights + row * pitch + threadIdx.x, scores + row * k);
      commit_copies();
      wait_for_copies<0>();
    } else if (threadIdx.x < quads) {
      const int left = k - 4 * threadIdx.x;
      for (int row = first_row; row < end_row; row += row_step) {
        float v[4];
        load_floats(v, p.scores, p.scores_type, [&](int i) { return first_score + (row * k + min(i, left - 1)); });
        const auto padded = [&](int i) { return i < left ? v[i] : -infinity(); };
        weights[row * pitch + threadIdx.x] = {v[0], padded(1), padded(2), padded(3)};
      }
    }
    __syncwarp();  // its scores are in place
    if (thread < rows) {
      choices[thread] = draw(weights + thread * pitch, quads, may_sample(temperature, greedy), __frcp_rn(temperature),
                             uniform, inverse_totals[thread]);
    }
    __syncthreads();  // every row is decided
    const bool last_pass = first + p.pass_slots >= p.slots;
    if (thread >= rows && last_pass) return;
    int row = 0;
    for (int step = 0; step < slots; ++step) {
      if (step == slot) row = step * k + previous;
      previous = choices[step * k + previous];
    }
    if (thread < rows) {
      const float inverse_total = inverse_totals[row], weight = (&weights[row * pitch].x)[own];
      p.q[first_slot * k + thread] = inverse_total > 0.0f ? weight * inverse_total : own == choices[row];
      if (own == choices[row]) p.tokens[first_slot + slot] = id;
    }
    if (!last_pass) __syncthreads();  // before the next pass overwrites them
  }
}
