// Whole ops for a few tokens, where a dozen of PyTorch's small operations would take longer than the products.
// _cpu/experts.py and _cpu/decoder.py define what they compute. The structs are those of _cpu/calls.py.
#pragma once

#include <vector>

#include "floats.h"
#include "slabs.h"

enum class Activation : i64 { silu, gelu, gelu_tanh, swiglu_clamp, swiglu_oai, swiglu_step, relu2 };

struct DenseCall {
  Tensor out, x, bias, residual;
  i64 tokens;
  double scale;
};

struct ExpertsCall {
  Tensor out, x, ids, gains, expert_map, first_bias, second_bias, residual;
  i64 tokens, top_k, global_experts, gains_on_input;
  Activation activation;
  double alpha, limit;
};

namespace {

// Unlike std::min, it keeps a NaN, as torch.clamp does.
float at_most(float value, float limit) { return value > limit ? limit : value; }

float times_sigmoid(float value, float argument) { return value / (1.0f + std::exp(-argument)); }

float activate(const ExpertsCall& call, float gate, float up) {
  const float limit = call.limit, held = at_most(gate, limit);
  up = -at_most(-at_most(up, limit), limit);
  switch (call.activation) {
    case Activation::relu2: return gate < 0.0f ? 0.0f : gate * gate;
    case Activation::gelu: return 0.5f * gate * (1.0f + std::erf(gate * 0.70710678f)) * up;
    case Activation::gelu_tanh: return times_sigmoid(gate, gate * (1.59576912f + 0.07135481f * gate * gate)) * up;
    case Activation::swiglu_oai: return times_sigmoid(held, float(call.alpha) * held) * (up + 1.0f);
    case Activation::swiglu_step: return at_most(times_sigmoid(gate, gate), limit) * up;
    default: return times_sigmoid(held, held) * up;
  }
}

std::vector<i64> local_experts(const ExpertsCall& call, i64 count) {
  std::vector<i64> experts(call.tokens * call.top_k);
  for (i64 route = 0; route < i64(experts.size()); ++route) {
    i64 expert = call.ids.integer(route);
    if (call.expert_map.data)
      expert = expert >= 0 && expert < call.global_experts ? call.expert_map.integer(expert) : -1;
    experts[route] = expert >= 0 && expert < count ? expert : -1;
  }
  return experts;
}

// products [rows] -> inner [width], for one route.
void activate_route(const ExpertsCall& call, const float* products, i64 rows, i64 route, i64 expert, float* inner,
                    i64 width) {
  const float gain = call.gains_on_input ? call.gains[route] : 1.0f;
  const auto value = [&](i64 row) { return products[row] * gain + call.first_bias.or_zero(expert * rows + row); };
  for (i64 i = 0; i < width; ++i) inner[i] = activate(call, value(i), value(rows - width + i));
}

// One token's routes, in the order of its slots.
void sum_routes(const ExpertsCall& call, const float* routes, const i64* experts, i64 token, i64 hidden) {
  std::vector<float> sums(hidden);
  for (i64 route = token * call.top_k; route < (token + 1) * call.top_k; ++route) {
    if (experts[route] < 0) continue;
    const float gain = call.gains_on_input ? 1.0f : call.gains[route];
    for (i64 i = 0; i < hidden; ++i)
      sums[i] +=
          (routes[route % call.top_k * hidden + i] + call.second_bias.or_zero(experts[route] * hidden + i)) * gain;
  }
  for (i64 i = 0, at = token * hidden; i < hidden; ++i, ++at) call.out.set(at, sums[i] + call.residual.or_zero(at));
}

}  // namespace
