// One stage of the grouped product on FP8 tokens: 128 columns, which share a token's scale.
//
// The tensor cores sum only as far as both scales hold. That also keeps their short accumulators
// from losing bits over a long K.
#pragma once

#include "gemm/grouped/consumer.cuh"

namespace grouped {

template <typename C>
constexpr int kRunSteps = C::F::kScale == Scale::none ? 4 : C::F::kGroup / 32;  // steps of 32 under one scale

// products = fragments * kTokens tokens from block `first_block`, from step `first` on. Only starts it, on sm_90a.
template <typename C, int kTokens>
TM_DEVICE void start_run(const Consumer<C>& consumer, float (&products)[kTokens / 2], u32 (&fragments)[4][4], int first,
                         int first_block) {
  if constexpr (C::kUsesWgmma) {
    const u64 tokens = describe_tokens(&consumer.tokens()) + first_block * (1024 / 16);
    pin(products);
    wgmma_fence();
#pragma unroll
    for (int step = first; step < first + kRunSteps<C>; ++step)
      wgmma<C::kOperand, kTokens>(products, fragments[step], tokens + 2 * step, step > first);
    wgmma_commit();
  } else {
#pragma unroll
    for (int block = 0; block < kTokens / 8; ++block) {
      u32 tokens[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) products[4 * block + i] = 0.0f;
#pragma unroll
      for (int step = first; step < first + kRunSteps<C>; ++step) {
        if (step == first || step == 2) consumer.load_tokens(tokens, 0, first_block + block, step / 2 * 4);
        mma_fp8(products + 4 * block, fragments[step], tokens[step % 2 * 2], tokens[step % 2 * 2 + 1]);
      }
    }
  }
}

template <typename C>
struct TileOperands {
  u32 fragments[4][4];
  float scales[4][2];

  TM_DEVICE void load(const Consumer<C>& consumer, int which) {
    typename C::Lane weights;
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      if (step % 2 == 0) weights.codes.load(consumer.tile_codes(which, step / 2));
      if (step % (2 * C::F::kSpanTiles) == 0) weights.take_scales(consumer.load_side(which, step / 2));
      weights.decode(fragments[step], step % 2);
      scales[step][0] = weights.scales[step % 2 * C::F::kTileGroups / 2][0];
      scales[step][1] = weights.scales[step % 2 * C::F::kTileGroups / 2][1];
      if constexpr (C::kUsesWgmma) pin(fragments[step]);
    }
  }
};

// A run multiplies one tile, under one scale, by the tokens or (to save registers) by half of them.
template <int kTokens>
constexpr int kRunTokens = kTokens > 64 ? kTokens / 2 : kTokens;

template <int kTokens>
using Products = float[2][kRunTokens<kTokens> / 2];

// Each run's products are scaled and added while the next run is in the tensor cores.
template <typename C, int kTokens>
TM_DEVICE void multiply_stage_fp8(const Consumer<C>& consumer, Sums<kTokens>& sums, Products<kTokens>& products) {
  constexpr int kBlocks = kRunTokens<kTokens> / 8, kParts = kTokens / 8 / kBlocks,
                kTileRuns = 4 / kRunSteps<C> * kParts;
  static_assert(8 * kBlocks * kParts == kTokens, "a run takes whole blocks of eight tokens");
  const auto first_step = [](int run) { return run % kTileRuns / kParts * kRunSteps<C>; };
  const float2* token_scales = reinterpret_cast<const float2*>(consumer.stage().token_scales) + lane_id() % 4;
  TileOperands<C> tiles[2];
#pragma unroll
  for (int run = 0; run <= 2 * kTileRuns; ++run) {
    if (const int which = run / kTileRuns; which < 2) {
      if (run % kTileRuns == 0) tiles[which].load(consumer, which);
      start_run<C, 8 * kBlocks>(consumer, products[run % 2], tiles[which].fragments, first_step(run),
                                run % kParts * kBlocks);
    }
    if (run == 0) continue;
    const int done = run - 1, which = done / kTileRuns;
    if constexpr (C::kUsesWgmma) {
      if (run < 2 * kTileRuns) wgmma_wait<1>();
      else wgmma_wait<0>();
      pin(products[done % 2]);
    }
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      const int block = done % kParts * kBlocks + i;
      add_group(sums[which] + 4 * block, products[done % 2] + 4 * i, tiles[which].scales[first_step(done)],
                token_scales[4 * block]);
    }
  }
}

}  // namespace grouped
