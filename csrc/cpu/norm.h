// The RMS norm of _cpu/decoder.py, and the gated one of _cpu/recurrent.py.
#pragma once

#include <vector>

#include "floats.h"

// As in _cpu/calls.py.
struct NormCall {
  Tensor out, x, weight;
  i64 tokens, columns;
  double eps;
};

struct GatedNormCall {
  Tensor out, x, gate, weight;
  i64 rows, width, weight_rows, is_silu, gates_first;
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

void normalize_with_gate(const GatedNormCall& call) {
  std::vector<float> values(call.width), gates(call.width + kLanes), gains(call.width, 1.0f);
  for (i64 row = 0; row < call.rows; ++row) {
    call.x.read(row * call.width, call.width, values.data());
    call.gate.read(row * call.width, call.width, gates.data());
    for (i64 i = 0; i < call.width; i += kLanes) {
      const Floats gate = floats_at(&gates[i]);
      store(&gates[i], (call.is_silu ? gate : Floats{} + 1.0f) / (1.0f + exp_of(-gate)));
    }
    for (i64 i = 0; i < call.width && call.gates_first; ++i) values[i] *= gates[i];
    if (call.weight.data) {
      const float inverse = 1.0f / std::sqrt(dot(values.data(), values.data(), call.width) / call.width + call.eps);
      call.weight.read(row % call.weight_rows * call.width, call.width, gains.data());
      for (i64 i = 0; i < call.width; ++i) values[i] = values[i] * inverse * gains[i];
    }
    for (i64 i = 0; i < call.width && !call.gates_first; ++i) values[i] *= gates[i];
    call.out.write(row * call.width, call.width, values.data());
  }
}

}  // namespace
