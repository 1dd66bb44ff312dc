// `verify_greedy` and `commit_tokens`, which _cpu/speculative.py defines.
#pragma once

#include <algorithm>
#include <climits>

#include "floats.h"

// As in _cpu/calls.py.
struct GreedyCall {
  Tensor accepted, bonus, tokens, drafts, logits, verify_lens;
  i64 requests, slots, columns, valid_columns;
};

// The first three have these strides. The report is of doubles, and `active` of bools.
struct CommitCall {
  Tensor anchors, positions, report, tokens, scores, active;
  i64 requests, slots, columns, counters;
  i64 anchor_stride, counter_stride, position_stride;
  i64 report_request_stride, report_slot_stride, report_score_stride;
};

namespace {

// Integers in the order of torch.argmax, where NaN is the largest. The compiler vectorizes their maximum.
TM_INLINE int order_of(float value) {
  const int bits = load<int>(&value), size = bits & INT_MAX;
  return size > 0x7F800000 ? INT_MAX : bits < 0 ? -size : size;
}

// The first of the largest.
i64 best_column(const Tensor& logits, i64 start, i64 columns) {
  constexpr i64 kBlock = 1024;
  float block[kBlock];
  int best = INT_MIN;
  i64 column = 0;
  for (i64 first = 0; first < columns; first += kBlock) {
    const i64 count = std::min(kBlock, columns - first);
    logits.read(start + first, count, block);
    int largest = INT_MIN;
    for (i64 i = 0; i < count; ++i) largest = std::max(largest, order_of(block[i]));
    if (largest > best) column = first;
    best = std::max(best, largest);
  }
  while (order_of(logits[start + column]) != best) ++column;
  return column;
}

void verify_request(const GreedyCall& call, i64 request) {
  const i64 length = call.slots + 1, first = request * length;
  const i64 on_trial =
      (call.verify_lens.data ? std::clamp<i64>(call.verify_lens.integer(request), 1, length) : length) - 1;
  i64 accepted = 0, token;
  for (;; ++accepted) {
    token = best_column(call.logits, (first + accepted) * call.columns, call.valid_columns);
    call.tokens.set_integer(first + accepted, token);
    if (accepted == on_trial || token != call.drafts.integer(request * call.slots + accepted)) break;
  }
  for (i64 slot = accepted + 1; slot < length; ++slot) call.tokens.set_integer(first + slot, -1);
  call.accepted.set_integer(request, accepted);
  call.bonus.set_integer(request, token);
}

void commit_request(const CommitCall& call, i64 request) {
  bool goes_on = !call.active.data || static_cast<const u8*>(call.active.data)[request];
  i64 count = 0;
  for (i64 slot = 0, at = request * call.slots; slot < call.slots; ++slot, ++at) {
    const i64 token = call.tokens.integer(at);
    goes_on &= token >= 0 && token < call.columns;
    double* entry = static_cast<double*>(call.report.data) + request * call.report_request_stride;
    entry += slot * call.report_slot_stride;
    entry[0] = goes_on ? token : -1;
    entry[call.report_score_stride] = goes_on ? call.scores[at * call.columns + token] : 0.0f;
    if (goes_on) call.anchors.set_integer(request * call.anchor_stride, token);
    count += goes_on;
  }
  for (i64 counter = 0; counter < call.counters; ++counter) {
    const i64 at = counter * call.counter_stride + request * call.position_stride;
    call.positions.set_integer(at, call.positions.integer(at) + count);
  }
}

}  // namespace
