// Router logits to expert ids and routing weights. One warp takes one token.
//
// Experts are chosen on integer sort keys, and a chosen expert's key becomes 0, below every real
// one. So the ids are distinct and in range whatever the logits hold.
#include "common/numbers.cuh"

struct Params {
  const void* logits;
  const void* correction_bias;  // or null
  int* ids;
  float* weights;
  FloatType logits_type, bias_type;
  int tokens, experts, top_k;
  int sigmoid, renormalize;
  int groups, kept_groups;
  float scale;
};

// The first index of the largest key, which is then cleared. A lane touches only its own keys.
TM_DEVICE int take_best(u32* keys, int count) {
  u32 best = 0;
  int where = 0;
  for (int i = lane_id(); i < count; i += 32) {
    if (keys[i] > best) best = keys[i], where = i;
  }
  const u32 top = __reduce_max_sync(kAllLanes, best);
  where = __reduce_min_sync(kAllLanes, best == top ? where : count);
  if (where % 32 == lane_id()) keys[where] = 0;
  return where;
}

// Rates each group by its two best scores, and clears the keys outside the best groups.
TM_DEVICE void keep_best_groups(const Params& p, u32* keys, u32* group_keys) {
  const int size = p.experts / p.groups;
  __syncwarp();
  for (int group = lane_id(); group < p.groups; group += 32) {
    u32 first = 0, second = 0;
    for (int i = 0; i < size; ++i) {
      const u32 key = keys[group * size + (i + group) % size];  // staggered against bank conflicts
      second = max(second, min(first, key));
      first = max(first, key);
    }
    group_keys[group] = sort_key(from_sort_key(first) + (size > 1 ? from_sort_key(second) : 0.0f));
  }
  for (int i = 0; i < p.kept_groups; ++i) take_best(group_keys, p.groups);
  __syncwarp();
  for (int expert = lane_id(); expert < p.experts; expert += 32) {
    if (group_keys[expert / size]) keys[expert] = 0;
  }
}

extern "C" __global__ void __launch_bounds__(128) topk_route(const __grid_constant__ Params p) {
  extern __shared__ u32 memory[];
  u32* keys = memory + threadIdx.y * (2 * p.experts + p.groups + p.top_k);
  float* scores = reinterpret_cast<float*>(keys + p.experts);
  u32* group_keys = keys + 2 * p.experts;
  u32* chosen = group_keys + p.groups;
  const int lane = lane_id();
  const i64 token = blockIdx.x * blockDim.y + threadIdx.y;
  follow_previous_kernel();
  if (token >= p.tokens) return;

  u32 top = 0;
#pragma unroll 4
  for (int expert = lane; expert < p.experts; expert += 32) {
    float score = load_float(p.logits, token * p.experts + expert, p.logits_type);
    const float bias = load_float(p.correction_bias, expert, p.bias_type);
    if (p.sigmoid) score = 1.0f / (1.0f + expf(-score));
    scores[expert] = score;
    top = max(top, keys[expert] = sort_key(score + bias));
  }
  float total = 0.0f;
  if (!p.sigmoid) {
    const float largest = from_sort_key(__reduce_max_sync(kAllLanes, top));
    for (int expert = lane; expert < p.experts; expert += 32) total += scores[expert] = expf(scores[expert] - largest);
  }
  if (p.kept_groups < p.groups) keep_best_groups(p, keys, group_keys);

  for (int slot = 0; slot < p.top_k; ++slot) {
    const int expert = take_best(keys, p.experts);
    if (slot % 32 == lane) chosen[slot] = expert;
  }
  __syncwarp();  // a lane now reads scores that others wrote
  if (p.renormalize) {
    total = 0.0f;
    for (int slot = lane; slot < p.top_k; slot += 32) total += scores[chosen[slot]];
  }
  total = p.sigmoid && !p.renormalize ? 1.0f : warp_sum(total) + 1e-20f;
  for (int slot = lane; slot < p.top_k; slot += 32) {
    p.ids[token * p.top_k + slot] = chosen[slot];
    p.weights[token * p.top_k + slot] = scores[chosen[slot]] / total * p.scale;
  }
}
