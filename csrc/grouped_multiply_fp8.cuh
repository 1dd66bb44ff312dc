// One stage of the grouped product on FP8 tokens: 128 columns, which share a token's scale.
//
// The tensor cores sum only as far as both scales hold. That also keeps their short accumulators
// from losing bits over a long K.
#pragma once

#include "grouped_consumer.cuh"
#include "weights_fp8.cuh"

constexpr int kRunSteps = kScale == Scale::none ? 4 : kGroup / 32;  // steps of 32 under one scale

// products = fragments * the stage's tokens from step `first` on. Only starts it, on sm_90a.
template <int kTokens>
TM_DEVICE void start_run(const Consumer& consumer, float (&products)[kTokens / 2], u32 (&fragments)[4][4], int first) {
#if TM_WGMMA_STEPS
  const u64 tokens = describe_tokens(&consumer.tokens());
  pin(products);
  wgmma_fence();
#pragma unroll
  for (int step = first; step < first + kRunSteps; ++step)
    wgmma<kTokens>(products, fragments[step], tokens + 2 * step, step > first);
  wgmma_commit();
#else
#pragma unroll
  for (int block = 0; block < kTokens / 8; ++block) {
    u32 tokens[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) products[4 * block + i] = 0.0f;
#pragma unroll
    for (int step = first; step < first + kRunSteps; ++step) {
      if (step == first || step == 2) consumer.load_tokens(tokens, 0, block, step / 2 * 4);
      mma_fp8(products + 4 * block, fragments[step], tokens[step % 2 * 2], tokens[step % 2 * 2 + 1]);
    }
  }
#endif
}

struct TileOperands {
  u32 fragments[4][4];
  float scales[4][2];

  TM_DEVICE void load(const Consumer& consumer, int which) {
    LaneWeightsFp8 weights;
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      if (step % 2 == 0) consumer.load_weights(weights, which, step / 2);
      weights.decode(fragments[step], step % 2);
      scales[step][0] = weights.scales[step % 2 * kTileGroups / 2][0];
      scales[step][1] = weights.scales[step % 2 * kTileGroups / 2][1];
#if TM_WGMMA_STEPS
      pin(fragments[step]);
#endif
    }
  }
};

template <int kTokens>
TM_DEVICE void multiply_stage(const Consumer& consumer, Sums<kTokens>& sums, float (&products)[kTokens / 2]) {
  const float2* token_scales = reinterpret_cast<const float2*>(consumer.stage().token_scales) + lane_id() % 4;
  TileOperands tiles[2];
  tiles[0].load(consumer, 0);
#pragma unroll
  for (int which = 0; which < 2; ++which) {
#pragma unroll
    for (int first = 0; first < 4; first += kRunSteps) {
      start_run<kTokens>(consumer, products, tiles[which].fragments, first);
      if (which == 0 && first + kRunSteps == 4) tiles[1].load(consumer, 1);
#if TM_WGMMA_STEPS
      wgmma_wait<0>();
      pin(products);
#endif
#pragma unroll
      for (int block = 0; block < kTokens / 8; ++block) {
        add_group(sums[which] + 4 * block, products + 4 * block, tiles[which].scales[first], token_scales[4 * block]);
      }
    }
  }
}
