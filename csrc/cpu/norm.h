// The RMS norm of _cpu/decoder.py.
#pragma once

#include <vector>

#include "floats.h"

// As in _cpu/calls.py.
struct NormCall {
  Tensor out, x, weight;
  i64 tokens, columns;
  double eps;
};

namespace {

float inverse_rms(const Tensor& x, i64 first, i64 count, float eps) {
  std::vector<float> values(count);
  x.read(first, count, values.data());
  return 1.0f / std::sqrt(dot(values.data(), values.data(), count) / count + eps);
}

void normalize_token(const NormCall& call, i64 token) {
  const i64 first = token * call.columns;
  const float inverse = inverse_rms(call.x, first, call.columns, call.eps);
  std::vector<float> values(call.columns), gains(call.columns);
  call.x.read(first, call.columns, values.data());
  call.weight.read(0, call.columns, gains.data());
  for (i64 i = 0; i < call.columns; ++i) values[i] = values[i] * inverse * gains[i];
  call.out.write(first, call.columns, values.data());
}

}  // namespace
