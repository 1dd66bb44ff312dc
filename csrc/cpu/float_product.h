// A few tokens times a matrix of floats, such as a model's head.
#pragma once

#include <vector>

#include "floats.h"
#include "parallel.h"

// As in _cpu/calls.py.
struct FloatsCall {
  Tensor out, x, matrix, bias, residual;
  i64 tokens, rows, columns;
  double scale;
};

namespace {

void multiply_floats(const FloatsCall& call, int threads) {
  std::vector<float> x(call.tokens * call.columns);
  call.x.read(0, x.size(), x.data());
  parallel_for(call.rows, threads, [&](i64 row, i64) {
    for (i64 token = 0, at = row; token < call.tokens; ++token, at += call.rows) {
      const float sum = call.matrix.dot(row * call.columns, call.columns, &x[token * call.columns]);
      const float value = sum + call.bias.or_zero(row);
      call.out.set(at, call.residual.data ? call.residual[at] + float(call.scale) * value : value);
    }
  });
}

}  // namespace
