// One token's logits to its experts and routing weights, by one warp.
//
// Experts are chosen on integer sort keys, and a chosen expert's key becomes 0, below every real
// one. So the ids are distinct and in range whatever the logits hold.
#pragma once

#include "common/numbers.cuh"

struct Rule {
  int experts, top_k;
  int sigmoid, renormalize;
  int groups, kept_groups;

  __host__ __device__ constexpr int warp_words() const { return 2 * experts + groups + top_k; }
};

struct Choices {
  int* ids;
  float* weights;
  int ids_are_64_bit;
  float scale;
  const void* expert_scales;  // or null
  FloatType expert_scales_type;

  TM_DEVICE void store(i64 route, int expert, float share) const {
    if (ids_are_64_bit) reinterpret_cast<i64*>(ids)[route] = expert;
    else ids[route] = expert;
    float weight = share * scale;
    if (expert_scales) weight *= load_float(expert_scales, expert, expert_scales_type);
    weights[route] = weight;
  }
};

// The first index of the largest key, which is then cleared. A lane touches only its own keys.
TM_DEVICE int take_best(u32* keys, int count) {
  u32 best = 0;
  int where = 0;
#pragma unroll 4
  for (int first = 0; first < count; first += 32) {
    const int i = first + lane_id();
    const u32 key = i < count ? keys[i] : 0;
    if (key > best) best = key, where = i;
  }
  const u32 top = __reduce_max_sync(kAllLanes, best);
  where = __reduce_min_sync(kAllLanes, best == top ? where : count);
  if (where % 32 == lane_id()) keys[where] = 0;
  return where;
}

// Rates each group by its two best scores, and clears the keys outside the best groups.
TM_DEVICE void keep_best_groups(const Rule& rule, u32* keys, u32* group_keys) {
  const int size = rule.experts / rule.groups;
  __syncwarp();
  for (int group = lane_id(); group < rule.groups; group += 32) {
    u32 first = 0, second = 0;
    for (int i = 0; i < size; ++i) {
      const u32 key = keys[group * size + (i + group) % size];  // staggered against bank conflicts
      second = max(second, min(first, key));
      first = max(first, key);
    }
    group_keys[group] = sort_key(from_sort_key(first) + (size > 1 ? from_sort_key(second) : 0.0f));
  }
  for (int i = 0; i < rule.kept_groups; ++i) take_best(group_keys, rule.groups);
  __syncwarp();
  for (int expert = lane_id(); expert < rule.experts; expert += 32) {
    if (group_keys[expert / size]) keys[expert] = 0;
  }
}

// `load(expert)` gives its logit and its correction bias. `keys` is shared memory of rule.warp_words().
template <typename Load>
TM_DEVICE void choose_experts(const Rule& rule, const Choices& out, i64 token, u32* keys, Load load) {
  float* scores = reinterpret_cast<float*>(keys + rule.experts);
  u32* group_keys = keys + 2 * rule.experts;
  u32* chosen = group_keys + rule.groups;
  const int lane = lane_id();

  u32 top = 0;
#pragma unroll 4
  for (int first = 0; first < rule.experts; first += 32) {
    const int expert = first + lane;
    if (expert >= rule.experts) break;
    auto [score, bias] = load(expert);
    if (rule.sigmoid) score = 1.0f / (1.0f + expf(-score));
    scores[expert] = score;
    top = max(top, keys[expert] = sort_key(score + bias));
  }
  float total = 0.0f;
  if (!rule.sigmoid) {
    const float largest = from_sort_key(__reduce_max_sync(kAllLanes, top));
#pragma unroll 4
    for (int first = 0; first < rule.experts; first += 32) {
      if (first + lane < rule.experts) total += scores[first + lane] = expf(scores[first + lane] - largest);
    }
  }
  if (rule.kept_groups < rule.groups) keep_best_groups(rule, keys, group_keys);

#pragma unroll 1
  for (int slot = 0; slot < rule.top_k; ++slot) {
    const int expert = take_best(keys, rule.experts);
    if (slot % 32 == lane) chosen[slot] = expert;
  }
  __syncwarp();  // a lane now reads scores that others wrote
  if (rule.renormalize) {
    total = 0.0f;
    for (int slot = lane; slot < rule.top_k; slot += 32) total += scores[chosen[slot]];
  }
  total = rule.sigmoid && !rule.renormalize ? 1.0f : warp_sum(total) + 1e-20f;
  for (int slot = lane; slot < rule.top_k; slot += 32)
    out.store(token * rule.top_k + slot, chosen[slot], scores[chosen[slot]] / total);
}
