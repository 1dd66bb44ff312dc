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
Floats at_most(Floats values, float limit) { return values > limit ? Floats{} + limit : values; }

Floats times_sigmoid(Floats values, Floats arguments) { return values / (1.0f + exp_of(-arguments)); }

Floats gelu(Floats values) {
  for (int i = 0; i < kLanes; ++i) values[i] *= 0.5f * (1.0f + std::erf(values[i] * 0.70710678f));
  return values;
}

TM_INLINE Floats activate(const ExpertsCall& call, Floats gate, Floats up) {
  const float limit = call.limit;
  const Floats held = at_most(gate, limit);
  up = -at_most(-at_most(up, limit), limit);
  switch (call.activation) {
    case Activation::relu2: return gate < 0.0f ? Floats{} : gate * gate;
    case Activation::gelu: return gelu(gate) * up;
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

// products [rows] -> inner [width], for one route. It overwrites the products.
void activate_route(const ExpertsCall& call, float* products, i64 rows, i64 route, i64 expert, float* inner,
                    i64 width) {
  if (call.gains_on_input) {
    const float gain = call.gains[route];
    for (i64 row = 0; row < rows; ++row) products[row] *= gain;
  }
  call.first_bias.add_to(expert * rows, rows, products);
  const float* ups = products + rows - width;
  i64 i = 0;
  for (; i + kLanes <= width; i += kLanes)
    store(inner + i, activate(call, floats_at(products + i), floats_at(ups + i)));
  for (; i < width; ++i) inner[i] = activate(call, Floats{} + products[i], Floats{} + ups[i])[0];
}

// One token's routes, in the order of its slots. It overwrites them.
void sum_routes(const ExpertsCall& call, float* routes, const i64* experts, i64 token, i64 hidden) {
  std::vector<float> sums(hidden);
  for (i64 route = token * call.top_k; route < (token + 1) * call.top_k; ++route) {
    if (experts[route] < 0) continue;
    const float gain = call.gains_on_input ? 1.0f : call.gains[route];
    float* own = routes + route % call.top_k * hidden;
    call.second_bias.add_to(experts[route] * hidden, hidden, own);
    for (i64 i = 0; i < hidden; ++i) sums[i] += own[i] * gain;
  }
  call.residual.add_to(token * hidden, hidden, sums.data());
  call.out.write(token * hidden, hidden, sums.data());
}

}  // namespace
