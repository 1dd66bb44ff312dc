// All of an item's stages on FP8 tokens, with wgmma, for weights whose rows have one scale in a stage.
//
// A run is one of the warp's two tiles times the tokens, or (to save registers) half of them. A warpgroup waits for
// each run before it scales the products, and then leaves the tensor cores to the others. A second set of products, as
// in multiply_fp8.cuh, is no faster here, and its registers hold more tokens instead. Both give the same bits.
#pragma once

#include "gemm/grouped/multiply_fp8.cuh"

namespace grouped {

template <typename C>
constexpr bool kHasFp8Pipeline = C::kScalesGroups && C::kUsesWgmma && kRunSteps<C> == 4;

template <typename C, int kTokens>
struct Fp8Pipeline {
  static constexpr int kParts = C::kMaxTokens > 96 && kTokens > 72 ? 2 : 1;
  static constexpr int kBlocks = kTokens / 8 / kParts;  // of a run
  // The blocks whose scales are loaded during the run. Beside zero points, those of the widest do not all fit.
  static constexpr int kEarlyBlocks = C::F::kHasZeros && kTokens > 128 ? 4 : kBlocks;
  static_assert(8 * kBlocks * kParts == kTokens, "a run takes whole blocks of eight tokens");

  struct Tile {
    u32 fragments[4][4];
    float scales[2];
  };

  Consumer<C>& consumer;
  Sums<kTokens>& sums;
  int left;  // k tiles, after the stage that is being multiplied
  decltype(C::Lane::codes) codes[2];
  LaneSide<typename C::F> sides[2];
  Tile tiles[2];
  float products[4 * kBlocks];
  float2 token_scales[kBlocks];

  TM_DEVICE void fetch(int which) {
#pragma unroll
    for (int depth = 0; depth < 2; ++depth) {
      codes[depth].load(consumer.tile_codes(which, depth));
      if (depth % C::F::kSpanTiles == 0) sides[depth] = consumer.load_side(which, depth);
    }
  }

  // After the last stage, its first tile is read again to no effect.
  TM_DEVICE void fetch_after(int which) {
    if (which == 1) {
      if (left > 0) consumer.cursor.advance();
      consumer.wait_for_stage();
    }
    fetch(1 - which);
  }

  TM_DEVICE void decode(Tile& tile) const {
    typename C::Lane weights;
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      if (step % 2 == 0) weights.codes = codes[step / 2];
      if (step % (2 * C::F::kSpanTiles) == 0) weights.take_scales(sides[step / 2]);
      weights.decode(tile.fragments[step], step % 2);
    }
    tile.scales[0] = weights.scales[0][0];
    tile.scales[1] = weights.scales[0][1];
  }

  TM_DEVICE static void pin_fragments(Tile& tile) {
#pragma unroll
    for (int step = 0; step < 4; ++step) pin(tile.fragments[step]);
  }

  TM_DEVICE void start_run(const Tile& tile, u64 tokens) {
    pin(products);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < 4; ++step)
      wgmma<C::kOperand, 8 * kBlocks>(products, tile.fragments[step], tokens + 2 * step, step > 0);
    wgmma_commit();
  }

  TM_DEVICE void load_token_scales(const float2* scales, int first_block, int end_block) {
#pragma unroll
    for (int block = first_block; block < end_block; ++block) token_scales[block] = scales[4 * block];
  }

  // With registers to spare, the next tile is decoded during this one's last run, and otherwise after it.
  TM_DEVICE void multiply_stage() {
    const u64 tokens = describe_tokens(&consumer.tokens());
    const float2* const scales = reinterpret_cast<const float2*>(consumer.stage().token_scales) + lane_id() % 4;
    const int stage = consumer.cursor.stage;
#pragma unroll
    for (int run = 0; run < 2 * kParts; ++run) {
      const int which = run / kParts;
      const int first_block = run % kParts * kBlocks;
      const bool starts_tile = run % kParts == 0;
      const bool ends_tile = run % kParts == kParts - 1;
      const bool needs_scales = kParts > 1 || run == 0;

      if (starts_tile) pin_fragments(tiles[which]);
      start_run(tiles[which], tokens + first_block * (1024 / 16));
      if (needs_scales) load_token_scales(scales + 4 * first_block, 0, kEarlyBlocks);
      if (C::kFetchesAhead && starts_tile) fetch_after(which);
      if (C::kFetchesAhead && ends_tile) {
        decode(tiles[1 - which]);
        pin_fragments(tiles[1 - which]);
      }
      wgmma_wait<0>();

      if (needs_scales) load_token_scales(scales + 4 * first_block, kEarlyBlocks, kBlocks);
      if (which == 1 && ends_tile && left > 0) consumer.release(stage);
      if (!C::kFetchesAhead && ends_tile) fetch_after(which);
      pin(products);
#pragma unroll
      for (int block = 0; block < kBlocks; ++block)
        add_group(sums[which] + 4 * (first_block + block), products + 4 * block, tiles[which].scales,
                  token_scales[block]);
      if (!C::kFetchesAhead && ends_tile) decode(tiles[1 - which]);
    }
  }

  TM_DEVICE void run() {
    left = C::k_tiles(consumer.p);
    fetch(0);
    decode(tiles[0]);
#pragma unroll 1
    do {
      left -= C::kDepth;
      multiply_stage();
    } while (left > 0);
  }
};

}  // namespace grouped
