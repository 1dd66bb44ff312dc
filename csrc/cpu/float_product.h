// Tokens times a matrix of floats, such as a model's head. A sum has one order, whatever the other tokens.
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

constexpr int kFloatRows = kLanes == 16 ? 4 : 2, kFloatTokens = 5;  // their sums fill the registers
constexpr i64 kItemRows = 32, kItemTokens = 12 * kFloatTokens;      // both stay in L2
constexpr int kStride = 2 * kLanes;                                 // columns at a time

// The even columns of kStride, and the odd ones. bfloat16s come apart like that without a shuffle.
TM_INLINE void split_columns(const u16* source, Floats (&out)[2]) {
  const Words bits = load<Words>(source);
  out[0] = Floats(bits << 16);
  out[1] = Floats(bits & 0xFFFF0000);
}

// The first half, and the second.
TM_INLINE void split_columns(const float* source, Floats (&out)[2]) {
  out[0] = floats_at(source);
  out[1] = floats_at(source + kLanes);
}

template <typename Element>
class FloatProduct {
 public:
  explicit FloatProduct(const FloatsCall& call)
      : call(call), whole(call.columns / kStride * kStride), width(whole + kStride), x(call.tokens * width) {
    for (i64 token = 0; token < call.tokens; ++token) {
      float* own = x.data() + token * width;
      call.x.read(token * call.columns, call.columns, own);
      for (i64 first = 0; first < whole && sizeof(Element) == 2; first += kStride) {
        float given[kStride];
        std::copy_n(own + first, kStride, given);
        for (int i = 0; i < kLanes; ++i) own[first + i] = given[2 * i], own[first + kLanes + i] = given[2 * i + 1];
      }
    }
  }

  void run(int threads) const {
    const i64 row_items = (call.rows + kItemRows - 1) / kItemRows;
    parallel_for(row_items * ((call.tokens + kItemTokens - 1) / kItemTokens), threads, [&](i64 item, i64) {
      const i64 first_row = item % row_items * kItemRows, first_token = item / row_items * kItemTokens;
      const i64 end = std::min(first_token + kItemTokens, call.tokens);
      for (i64 token = first_token; token < end; token += kFloatTokens) {
        for (i64 row = first_row; row < std::min(first_row + kItemRows, call.rows); row += kFloatRows)
          multiply<kFloatTokens>(row, token, end - token);
      }
    });
  }

 private:
  template <int kTokens>
  void multiply(i64 first_row, i64 first_token, i64 tokens) const {
    if constexpr (kTokens > 1) {
      if (tokens < kTokens) return multiply<kTokens - 1>(first_row, first_token, tokens);
    }
    const Element* rows[kFloatRows];  // those past the matrix repeat its last
    for (int i = 0; i < kFloatRows; ++i)
      rows[i] = static_cast<const Element*>(call.matrix.data) + std::min(first_row + i, call.rows - 1) * call.columns;
    const float* own = x.data() + first_token * width;
    const i64 ahead = 2 * kFloatRows * call.columns;
    Floats sums[kFloatRows][kTokens] = {};
    for (i64 column = 0; column < whole; column += kStride) {
      Floats weights[kFloatRows][2];
#pragma GCC unroll 4
      for (int i = 0; i < kFloatRows; ++i) {
        __builtin_prefetch(rows[i] + ahead + column);
        split_columns(rows[i] + column, weights[i]);
      }
#pragma GCC unroll 10
      for (int j = 0; j < 2 * kTokens; ++j) {
        const Floats values = floats_at(own + j % kTokens * width + column + j / kTokens * kLanes);
#pragma GCC unroll 4
        for (int i = 0; i < kFloatRows; ++i) sums[i][j % kTokens] += weights[i][j / kTokens] * values;
      }
    }
    float totals[kFloatRows][kTokens];
#pragma GCC unroll 20
    for (int i = 0; i < kFloatRows * kTokens; ++i)
      totals[i / kTokens][i % kTokens] = sum_lanes(sums[i / kTokens][i % kTokens]);
    for (i64 i = 0, row = first_row; i < kFloatRows && row < call.rows; ++i, ++row) {
      for (int token = 0; token < kTokens; ++token) {
        float sum = totals[i][token];
        for (i64 column = whole; column < call.columns; ++column)
          sum += float_of(rows[i][column]) * own[token * width + column];
        const float value = sum + call.bias.or_zero(row);
        const i64 at = (first_token + token) * call.rows + row;
        call.out.set(at, call.residual.data ? call.residual[at] + float(call.scale) * value : value);
      }
    }
  }

  const FloatsCall& call;
  const i64 whole, width;  // the columns that fill vectors, and those of a row of x
  const Aligned<float> x;  // in the order of `split_columns`
};

// The matrix is of float32 or bfloat16.
void multiply_floats(const FloatsCall& call, int threads) {
  if (call.matrix.type == Tensor::bfloat16) FloatProduct<u16>(call).run(threads);
  else FloatProduct<float>(call).run(threads);
}

}  // namespace
