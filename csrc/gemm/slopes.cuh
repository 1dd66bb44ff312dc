// The backward step of an expert's activation, and of its route's gain.
#pragma once

#include "gemm/epilogue.cuh"

// An expert layer's first product as the backward pass takes it, by position.
struct FirstProduct {
  const u16* products;  // without gain or bias, with gate and up in turn
  u16* of_products;     // their gradient; it may be `products`
  const void* bias;     // [experts, rows] with the gate's first, or null
  FloatType bias_type;
};

// A function's value, and its slope.
struct Sloped {
  float value, slope;
};

// gate * sigmoid(argument), where the argument has that slope.
TM_DEVICE Sloped sigmoid_gate(float gate, float argument, float argument_slope) {
  const float sigmoid = times_sigmoid(1.0f, argument);
  return {gate * sigmoid, sigmoid + gate * sigmoid * (1.0f - sigmoid) * argument_slope};
}

template <typename E>
TM_DEVICE Sloped gate_factor(const Output& settings, float gate) {
  constexpr Activation kKind = E::kActivation;
  if (kKind == Activation::relu2) return {E::ungated(gate), 2.0f * at_least(gate, 0.0f)};
  if (kKind == Activation::gelu) {
    const float cdf = normal_cdf(gate);
    return {gate * cdf, cdf + gate * 0.39894228f * fast_exp2(gate * gate * (-0.5f * kLog2E))};
  }
  if (kKind == Activation::gelu_tanh) {
    const float cubic = kGeluCubic * gate * gate;
    return sigmoid_gate(gate, gate * (kGeluLinear + cubic), kGeluLinear + 3.0f * cubic);
  }
  if (kKind == Activation::silu) return sigmoid_gate(gate, gate, 1.0f);
  if (kKind == Activation::swiglu_step) {
    const Sloped silu = sigmoid_gate(gate, gate, 1.0f);
    return silu.value > settings.limit ? Sloped{settings.limit, 0.0f} : silu;
  }
  const float alpha = kKind == Activation::swiglu_oai ? settings.alpha : 1.0f, held = at_most(gate, settings.limit);
  const Sloped free = sigmoid_gate(held, alpha * held, alpha);
  return {free.value, gate > settings.limit ? 0.0f : free.slope};
}

template <typename E>
TM_DEVICE Sloped up_factor(const Output& settings, float up) {
  constexpr Activation kKind = E::kActivation;
  if (!E::kGated) return {1.0f, 0.0f};
  if (kKind == Activation::silu || kKind == Activation::gelu || kKind == Activation::gelu_tanh) return {up, 1.0f};
  const float held = at_least(at_most(up, settings.limit), -settings.limit);
  return {kKind == Activation::swiglu_oai ? held + 1.0f : held, fabsf(up) > settings.limit ? 0.0f : 1.0f};
}

// 16-bit floats that one instruction loads or stores.
template <typename H, int kCount>
struct alignas(2 * kCount) HalfRun {
  Pair pairs[kCount / 2];

  TM_DEVICE static HalfRun load(const u16* source) {
    if constexpr (kCount == 8) {
      const uint4 words = __ldcg(reinterpret_cast<const uint4*>(source));
      return {{words.x, words.y, words.z, words.w}};
    } else {
      const uint2 words = __ldcg(reinterpret_cast<const uint2*>(source));
      return {{words.x, words.y}};
    }
  }

  TM_DEVICE static HalfRun rounded(const float (&values)[kCount]) {
    HalfRun run;
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) run.pairs[i] = H::to_pair(values[2 * i], values[2 * i + 1]);
    return run;
  }

  TM_DEVICE float operator[](int i) const { return H::to_float(pairs[i / 2], i % 2); }

  TM_DEVICE void store(u16* target) const { *reinterpret_cast<HalfRun*>(target) = *this; }
};

// The step for four neighbouring activations of an expert.
template <typename E>
struct ActivationStep {
  static constexpr int kParts = E::kGated ? 2 : 1;  // products for each activation
  using Inner = HalfRun<typename E::H, 4>;
  using Products = HalfRun<typename E::H, 4 * kParts>;

  struct Results {
    Products of_products;
    Inner activations;  // times the gain that follows them
    float of_gain;      // their part of it
  };

  const Output& settings;
  float biases[4 * kParts];

  TM_DEVICE ActivationStep(const Output& settings, const FirstProduct& first, int expert, int column)
      : settings(settings) {
    load_floats(biases, first.bias, first.bias_type,
                [&](int i) { return (i64(expert) * kParts + i % kParts) * settings.width + column + i / kParts; });
  }

  // `inner` is the output's gradient through the second product, without gain.
  TM_DEVICE Results run(const Products& products, const Inner& inner, float gain) const {
    const float gain_before = E::kGain == Gain::input ? gain : 1.0f, gain_after = E::kGain == Gain::input ? 1.0f : gain;
    float of_products[4 * kParts], activations[4], of_gain = 0.0f;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int at = kParts * i, last = at + kParts - 1;
      const float gate = products[at], up = products[last];
      const Sloped first = gate_factor<E>(settings, fmaf(gate, gain_before, biases[at]));
      const Sloped second = up_factor<E>(settings, fmaf(up, gain_before, biases[last]));
      const float incoming = gain_after * inner[i], activation = first.value * second.value;
      const float of_gate = incoming * first.slope * second.value, of_up = incoming * first.value * second.slope;
      of_gain += E::kGain == Gain::input ? of_gate * gate + of_up * up : inner[i] * activation;
      activations[i] = gain_after * activation;
      of_products[at] = gain_before * of_gate;
      if (E::kGated) of_products[last] = gain_before * of_up;
    }
    return {Products::rounded(of_products), Inner::rounded(activations), of_gain};
  }
};
