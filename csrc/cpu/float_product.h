// Tokens times a matrix of floats, such as a model's head. A sum has one order, whatever the other tokens.
#pragma once

#include <vector>

#include "floats.h"
#include "parallel.h"
#include "scratch.h"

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

// The rows that are computed.
struct RowList {
  const i64* rows;  // null stands for all of them
  i64 count;

  // Those past the end repeat the last.
  i64 operator[](i64 index) const { return rows ? rows[std::min(index, count - 1)] : std::min(index, count - 1); }
};

template <typename Element>
class FloatProduct {
 public:
  FloatProduct(const FloatsCall& call, RowList list)
      : call(call),
        list(list),
        whole(call.columns / kStride * kStride),
        width(whole + kStride),
        x(call.tokens * width) {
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
    const i64 row_items = (list.count + kItemRows - 1) / kItemRows;
    parallel_for(row_items * ((call.tokens + kItemTokens - 1) / kItemTokens), threads, [&](i64 item, i64) {
      const i64 first_row = item % row_items * kItemRows, first_token = item / row_items * kItemTokens;
      const i64 end = std::min(first_token + kItemTokens, call.tokens);
      for (i64 token = first_token; token < end; token += kFloatTokens) {
        for (i64 row = first_row; row < std::min(first_row + kItemRows, list.count); row += kFloatRows)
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
    const Element* rows[kFloatRows];
    for (int i = 0; i < kFloatRows; ++i)
      rows[i] = static_cast<const Element*>(call.matrix.data) + list[first_row + i] * call.columns;
    const float* own = x.data() + first_token * width;
    const i64 ahead = list.rows ? 0 : 2 * kFloatRows * call.columns;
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
    for (i64 i = 0; i < kFloatRows && first_row + i < list.count; ++i) {
      const i64 row = list[first_row + i];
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
  const RowList list;
  const i64 whole, width;  // the columns that fill vectors, and those of a row of x
  const Aligned<float> x;  // in the order of `split_columns`
};

// The matrix is of float32 or bfloat16. All callers run one copy of its code, so that a row always gets the same bits.
__attribute__((noinline)) void multiply_floats(const FloatsCall& call, RowList list, int threads) {
  if (call.matrix.type == Tensor::bfloat16) FloatProduct<u16>(call, list).run(threads);
  else FloatProduct<float>(call, list).run(threads);
}

}  // namespace
