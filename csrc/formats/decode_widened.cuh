// Codes of 4 bits as exact float16 numbers, for a few FP8 tokens. The group scales go on the float32 sums.
//
// This gives the products of decode_fp8.cuh in half the instructions, since Hopper's mma.sync widens FP8 anyway.
#pragma once

#include "formats/decode.cuh"
#include "formats/decode_fp8.cuh"

template <typename F>
struct UnscaledFormat : F {
  using H = Half<FloatType::float16>;
  static constexpr Scale kScale = Scale::none;
};

template <typename F>
struct LaneWeightsWidened : LaneWeights<UnscaledFormat<F>> {
  using Unscaled = LaneWeights<UnscaledFormat<F>>;

  LaneWeightsFp8<F> groups;  // only its scales

  TM_DEVICE static float sum_factor(float row_scale) { return Unscaled::sum_factor(row_scale) * 0x1p-14f; }

  TM_DEVICE void load_scales(const u8* tile_scales, const u8* tile_zeros) {
    Unscaled::load_scales(tile_scales, tile_zeros);
    groups.load_scales(tile_scales, tile_zeros);
  }
};
