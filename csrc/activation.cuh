// What happens to the float32 sums of a product before they are stored.
#pragma once

#include "pair.cuh"

enum class Activation { none, relu2, silu, gelu, gelu_tanh, swiglu_clamp, swiglu_oai };

constexpr Activation kActivation = Activation::TM_ACTIVATION;
constexpr bool kGated = kActivation != Activation::none && kActivation != Activation::relu2;

// Unlike fminf and fmaxf, these keep a NaN, as torch.clamp does.
TM_DEVICE float at_most(float value, float limit) { return value > limit ? limit : value; }
TM_DEVICE float at_least(float value, float limit) { return value < limit ? limit : value; }

TM_DEVICE float fast_exp2(float value) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

TM_DEVICE float times_sigmoid(float value, float argument) {
  return value * fast_reciprocal(1.0f + fast_exp2(argument * -1.44269504f));
}

// Abramowitz and Stegun's formula 26.2.19, good to 1e-6 in float32. With erff the widest tile spills.
TM_DEVICE float normal_cdf(float value) {
  const float x = fabsf(value), high = 3.80036e-5f + x * (4.88906e-5f + x * 5.383e-6f);
  float tail = fast_reciprocal(1.0f + x * (0.049867347f + x * (0.0211410061f + x * (0.0032776263f + x * high))));
#pragma unroll
  for (int i = 0; i < 4; ++i) tail *= tail;
  return value < 0.0f ? 0.5f * tail : 1.0f - 0.5f * tail;
}

struct Output {
  u16* data;  // contiguous rows of `width`
  int width;
  float alpha, limit;

  TM_DEVICE float gate(float gate, float up) const {
    if (kActivation == Activation::swiglu_clamp || kActivation == Activation::swiglu_oai) {
      gate = at_most(gate, limit);
      up = at_least(at_most(up, limit), -limit);
    }
    switch (kActivation) {
      case Activation::gelu: return gate * normal_cdf(gate) * up;
      case Activation::gelu_tanh: return times_sigmoid(gate, gate * (1.59576912f + 0.07135481f * gate * gate)) * up;
      case Activation::swiglu_oai: return times_sigmoid(gate, alpha * gate) * (up + 1.0f);
      default: return times_sigmoid(gate, gate) * up;
    }
  }

  TM_DEVICE static float ungated(float value) {
    return kActivation == Activation::relu2 ? at_least(value, 0.0f) * at_least(value, 0.0f) : value;
  }

  // Where the results of weight row `row` and its neighbours go, in output row 0.
  TM_DEVICE u16* column(int row) const { return data + (kGated ? row / 2 : row); }

  // Of two neighbouring weight rows: one result, in the low half, if they are a gate and its up row.
  TM_DEVICE Pair results_2(float a, float b) const {
    return kGated ? to_pair(gate(a, b), 0.0f) : to_pair(ungated(a), ungated(b));
  }

  TM_DEVICE void store_2(u16* target, float a, float b) const {
    if (kGated) *target = results_2(a, b);
    else *reinterpret_cast<Pair*>(target) = results_2(a, b);
  }

  // The halves of `places` say where in the output row the results go.
  TM_DEVICE void scatter_2(u16* row, u32 places, float a, float b) const {
    const Pair results = results_2(a, b);
    row[min(places & 0xffff, width - 1)] = results;
    if (!kGated) row[min(places >> 16, width - 1)] = results >> 16;
  }

  TM_DEVICE void store_4(u16* target, const float (&v)[4], bool live) const {
    if (kGated) {
      const Pair result = to_pair(gate(v[0], v[1]), gate(v[2], v[3]));
      if (live) *reinterpret_cast<Pair*>(target) = result;
    } else {
      const uint2 result = {to_pair(ungated(v[0]), ungated(v[1])), to_pair(ungated(v[2]), ungated(v[3]))};
      if (live) *reinterpret_cast<uint2*>(target) = result;
    }
  }
};
