// The terms x a^T of up to eight tokens, which every block of add_low_rank.cu finds by itself.
#pragma once

#include "gemm/floats/product.cuh"
#include "low_rank/few.cuh"

namespace few_low_rank {

constexpr int kTileRanks = 16;
constexpr int kMaxTokens = 8;

// `span` columns of a tile of a, of the norm's weight, and of the tokens. Mostly that is all of K.
template <bool kNormed>
struct Stage {
  u16* a;
  int span;

  TM_DEVICE int pitch() const { return span + 8; }  // padded against bank conflicts
  TM_DEVICE u16* gains() const { return a + kTileRanks * pitch(); }
  TM_DEVICE u16* tokens() const { return gains() + kNormed * pitch(); }
};

template <typename H, bool kNormed>
struct alignas(16) Terms {
  float sums[kWarps][kMaxTokens][kTileRanks];
  float squares[kWarps][kMaxTokens];
  float values[kMaxTokens][kMaxRank];

  // Calls `before_tokens` once, before it reads x. All the block's copies have landed when it returns.
  template <typename Callback>
  TM_DEVICE void find(const floats::Input& x, const u16* a, int rank, Stage<kNormed> stage, Callback before_tokens) {
    for (int first_rank = 0; first_rank < rank; first_rank += kTileRanks) {
      const int ranks = min(kTileRanks, rank - first_rank);
      float products[4] = {};
      Squares own_squares;
      for (int first = 0; first < x.columns; first += stage.span) {
        const int columns = min(stage.span, ceil_div(x.columns - first, 32) * 32);
        const auto copy = [&](u16* shared, const u16* rows, i64 row_stride, int count) {
          copy_rows(shared, stage.pitch(), rows, row_stride, count, first, columns, x.columns);
        };
        if (first) __syncthreads();  // the last span has been read
        copy(stage.a, a + i64(first_rank) * x.columns, x.columns, ranks);
        if (kNormed) copy(stage.gains(), x.norm.weight, 0, 1);
        if (first_rank + first == 0) before_tokens();
        copy(stage.tokens(), x.data, x.row_stride, x.tokens);
        await_copies();
        multiply(products, own_squares, stage, ranks, x.tokens, columns);
      }
      add_warps(x, first_rank, products, own_squares);
    }
    __syncthreads();  // the terms are written
  }

 private:
  // The warps take turns, 32 columns each.
  TM_DEVICE static void multiply(float (&products)[4], Squares& own_squares, Stage<kNormed> stage, int ranks,
                                 int tokens, int columns) {
    const int lane = lane_id();
    const u16* a = stage.a + min(lane % 16, ranks - 1) * stage.pitch() + lane / 16 * 8;
    const u16* x = stage.tokens() + min(lane % 8, tokens - 1) * stage.pitch() + lane / 8 * 8;
    float later_products[4] = {};
#pragma unroll 2
    for (int column = threadIdx.x / 32 * 32; column < columns; column += kThreads) {
      Pair token[4], first[4], second[4];
      load_matrices(token, x + column);
      load_matrices(first, a + column);
      load_matrices(second, a + column + 16);
      if constexpr (kNormed) {
        Pair gains[4];
        load_matrices(gains, stage.gains() + lane / 8 * 8 + column);
        own_squares.template add<H>(token);
        weigh<H>(token, gains);
      }
      H::mma(products, first, token[0], token[1]);
      H::mma(later_products, second, token[2], token[3]);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) products[i] += later_products[i];
  }

  TM_DEVICE void add_warps(const floats::Input& x, int first_rank, const float (&products)[4],
                           const Squares& own_squares) {
    const int warp = threadIdx.x / 32;
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[warp][lane_id() % 4 * 2 + i % 2][lane_id() / 4 + i / 2 * 8] = products[i];
    if (kNormed) own_squares.write(squares[warp]);
    __syncthreads();  // every warp's sums are written, and the stage has been read
    const int token = threadIdx.x / kTileRanks, rank = threadIdx.x % kTileRanks;
    if (token >= x.tokens) return;
    float sum = 0.0f, sum_of_squares = 0.0f;
#pragma unroll
    for (int other = 0; other < kWarps; ++other) {
      sum += sums[other][token][rank];
      if (kNormed) sum_of_squares += squares[other][token];
    }
    values[token][first_rank + rank] = kNormed ? sum * x.norm.factor(sum_of_squares) : sum;
  }
};

}  // namespace few_low_rank
