// LoRA for a handful of tokens, in a small kernel after a quantized product. It takes few registers, so that it starts
// beside that product and copies the factors to shared memory meanwhile. What remains afterwards is little more than a
// launch.
#pragma once

#include "common/half.cuh"

namespace few_low_rank {

constexpr int kThreads = 256, kWarps = kThreads / 32;
constexpr int kColumns = 256;  // of b, in a block
constexpr int kMaxRank = 64;

// Starts to copy `columns` columns, from `first` on, of `count` rows. Those from `end` on become zeros.
TM_DEVICE void copy_rows(u16* shared, int pitch, const u16* rows, i64 row_stride, int count, int first, int columns,
                         int end) {
  for (int column = 8 * threadIdx.x; column < columns; column += 8 * kThreads) {
    const u16* source = rows + min(first + column, end - 8);
#pragma unroll 4
    for (int row = 0; row < count; ++row)
      copy_16_or_zero(shared + row * pitch + column, source + row * row_stride, first + column >= end);
  }
}

// Asks L2 for this block's share of the bytes, where `blocks` blocks need them all.
TM_DEVICE void prefetch_share(const void* data, int bytes, int block, int blocks) {
  for (int line = block * kThreads + threadIdx.x; line < ceil_div(bytes, 128); line += blocks * kThreads)
    prefetch_line(static_cast<const u8*>(data) + 128 * line);
}

TM_DEVICE void await_copies() {
  commit_copies();
  wait_for_copies<0>();
  __syncthreads();  // the other threads' copies have landed too
}

// A token's terms times two neighbouring columns of b [rank][kColumns].
template <typename H>
TM_DEVICE float2 expand(const float* terms, const Pair* b, int rank) {
  float2 total = {};
#pragma unroll 8
  for (int row = 0; row < rank; ++row) {
    const Pair pair = b[row * kColumns / 2];
    total.x = fmaf(terms[row], H::to_float(pair, 0), total.x);
    total.y = fmaf(terms[row], H::to_float(pair, 1), total.y);
  }
  return total;
}

}  // namespace few_low_rank
