// `fused_router` for a few tokens, without a norm or groups of experts. _cpu/routing.py defines the choice.
#include <algorithm>
#include <numeric>
#include <vector>

#include "floats.h"

// As in _cpu/calls.py.
struct RouterCall {
  Tensor ids, weights, logits, x, matrix, bias, correction;
  i64 tokens, experts, columns, top_k, is_softmax, renormalizes;
  double scale;
};

namespace {

float dot(const Tensor& matrix, i64 first, const float* x, i64 columns) {
  Floats sums = {};
  i64 i = 0;
  for (; matrix.type != Tensor::float16 && i + kLanes <= columns; i += kLanes) {
    const Floats row = matrix.type == Tensor::float32
                           ? load<Floats>(static_cast<const float*>(matrix.data) + first + i)
                           : Floats(widen(load<Shorts>(static_cast<const u16*>(matrix.data) + first + i)) << 16);
    sums += row * load<Floats>(x + i);
  }
  float sum = sum_lanes(sums);
  for (; i < columns; ++i) sum += matrix[first + i] * x[i];
  return sum;
}

std::vector<float> scores_of(const RouterCall& call, std::vector<float> scores) {
  const float largest = *std::max_element(scores.begin(), scores.end());
  for (float& score : scores) score = call.is_softmax ? std::exp(score - largest) : 1.0f / (1.0f + std::exp(-score));
  const float total = call.is_softmax ? std::accumulate(scores.begin(), scores.end(), 0.0) : 1.0f;
  for (float& score : scores) score /= total;
  return scores;
}

void route_token(const RouterCall& call, i64 token) {
  std::vector<float> logits(call.experts);
  std::vector<float> x(call.columns);
  for (i64 i = 0; i < call.columns; ++i) x[i] = call.x[token * call.columns + i];
  for (i64 expert = 0, at = token * call.experts; expert < call.experts; ++expert, ++at) {
    call.logits.set(at, dot(call.matrix, expert * call.columns, x.data(), call.columns) + call.bias.or_zero(expert));
    logits[expert] = call.logits[at];  // the choice is made on the rounded ones
  }

  const std::vector<float> scores = scores_of(call, logits);
  const auto key = [&](i64 expert) {
    return call.is_softmax ? logits[expert] : scores[expert] + call.correction.or_zero(expert);
  };
  std::vector<i64> order(call.experts);
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](i64 a, i64 b) {  // NaN comes first, as in torch.sort
    return key(a) > key(b) || (std::isnan(key(a)) && !std::isnan(key(b)));
  });
  float total = 0.0f;
  for (i64 slot = 0; slot < call.top_k; ++slot) total += scores[order[slot]];
  for (i64 slot = 0, at = token * call.top_k; slot < call.top_k; ++slot, ++at) {
    if (call.ids.type == Tensor::int64) static_cast<i64*>(call.ids.data)[at] = order[slot];
    else static_cast<int*>(call.ids.data)[at] = order[slot];
    call.weights.set(at, scores[order[slot]] / (call.renormalizes ? total + 1e-20f : 1.0f) * float(call.scale));
  }
}

}  // namespace

extern "C" void route(const RouterCall* call) {
  for (i64 token = 0; token < call->tokens; ++token) route_token(*call, token);
}
