// What happens to the float32 sums of a product before they are stored.
#pragma once

#include "common/half.cuh"

enum class Activation { none, relu2, silu, gelu, gelu_tanh, swiglu_clamp, swiglu_oai, swiglu_step };

// Where a route's weight goes: on the product's input, and so not on its bias, or on its output.
enum class Gain { none, input, output };

enum class Destination {
  rows,       // 16-bit floats
  scattered,  // the same, with the columns in the activation order of the next weights
  fp8,        // as quantize_tokens.cu writes
};

// Unlike fminf and fmaxf, these keep a NaN, as torch.clamp does.
TM_DEVICE float at_most(float value, float limit) { return value > limit ? limit : value; }
TM_DEVICE float at_least(float value, float limit) { return value < limit ? limit : value; }

TM_DEVICE float times_sigmoid(float value, float argument) { return value * sigmoid(argument); }

// The tanh form of GELU is x * sigmoid(kGeluLinear * x + kGeluCubic * x^3).
constexpr float kGeluLinear = 1.59576912f, kGeluCubic = 0.07135481f;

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
  float* scales;  // if it is FP8
};

// `Settings` is `EpilogueSettings` of _cuda/gemm/operands.py.
template <typename Settings>
struct Epilogue {
  static constexpr Activation kActivation = Settings::kActivation;
  static constexpr Gain kGain = Settings::kGain;
  static constexpr Destination kDestination = Settings::kDestination;
  static constexpr bool kGated = kActivation != Activation::none && kActivation != Activation::relu2;
  using H = Half<Settings::kDtype>;

  // One row's value before the activation. `factor` is the decoder's sum_factor.
  TM_DEVICE static float value(float sum, float factor, float bias, float gain) {
    if (kGain == Gain::input) return fmaf(sum, factor * gain, bias);
    return kGain == Gain::output ? fmaf(sum, factor, bias) * gain : fmaf(sum, factor, bias);
  }

  TM_DEVICE static float gated(const Output& output, float gate, float up) {
    if (kActivation == Activation::swiglu_clamp || kActivation == Activation::swiglu_oai) {
      gate = at_most(gate, output.limit);
      up = at_least(at_most(up, output.limit), -output.limit);
    }
    switch (kActivation) {
      case Activation::gelu: return gate * normal_cdf(gate) * up;
      case Activation::gelu_tanh: return times_sigmoid(gate, gate * (kGeluLinear + kGeluCubic * gate * gate)) * up;
      case Activation::swiglu_oai: return times_sigmoid(gate, output.alpha * gate) * (up + 1.0f);
      case Activation::swiglu_step:
        return at_most(times_sigmoid(gate, gate), output.limit) * at_least(at_most(up, output.limit), -output.limit);
      default: return times_sigmoid(gate, gate) * up;
    }
  }

  TM_DEVICE static float ungated(float value) {
    return kActivation == Activation::relu2 ? at_least(value, 0.0f) * at_least(value, 0.0f) : value;
  }

  // The output column of weight row `row`.
  TM_DEVICE static int column(int row) { return kGated ? row / 2 : row; }

  // Of two neighbouring weight rows: one result, in the low half, if they are a gate and its up row.
  TM_DEVICE static Pair results_2(const Output& output, float a, float b) {
    return kGated ? H::to_pair(gated(output, a, b), 0.0f) : H::to_pair(ungated(a), ungated(b));
  }

  TM_DEVICE static void store_2(const Output& output, u16* target, float a, float b) {
    if (kGated) *target = results_2(output, a, b);
    else *reinterpret_cast<Pair*>(target) = results_2(output, a, b);
  }

  // The halves of `places` say where in the output row the results go.
  TM_DEVICE static void scatter_2(const Output& output, u16* row, u32 places, float a, float b) {
    const Pair results = results_2(output, a, b);
    row[min(places & 0xffff, output.width - 1)] = results;
    if (!kGated) row[min(places >> 16, output.width - 1)] = results >> 16;
  }

  TM_DEVICE static void store_4(const Output& output, u16* target, const float (&v)[4], bool live) {
    if (kGated) {
      const Pair result = H::to_pair(gated(output, v[0], v[1]), gated(output, v[2], v[3]));
      if (live) *reinterpret_cast<Pair*>(target) = result;
    } else {
      const uint2 result = {H::to_pair(ungated(v[0]), ungated(v[1])), H::to_pair(ungated(v[2]), ungated(v[3]))};
      if (live) *reinterpret_cast<uint2*>(target) = result;
    }
  }
};
