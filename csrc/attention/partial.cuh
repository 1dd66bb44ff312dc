// Attention over a part of the keys, and how parts add up.
#pragma once

#include "common/half.cuh"

constexpr float kNoScore = -1e30f;  // finite, so that a part without keys has weight 0 and not NaN

// Four columns of one head's output. Scores are in base 2, and weights are relative to the top score.
struct Partial {
  float top = kNoScore, total = 0.0f;
  float4 sums = {};

  TM_DEVICE void add(const Partial& other) {
    const float new_top = fmaxf(top, other.top), a = fast_exp2(top - new_top), b = fast_exp2(other.top - new_top);
    top = new_top, total = total * a + other.total * b;
    sums = {sums.x * a + other.sums.x * b, sums.y * a + other.sums.y * b, sums.z * a + other.sums.z * b,
            sums.w * a + other.sums.w * b};
  }

  // Unlike a row of `add`s, this has no chain of exponentials.
  template <int kCount>
  TM_DEVICE static Partial sum_of(const Partial (&parts)[kCount]) {
    Partial whole;
#pragma unroll
    for (int i = 0; i < kCount; ++i) whole.top = fmaxf(whole.top, parts[i].top);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const float weight = fast_exp2(parts[i].top - whole.top);
      whole.total = fmaf(parts[i].total, weight, whole.total);
#pragma unroll
      for (int j = 0; j < 4; ++j) (&whole.sums.x)[j] = fmaf((&parts[i].sums.x)[j], weight, (&whole.sums.x)[j]);
    }
    return whole;
  }
};

// A row is one head of one token: (request * tokens + token) * heads + head.
struct Results {
  u16* out;
  float4* split_sums;   // [rows, splits, width / 4], if there are several splits
  float2* split_stats;  // [rows, splits]: top and total
  const void* sinks;    // [heads], or null: a score that takes its share of the weight and has no value
  FloatType sinks_type;
  int splits;

  TM_DEVICE float load_sink(int head) const {
    return sinks ? load_float(sinks, head, sinks_type) * kLog2E : -infinity();
  }

  TM_DEVICE void prefetch_sink(int head) const {
    if (sinks) prefetch_line(static_cast<const u16*>(sinks) + (head << (sinks_type == FloatType::float32)));
  }

  template <typename H>
  TM_DEVICE void finish(i64 quad, Partial whole, float sink) const {
    whole.add({sink, 1.0f, {}});
    const float inverse = fast_reciprocal(whole.total);
    reinterpret_cast<uint2*>(out)[quad] = {H::to_pair(whole.sums.x * inverse, whole.sums.y * inverse),
                                           H::to_pair(whole.sums.z * inverse, whole.sums.w * inverse)};
  }
};
