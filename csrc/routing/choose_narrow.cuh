// choose.cuh for the usual rule, in a third of the time: a renormalized softmax over 16-bit logits, without groups.
//
// Such a logit leaves the low bits of its sort key free for the expert. All keys then differ, so one reduction over the
// warp finds a slot's expert.
#pragma once

#include "routing/choose.cuh"

constexpr u32 kExpertBits = (1 << 13) - 1;

// A lane takes a slot, and holds up to 16 keys.
__host__ __device__ constexpr bool is_usual(Rule rule) {
  return rule.renormalize && !rule.sigmoid && rule.kept_groups == rule.groups && rule.top_k <= 32 &&
         rule.experts <= 512;
}

TM_DEVICE u32 key_of(float logit, int expert) { return (sort_key(logit) | kExpertBits) - expert; }

TM_DEVICE int expert_of(u32 key) { return ~key & kExpertBits; }

TM_DEVICE float logit_of(u32 key) { return from_sort_key(key >> 31 ? key & ~kExpertBits : key | kExpertBits); }

// Largest first, by Batcher's odd-even merges of sorted runs.
template <int kRun = 1, int kDistance = 1, int kCount>
TM_DEVICE void sort_keys(u32 (&keys)[kCount]) {
#pragma unroll
  for (int i = kDistance % kRun; i + kDistance < kCount; ++i) {
    if ((i - kDistance % kRun) / kDistance % 2 || i / (2 * kRun) != (i + kDistance) / (2 * kRun)) continue;
    const u32 smaller_key = min(keys[i], keys[i + kDistance]);
    keys[i] = max(keys[i], keys[i + kDistance]);
    keys[i + kDistance] = smaller_key;
  }
  if constexpr (kDistance > 1) sort_keys<kRun, kDistance / 2>(keys);
  else if constexpr (2 * kRun < kCount) sort_keys<2 * kRun, 2 * kRun>(keys);
}

struct TopKeys {
  u32 best, own;  // lane i owns slot i
};

template <int kTopK, int kLaneKeys>
TM_DEVICE TopKeys find_top_keys(u32 (&keys)[kLaneKeys]) {
  const int lane = lane_id();
  sort_keys(keys);
  u32 best, own = 0;
#pragma unroll
  for (int slot = 0; slot < kTopK; ++slot) {
    const u32 top = __reduce_max_sync(kAllLanes, keys[0]);
    const bool is_taken = keys[0] == top;
#pragma unroll
    for (int i = 0; i < kLaneKeys; ++i) keys[i] = !is_taken ? keys[i] : i + 1 < kLaneKeys ? keys[i + 1] : 0;
    if (slot == 0) best = top;
    if (slot == lane) own = top;
  }
  return {best, own};
}

template <int kTopK>
TM_DEVICE void store_top_keys(const Choices& out, i64 token, TopKeys keys) {
  const int lane = lane_id();
  const float score = lane < kTopK ? expf(logit_of(keys.own) - logit_of(keys.best)) : 0.0f;
  const float total = warp_sum<kTopK <= 8 ? 8 : 32>(score);
  if (lane < kTopK) out.store(token * kTopK + lane, expert_of(keys.own), score / total);
}

template <int kExperts, int kTopK>
TM_DEVICE void choose_from_narrow_logits(const Choices& out, i64 token, const float* logits) {
  constexpr int kLaneKeys = ceil_div(kExperts, 32);
  const int lane = lane_id();
  u32 keys[kLaneKeys];
#pragma unroll
  for (int i = 0; i < kLaneKeys; ++i)
    keys[i] = 32 * i + lane < kExperts ? key_of(logits[32 * i + lane], 32 * i + lane) : 0;
  store_top_keys<kTopK>(out, token, find_top_keys<kTopK>(keys));
}
