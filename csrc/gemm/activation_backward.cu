// The step between the two transposed products of an expert layer's backward pass. A warp takes one route.
//
// In:  `products`, the first product without gain or bias, with gate and up in turn;
//      `inner`, the output's gradient through the second product, without gain.
// Out: in `of_products`, which may be `products`, their gradient; in `of_gains` that of the route's weight; and on
//      request, in `inner`, the activations times the gain that follows them.
#include "gemm/epilogue.cuh"
#include "routing/routing.cuh"
#include "settings.cuh"

using E = Epilogue<settings::Epilogue>;
using H = E::H;

struct Params {
  Routing routing;
  const int* positions;   // by route
  const uint4* products;  // by position
  uint4* of_products;
  Output inner;       // by position
  const u16* of_out;  // by token
  i64 of_out_stride;
  const void* first_bias;  // [experts, rows] with the gate's first, or null
  const void* second_bias;
  float* of_gains;  // by route
  FloatType first_bias_type, second_bias_type;
  int hidden;
  int keeps_activations;
};

constexpr int kParts = E::kGated ? 2 : 1;  // products for each activation

// A function's value, and its slope.
struct Sloped {
  float value, slope;
};

// gate * sigmoid(argument), where the argument has that slope.
TM_DEVICE Sloped sigmoid_gate(float gate, float argument, float argument_slope) {
  const float sigmoid = times_sigmoid(1.0f, argument);
  return {gate * sigmoid, sigmoid + gate * sigmoid * (1.0f - sigmoid) * argument_slope};
}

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

// The limit is infinite for the activations that have none.
TM_DEVICE Sloped up_factor(const Output& settings, float up) {
  if (!E::kGated) return {1.0f, 0.0f};
  const float held = at_least(at_most(up, settings.limit), -settings.limit);
  return {E::kActivation == Activation::swiglu_oai ? held + 1.0f : held, fabsf(up) > settings.limit ? 0.0f : 1.0f};
}

// A lane's share of the output's gradient times the second bias.
TM_DEVICE float through_second_bias(const Params& p, int token, int expert) {
  float sum = 0.0f;
  for (int column = 8 * lane_id(); column < p.hidden; column += 8 * 32) {
    const Eight<H> of_out(__ldcg(reinterpret_cast<const uint4*>(p.of_out + token * p.of_out_stride + column)));
    float biases[8];
    load_floats(biases, p.second_bias, p.second_bias_type, [&](int i) { return i64(expert) * p.hidden + column + i; });
#pragma unroll
    for (int i = 0; i < 8; ++i) sum = fmaf(of_out.values[i], biases[i], sum);
  }
  return sum;
}

extern "C" __global__ void __launch_bounds__(128) activation_backward(const __grid_constant__ Params p) {
  follow_previous_kernel();
  const int route = blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32, width = p.inner.width;
  if (route >= p.routing.routes) return;
  const int position = __ldcg(p.positions + route), expert = p.routing.expert_of(route);
  const float gain = p.routing.gain_of(route);
  const float gain_before = E::kGain == Gain::input ? gain : 1.0f, gain_after = E::kGain == Gain::input ? 1.0f : gain;

  float of_gain = 0.0f;
  for (int column = 8 * lane_id(); position >= 0 && column < width; column += 8 * 32) {
    const i64 chunk = (i64(position) * width + column) / 8;
    uint4* inner = reinterpret_cast<uint4*>(p.inner.data) + chunk;
    const uint4* products = p.products + kParts * chunk;
    const Eight<H> of_activation(__ldcg(inner));
    Eight<H> parts[2] = {Eight<H>(__ldcg(products)), Eight<H>(__ldcg(products + kParts - 1))};
    float biases[8 * kParts], activations[8];
    load_floats(biases, p.first_bias, p.first_bias_type,
                [&](int i) { return (i64(expert) * kParts + i % kParts) * width + column + i / kParts; });
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int at = kParts * i, last = at + kParts - 1;
      float &gate = parts[at / 8].values[at % 8], &up = parts[last / 8].values[last % 8];
      const Sloped first = gate_factor(p.inner, fmaf(gate, gain_before, biases[at]));
      const Sloped second = up_factor(p.inner, fmaf(up, gain_before, biases[last]));
      const float incoming = of_activation.values[i], activation = first.value * second.value;
      const float of_gate = incoming * first.slope * second.value, of_up = incoming * first.value * second.slope;
      of_gain += E::kGain == Gain::input ? of_gate * gate + of_up * up : incoming * activation;
      activations[i] = gain_after * activation;
      gate = gain * of_gate;
      if (E::kGated) up = gain * of_up;
    }
#pragma unroll
    for (int part = 0; part < kParts; ++part) p.of_products[kParts * chunk + part] = Eight<H>::pack(parts[part].values);
    if (p.keeps_activations) *inner = Eight<H>::pack(activations);
  }
  if (E::kGain == Gain::output && p.second_bias && position >= 0)
    of_gain += through_second_bias(p, route / p.routing.top_k, expert);
  of_gain = warp_sum(of_gain);
  if (lane_id() == 0) p.of_gains[route] = of_gain;
}
