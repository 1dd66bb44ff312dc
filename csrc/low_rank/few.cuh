// LoRA for a handful of tokens, in a small kernel after each quantized product. The factors are on their way while
// that product runs, so what remains afterwards is little more than a launch.
//
// Every block finds all the terms x a^T by itself, and multiplies them by its own columns of b.
#pragma once

#include "gemm/floats/product.cuh"

namespace few_low_rank {

constexpr int kThreads = 256;
constexpr int kMaxRank = 64;
constexpr int kMaxTokens = 8;

// Starts to copy `columns` columns, from `first` on, of a factor's rows. Those from `end` on become zeros.
TM_DEVICE void copy_columns(u16* shared, const u16* factor, int rank, i64 row_stride, int first, int columns, int end) {
  const int chunks = columns / 8;
  for (int index = threadIdx.x; index < rank * chunks; index += kThreads) {
    const int column = first + index % chunks * 8;
    copy_16_or_zero(shared + 8 * index, factor + index / chunks * row_stride + min(column, end - 8), column >= end);
  }
  commit_copies();
}

// Asks L2 for this block's share of the bytes, where `blocks` blocks need them all.
TM_DEVICE void prefetch_share(const void* data, int bytes, int block, int blocks) {
  for (int line = block * kThreads + threadIdx.x; line < ceil_div(bytes, 128); line += blocks * kThreads)
    prefetch_line(static_cast<const u8*>(data) + 128 * line);
}

template <typename Product>
struct alignas(16) Terms {
  using H = typename Product::H;

  typename Product::Shared product;
  float values[kMaxTokens][kMaxRank];

  // If it `waits` for the previous kernel, it calls `after_wait` then. The block's copies have landed when it returns.
  template <typename AfterWait>
  TM_DEVICE void find(const floats::Input& x, int token_block, const u16* a, int rank, bool waits,
                      AfterWait after_wait) {
    const floats::Matrix matrix = {reinterpret_cast<const u8*>(a), nullptr, FloatType::float32, rank};
    Product multiplier(x, product, token_block);
    for (int tile = 0; floats::kRows * tile < rank; ++tile) {
      multiplier.begin(matrix, tile, waits && tile == 0);
      if (tile == 0) after_wait();
      else __syncthreads();  // the last tile's sums have been read
      multiplier.multiply();
      multiplier.each_value(
          [&](int token, float value) { values[token][floats::kRows * tile + threadIdx.x % floats::kRows] = value; });
    }
    wait_for_copies<0>();
    __syncthreads();  // the terms are written, and every thread's copies have landed
  }

  // Times two neighbouring columns of b, whose rows lie `row_pairs` apart.
  TM_DEVICE float2 times(int token, const Pair* b, int rank, int row_pairs) const {
    float2 sums = {};
#pragma unroll 8
    for (int row = 0; row < rank; ++row) {
      const Pair pair = b[row * row_pairs];
      sums = {fmaf(values[token][row], H::to_float(pair, 0), sums.x),
              fmaf(values[token][row], H::to_float(pair, 1), sums.y)};
    }
    return sums;
  }
};

}  // namespace few_low_rank
