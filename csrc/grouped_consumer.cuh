// The warpgroups that decode, multiply and store. See grouped_gemm.cu.
#pragma once

#include "grouped_ring.cuh"
#if TM_WGMMA_STEPS
#include "wgmma.cuh"
#endif

struct Consumer {
  const Params& p;
  Ring& ring;
  const int slab;  // of the item
  const int warp;  // of the warpgroup; it multiplies tiles 2 * warp and 2 * warp + 1
  Cursor cursor;

  TM_DEVICE void release(int stage) {
    __syncwarp();  // every lane has read the stage
    if (lane_id() == 0) ring.empty[stage].arrive();
  }

  TM_DEVICE void load_weights(LaneWeights (&weights)[2], int depth) {
    StageWeights& stage = ring.weights[cursor.stage];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int tile = 2 * warp + i, in_span = depth / kSpanTiles * kSlabTiles + tile;
      weights[i].load_codes(stage.codes[slab][depth][tile]);
      if (depth % kSpanTiles == 0) {
        weights[i].load_scales(stage.scales(slab) + in_span * kTileScaleBytes, stage.zeros(slab) + in_span * kTileZeroBytes);
      }
    }
  }

  TM_DEVICE void next_stage() {
    cursor.advance();
    ring.full[cursor.stage].wait(cursor.parity);
  }

  // Multiplies an item, whose first stage has arrived. Keeps its last stage.
#if TM_WGMMA_STEPS
  template <int kTokens>
  TM_DEVICE void multiply(float (&sums)[2][kTokens / 2]) {
    constexpr int kBatch = TM_WGMMA_STEPS;  // steps of 16 columns between two waits
    int previous = 0;
#pragma unroll
    for (int i = 0; i < kTokens; ++i) pin(sums[i % 2][i / 2]);
    for (int k_tile = 0;;) {
      const u64 tokens = describe_tokens(&ring.tokens[cursor.stage]);
      LaneWeights weights[2];
#pragma unroll
      for (int depth = 0; depth < kDepth; ++depth) {
        load_weights(weights, depth);
#pragma unroll
        for (int first = 0; first < 4; first += kBatch) {
          Pair fragments[kBatch][2][4];
#pragma unroll
          for (int i = 0; i < 2 * kBatch; ++i) {
            weights[i % 2].decode(fragments[i / 2][i % 2], first + i / 2);
            pin(fragments[i / 2][i % 2]);
          }
          wgmma_fence();
#pragma unroll
          for (int i = 0; i < 2 * kBatch; ++i) {
            const int step = first + i / 2;
            wgmma<kTokens>(sums[i % 2], fragments[i / 2][i % 2], tokens + depth * kMaxTokens * 8 + 2 * step);
          }
          wgmma_commit();
#if TM_DRAIN
          if (depth + 1 < kDepth || first + kBatch < 4) wgmma_wait<1>();
        }
      }
      wgmma_wait<0>();
      if ((k_tile += kDepth) == p.weights.k_tiles) break;
      release(cursor.stage);
      next_stage();
    }
#else
          wgmma_wait<1>();  // the next batch is decoded while this one runs
          // No branch here: with one, ptxas serializes the products. The wait has converged the warp.
          if (depth + first == 0) ring.empty[previous].arrive_if(k_tile > 0 && lane_id() == 0);
        }
      }
      if ((k_tile += kDepth) == p.weights.k_tiles) break;
      previous = cursor.stage;
      next_stage();
    }
    wgmma_wait<0>();
#endif
#pragma unroll
    for (int i = 0; i < kTokens; ++i) pin(sums[i % 2][i / 2]);
  }
#else
  template <int kTokens>
  TM_DEVICE void multiply(float (&sums)[2][kTokens / 2]) {
    const int lane = lane_id();
    for (int k_tile = 0;;) {
      LaneWeights weights[2];
#pragma unroll
      for (int depth = 0; depth < kDepth; ++depth) {
        load_weights(weights, depth);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          Pair fragments[2][2][4];
#pragma unroll
          for (int i = 0; i < 4; ++i) weights[i % 2].decode(fragments[i / 2][i % 2], 2 * half + i / 2);
#pragma unroll
          for (int block = 0; block < kTokens / 8; ++block) {
            u32 tokens[4];
            load_matrices(tokens, &ring.tokens[cursor.stage].chunks[depth][8 * block + lane % 8][(4 * half + lane / 8) ^ lane % 8]);
#pragma unroll
            for (int i = 0; i < 4; ++i) mma(sums[i % 2] + 4 * block, fragments[i / 2][i % 2], tokens[i / 2 * 2], tokens[i / 2 * 2 + 1]);
          }
        }
      }
      if ((k_tile += kDepth) == p.weights.k_tiles) break;
      release(cursor.stage);
      next_stage();
    }
  }
#endif

  // A lane holds four neighbouring rows of two tokens in each block of eight.
  template <int kTokens>
  TM_DEVICE void store(const float (&sums)[2][kTokens / 2]) {
    const StageWeights& stage = ring.weights[cursor.stage];
    const int lane = lane_id(), in_item = slab * kSlabRows + 32 * warp + 4 * (lane / 4);
    const int row = item.slab * kSlabRows + in_item;
    const float4 scales = *reinterpret_cast<const float4*>(stage.row_scales + in_item);
    const float factors[4] = {sum_factor(scales.x), sum_factor(scales.y), sum_factor(scales.z), sum_factor(scales.w)};
    if (row >= p.weights.rows) return;
    float biases[4];
    p.weights.load_bias(biases, item.expert, row, kGated);
    u8* first_row = reinterpret_cast<u8*>(p.output.column(row));
    const u32 row_bytes = 2 * p.output.width;
#pragma unroll
    for (int block = 0; block < kTokens / 8; ++block) {
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const Column column = stage.columns[8 * block + 2 * (lane % 4) + j];
        float values[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          values[i] = sums[i / 2][4 * block + 2 * (i % 2) + j] * factors[i] + biases[i];
          if (kActivation == Activation::none) values[i] *= column.gain;
        }
        p.output.store_4(reinterpret_cast<u16*>(first_row + u64(u32(column.target)) * row_bytes), values, column.target >= 0);
      }
    }
  }

  // The narrowest product that holds the item's tokens: 8, then multiples of kTokenStep.
  template <int kTokens = 8>
  TM_DEVICE void compute() {
    if constexpr (kTokens < kMaxTokens) {
      if (item.count > kTokens) return compute<kTokens / kTokenStep * kTokenStep + kTokenStep>();
    }
    float sums[2][kTokens / 2] = {};
    multiply<kTokens>(sums);
    store<kTokens>(sums);
  }

  // The last block of rows may have no slab for this warpgroup.
  TM_DEVICE void pass_over() {
    for (int k_tile = kDepth; k_tile < p.weights.k_tiles; k_tile += kDepth) {
      release(cursor.stage);
      next_stage();
    }
  }

  Item item;

  TM_DEVICE void run() {
    ring.full[0].wait(0);
#if TM_STAGGER
    if (slab) __nanosleep(TM_STAGGER);
#endif
    for (;; next_stage()) {
      item = ring.weights[cursor.stage].item;
      item.count = warp_uniform(item.count);
      item.slab = warp_uniform(item.slab);
      if (item.count < 0) return;
      if (kSlabs == 1 || (item.slab + slab) * kSlabRows < p.weights.rows) {
        compute();
      } else {
        pass_over();
      }
      release(cursor.stage);
    }
  }
};
