// The few-token product's epilogue for an FP8 output, in the form that quantize_tokens.cu writes.
//
// A block holds only a part of a group of 128 outputs. So a cluster covers the group, and its blocks
// send their parts to the first one.
#pragma once

#include "activation.cuh"
#include "cluster.cuh"
#include "fp8.cuh"

struct alignas(16) GatheredGroup {
  // For each token, in fragment order. A word holds a 16-bit value, rounded as on the other paths.
  alignas(16) u32 values[TM_MAX_TOKENS][kTokenGroup];
  Barrier arrived;

  // For the sums of weight rows `row` and `row + 1`.
  TM_DEVICE void send(const Output& output, int token, int row, float a, float b) {
    const Pair results = output.results_2(a, b);
    const int column = (kGated ? row / 2 : row) % kTokenGroup;
    send_to_first_block(&values[token][fragment_place(column)], results, arrived);
    if (!kGated) send_to_first_block(&values[token][fragment_place(column + 1)], results >> 16, arrived);
  }

  // A warp of the first block calls this once `arrived` has turned. Columns from `columns` on count as zero.
  TM_DEVICE void store(int token, int columns, u32* codes, float* scale) const {
    const uint4 words = 4 * lane_id() < columns ? reinterpret_cast<const uint4*>(values[token])[lane_id()] : uint4{};
    const float a = to_float(words.x, 0), b = to_float(words.y, 0), c = to_float(words.z, 0), d = to_float(words.w, 0);
    const u32 largest = __float_as_uint(larger(larger_magnitude(a, b), larger_magnitude(c, d)));
    const float step = token_scale(__uint_as_float(__reduce_max_sync(kAllLanes, largest))), inverse = inverse_of(step);
    codes[lane_id()] = to_e4m3(a * inverse, b * inverse, c * inverse, d * inverse);
    if (lane_id() == 0) *scale = step;
  }
};
