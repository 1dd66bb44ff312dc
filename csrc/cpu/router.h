// `fused_router` for a few tokens, without a norm or groups of experts. _cpu/routing.py defines the choice.
#pragma once

#include <algorithm>
#include <numeric>
#include <vector>

#include "floats.h"

// As in _cpu/calls.py.
struct RouterCall {
  Tensor ids, weights, logits, x, matrix, bias, correction, expert_scales;
  i64 tokens, experts, columns, top_k, is_softmax, renormalizes;
  double scale;
};

namespace {

std::vector<float> scores_of(const RouterCall& call, std::vector<float> scores) {
  const float largest = *std::max_element(scores.begin(), scores.end());
  for (float& score : scores) score = call.is_softmax ? std::exp(score - largest) : 1.0f / (1.0f + std::exp(-score));
  const float total = call.is_softmax ? std::accumulate(scores.begin(), scores.end(), 0.0) : 1.0f;
  for (float& score : scores) score /= total;
  return scores;
}

void route_token(const RouterCall& call, i64 token) {
  std::vector<float> logits(call.experts), x(call.columns);
  call.x.read(token * call.columns, call.columns, x.data());
  for (i64 expert = 0, at = token * call.experts; expert < call.experts; ++expert, ++at) {
    call.logits.set(at, call.matrix.dot(expert * call.columns, call.columns, x.data()) + call.bias.or_zero(expert));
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
    call.ids.set_integer(at, order[slot]);
    const float weight = scores[order[slot]] / (call.renormalizes ? total + 1e-20f : 1.0f) * float(call.scale);
    call.weights.set(at, call.expert_scales.data ? weight * call.expert_scales[order[slot]] : weight);
  }
}

}  // namespace
