// One stage of the grouped product on 16-bit tokens, or on FP8 ones with one scale each.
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
    for (int first = 0; first < C::kTileSteps; first += kBatch) {
      Pair fragments[2 * kBatch][4];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) weights.decode(fragments + 2 * i, first + i);
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < 2 * kBatch; ++i) {
        const int step = depth * C::kTileSteps + first + i / 2;
        wgmma<C::kOperand, kTokens>(sums[i % 2], fragments[i], tokens + step / 4 * C::kMaxTokens * 8 + 2 * (step % 4),
                                    true);
      }
      wgmma_commit();
      // The next batch is decoded while this one runs.
      if (depth + 1 < C::kDepth || first + kBatch < C::kTileSteps) wgmma_wait<1>();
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
    for (int first = 0; first < C::kTileSteps; first += 2) {
      Pair fragments[4][4];
#pragma unroll
      for (int i = 0; i < 2; ++i) weights.decode(fragments + 2 * i, first + i);
#pragma unroll
      for (int block = 0; block < kTokens / 8; ++block) {
        u32 tokens[4];
        const int step = depth * C::kTileSteps + first;
        consumer.load_tokens(tokens, step / 4, block, 2 * (step % 4));
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const u32 low = tokens[i / 2 * 2], high = tokens[i / 2 * 2 + 1];
          if constexpr (C::F::kFp8)
            mma_fp8<C::kOperand == Operand::e5m2>(sums[i % 2] + 4 * block, fragments[i], low, high);
          else C::F::H::mma(sums[i % 2] + 4 * block, fragments[i], low, high);
        }
      }
    }
  }
}

}  // namespace grouped
