// The grouped product's sums on 16-bit tokens, or on FP8 ones with one scale each.
#pragma once

#include "gemm/grouped/transposed.cuh"

namespace grouped {

// A warp's two tiles as the A operands of its two products. Steps count from the stage's start, and those of one k tile
// are fetched from shared memory together.
template <typename C>
struct RowOperands {
  using F = typename C::F;
  static constexpr int kFetchSteps = C::kTileSteps;

  struct Fetched {
    decltype(C::Lane::codes) codes[2];
    LaneSide<F> sides[2];
  };

  typename C::Lane weights[2];

  TM_DEVICE static bool starts_group(int step) { return step % (kFetchSteps * F::kSpanTiles) == 0; }

  TM_DEVICE static Fetched fetch(const Consumer<C>& consumer, int step) {
    Fetched fetched;
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      fetched.codes[which].load(consumer.tile_codes(which, step / kFetchSteps));
      if (starts_group(step)) fetched.sides[which] = consumer.load_side(which, step / kFetchSteps);
    }
    return fetched;
  }

  TM_DEVICE void take(const Consumer<C>&, const Fetched& fetched, int step) {
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      weights[which].codes = fetched.codes[which];
      if (starts_group(step)) weights[which].take_scales(fetched.sides[which]);
    }
  }

  TM_DEVICE void decode(Pair (*fragments)[4], int step) const {
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      weights[which].decode(fragments[which], step % kFetchSteps);
      if constexpr (C::kUsesWgmma) pin(fragments[which]);
    }
  }
};

template <typename C>
using Operands = Either<C::kTransposed, ColumnOperands<C>, RowOperands<C>>;

// All of an item's stages. Each batch of steps is decoded while the one before it runs, a stage's first too. Beside
// wgmma a load from shared memory takes as long as a batch, so where there are registers for it, it starts one sooner.
template <typename C, int kTokens>
struct WgmmaPipeline {
  static constexpr int kBatch = C::kWgmmaSteps, kSteps = C::kDepth * C::kTileSteps;
  static constexpr int kFetchSteps = Operands<C>::kFetchSteps;
  static_assert(kSteps / kBatch % 2 == 0, "two sets of fragments take turns");

  Consumer<C>& consumer;
  Sums<kTokens>& sums;
  int left;  // k tiles, after the stage that is being multiplied
  Operands<C> weights;
  typename Operands<C>::Fetched fetched;
  Pair fragments[2][2 * kBatch][4];

  // Step kSteps is the next stage's first. After the last stage, that one is read again to no effect.
  template <int kStep>
  TM_DEVICE void fetch() {
    if (kStep == kSteps) {
      if (left > 0) consumer.cursor.advance();
      consumer.wait_for_stage();
    }
    if (kStep % kFetchSteps == 0) fetched = weights.fetch(consumer, kStep % kSteps);
  }

  template <int kFirst>
  TM_DEVICE void decode() {
    constexpr int kInStage = kFirst % kSteps;
    if (!C::kFetchesAhead && kFirst) fetch<kFirst>();
    if (kInStage % kFetchSteps == 0) weights.take(consumer, fetched, kInStage);
    if (C::kFetchesAhead) fetch<kInStage + kBatch>();
#pragma unroll
    for (int i = 0; i < kBatch; ++i) weights.decode(fragments[kFirst / kBatch % 2] + 2 * i, kInStage + i);
  }

  template <int kFirst = 0>
  TM_DEVICE void multiply(u64 tokens) {
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < 2 * kBatch; ++i) {
      const int step = kFirst + i / 2;
      wgmma<C::kOperand, kTokens>(sums[i % 2], fragments[kFirst / kBatch % 2][i],
                                  tokens + step / 4 * C::kMaxTokens * 8 + 2 * (step % 4), true);
    }
    wgmma_commit();
    wgmma_wait<1>();
    decode<kFirst + kBatch>();
    if constexpr (kFirst + kBatch < kSteps) multiply<kFirst + kBatch>(tokens);
  }

  TM_DEVICE void run() {
    left = C::k_tiles(consumer.p);
    fetch<0>();
    decode<0>();
    do {
      const int stage = consumer.cursor.stage;
      left -= C::kDepth;
      multiply(describe_tokens(&consumer.tokens()));
      // The other warpgroup fills this gap. With products in flight across the loop's end, ptxas serializes all of
      // them.
      wgmma_wait<0>();
      pin(sums[0]), pin(sums[1]);
      if (left > 0) consumer.release(stage);
    } while (left > 0);
  }
};

template <typename C, int kTokens>
TM_DEVICE void multiply_stage_mma(const Consumer<C>& consumer, Sums<kTokens>& sums) {
  Operands<C> weights;
#pragma unroll
  for (int first = 0; first < C::kDepth * C::kTileSteps; first += 2) {
    if (first % Operands<C>::kFetchSteps == 0) weights.take(consumer, weights.fetch(consumer, first), first);
    Pair fragments[4][4];
#pragma unroll
    for (int i = 0; i < 2; ++i) weights.decode(fragments + 2 * i, first + i);
#pragma unroll
    for (int block = 0; block < kTokens / 8; ++block) {
      u32 tokens[4];
      consumer.load_tokens(tokens, first / 4, block, 2 * (first % 4));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        float* own = sums[i % 2] + 4 * block;
        const u32 low = tokens[i / 2 * 2], high = tokens[i / 2 * 2 + 1];
        if constexpr (C::F::kFp8) mma_fp8<C::kOperand == Operand::e5m2>(own, fragments[i], low, high);
        else C::F::H::mma(own, fragments[i], low, high);
      }
    }
  }
}

}  // namespace grouped
