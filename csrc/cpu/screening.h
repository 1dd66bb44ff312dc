// The second half of `screened_linear`: from estimates of all rows to results that are exact for the best.
// docs/layers.md has the method, and csrc/gemm/floats/refine_best.cu the same rule.
#pragma once

#include <algorithm>
#include <vector>

#include "float_product.h"
#include "verify.h"

// As in _cpu/calls.py.
struct RefineCall {
  Tensor out, x, matrix, estimates, errors;
  i64 tokens, rows, columns, estimate_columns, valid_rows, top_k;
  double cap, eps, tie;  // cap is 0 if there is none; eps is that of the results' type
};

namespace {

class Refinement {
 public:
  Refinement(const RefineCall& call, int threads) : call(call), threads(threads), estimates(call.tokens * call.rows) {}

  void run() {
    const i64 value_bytes = call.out.type == Tensor::float32 ? 4 : 2;
    std::vector<i64> likeliest;  // [token, top_k]
    for (i64 token = 0; token < call.tokens; ++token) {
      call.estimates.read(token * call.estimate_columns, call.rows, estimates.data() + token * call.rows);
      std::memcpy(static_cast<u8*>(call.out.data) + token * call.rows * value_bytes,
                  static_cast<const u8*>(call.estimates.data) + token * call.estimate_columns * value_bytes,
                  call.rows * value_bytes);
      add_likeliest(token, likeliest);
    }
    compute(likeliest);
    std::vector<i64> contenders;
    for (i64 token = 0; token < call.tokens; ++token) {
      float least = INFINITY;
      for (i64 i = 0; i < call.top_k; ++i)
        least = std::min(least, call.out[token * call.rows + likeliest[token * call.top_k + i]]);
      add_contenders(token, below_ties(least), contenders);
    }
    compute(contenders);
  }

 private:
  static constexpr i64 kBlock = 64;  // rows that are ruled out together, in vectors

  // The rows with the top_k largest estimates.
  void add_likeliest(i64 token, std::vector<i64>& rows) const {
    const float* own = estimates.data() + token * call.rows;
    const auto is_larger = [own](i64 a, i64 b) { return order_of(own[a]) > order_of(own[b]); };
    std::vector<i64> heap(call.top_k);  // the smallest is at its front
    for (i64 row = 0; row < call.top_k; ++row) heap[row] = row;
    std::make_heap(heap.begin(), heap.end(), is_larger);
    for (i64 first = call.top_k; first < call.valid_rows; first += kBlock) {
      const i64 end = std::min(first + kBlock, call.valid_rows);
      int largest = INT_MIN;
      for (i64 row = first; row < end; ++row) largest = std::max(largest, order_of(own[row]));
      for (i64 row = first; row < end && largest > order_of(own[heap.front()]); ++row) {
        if (!is_larger(row, heap.front())) continue;
        std::pop_heap(heap.begin(), heap.end(), is_larger);
        heap.back() = row;
        std::push_heap(heap.begin(), heap.end(), is_larger);
      }
    }
    rows.insert(rows.end(), heap.begin(), heap.end());
  }

  // What is smaller than this cannot come to tie with `value`. It is NaN where nothing can be said.
  float below_ties(double value) const {
    const double capped = call.cap ? std::tanh(value / call.cap) : value;
    const double lower = capped - std::abs(capped) * call.tie - 0x1p-14;
    return call.cap ? call.cap * std::atanh(lower) : lower;
  }

  // The rows whose results may reach `floor`. A NaN anywhere rules nothing out.
  void add_contenders(i64 token, float floor, std::vector<i64>& rows) const {
    double squares = 0.0;
    for (i64 column = 0; column < call.columns; ++column) {
      const double value = call.x[token * call.columns + column];
      squares += value * value;
    }
    const float length = std::sqrt(squares), eps = call.eps;
    const float *own = estimates.data() + token * call.rows, *errors = static_cast<const float*>(call.errors.data);
    const auto contends = [&](i64 row) {
      return !(own[row] + std::abs(own[row]) * eps + errors[row] * length < floor);
    };
    for (i64 first = 0; first < call.valid_rows; first += kBlock) {
      const i64 end = std::min(first + kBlock, call.valid_rows);
      int count = 0;
      for (i64 row = first; row < end; ++row) count += contends(row);
      for (i64 row = first; row < end && count; ++row) {
        if (contends(row)) rows.push_back(row);
      }
    }
  }

  // For all tokens, since they share the reading of a row.
  void compute(std::vector<i64> rows) const {
    std::sort(rows.begin(), rows.end());
    rows.erase(std::unique(rows.begin(), rows.end()), rows.end());
    const FloatsCall product = {call.out, call.x, call.matrix, {}, {}, call.tokens, call.rows, call.columns, 1.0};
    multiply_floats(product, {rows.data(), i64(rows.size())}, threads);
  }

  const RefineCall& call;
  const int threads;
  std::vector<float> estimates;  // [token, row]
};

}  // namespace
