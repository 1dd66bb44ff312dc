// One stage of the grouped product on 16-bit tokens.
#pragma once

#include "gemm/grouped/transposed.cuh"

namespace grouped {

// A warp's two tiles as the A operands of its two products.
template <typename C>
struct RowOperands {
  typename C::Lane weights[2];

  TM_DEVICE void load(const Consumer<C>& consumer, int depth) {
    consumer.load_weights(weights[0], 0, depth);
    consumer.load_weights(weights[1], 1, depth);
  }

  TM_DEVICE void decode(Pair (*fragments)[4], int step) const {
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      weights[which].decode(fragments[which], step);
      if constexpr (C::kUsesWgmma) pin(fragments[which]);
    }
  }
};

template <typename C>
using Operands = Either<C::kTransposed, ColumnOperands<C>, RowOperands<C>>;

template <typename C, int kTokens>
TM_DEVICE void multiply_stage_wgmma(const Consumer<C>& consumer, Sums<kTokens>& sums) {
  constexpr int kBatch = C::kWgmmaSteps;
  const u64 tokens = describe_tokens(&consumer.tokens());
  Operands<C> weights;
#pragma unroll
  for (int depth = 0; depth < C::kDepth; ++depth) {
    weights.load(consumer, depth);
#pragma unroll
    for (int first = 0; first < 4; first += kBatch) {
      Pair fragments[2 * kBatch][4];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) weights.decode(fragments + 2 * i, first + i);
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < 2 * kBatch; ++i) {
        wgmma<C::kOperand, kTokens>(sums[i % 2], fragments[i], tokens + depth * C::kMaxTokens * 8 + 2 * (first + i / 2),
                                    true);
      }
      wgmma_commit();
      // The next batch is decoded while this one runs.
      if (depth + 1 < C::kDepth || first + kBatch < 4) wgmma_wait<1>();
    }
  }
  // The other warpgroup fills this gap. With products in flight across stages, ptxas runs out of
  // registers at wide tiles and serializes all of them.
  wgmma_wait<0>();
  pin(sums[0]);
  pin(sums[1]);
}

template <typename C, int kTokens>
TM_DEVICE void multiply_stage_mma(const Consumer<C>& consumer, Sums<kTokens>& sums) {
  Operands<C> weights;
#pragma unroll
  for (int depth = 0; depth < C::kDepth; ++depth) {
    weights.load(consumer, depth);
#pragma unroll
    for (int first = 0; first < 4; first += 2) {
      Pair fragments[4][4];
#pragma unroll
      for (int i = 0; i < 2; ++i) weights.decode(fragments + 2 * i, first + i);
#pragma unroll
      for (int block = 0; block < kTokens / 8; ++block) {
        u32 tokens[4];
        consumer.load_tokens(tokens, depth, block, 2 * first);
#pragma unroll
        for (int i = 0; i < 4; ++i)
          C::F::H::mma(sums[i % 2] + 4 * block, fragments[i], tokens[i / 2 * 2], tokens[i / 2 * 2 + 1]);
      }
    }
  }
}

}  // namespace grouped
