// Weights whose groups have minima, or scales in two levels, as 16-bit tensor-core fragments.
//
// A group's scale and offset are worked out in float32 and then rounded to 16 bits. The codes are centred first, so
// that the offset is the weight of the middle code. A minimum is several times larger, and so would be its rounding.
#pragma once

#include "formats/lane_codes.cuh"

// It has the members of `LaneWeights`.
template <typename F>
struct LaneWeightsAffine {
  using H = typename F::H;
  // Without minima the offset is the scale times a power of two. That is exact in bf16, which also has the range to
  // multiply the codes as the subnormal floats that they are. So one instruction both centres and scales them.
  static constexpr bool kTakesSubnormals = H::kBf16 && !F::kHasMinima;
  // These keep 16 bits in range. A stored float is below 2^15, a multiplier at most 2^7, and so is a centred code.
  static constexpr float kCodeUnit = kTakesSubnormals ? 0x1p-133f : 0x1p-10f;
  static constexpr float kMultiplierUnit = (F::kMultiplied ? 0x1p-7f : 1.0f) * (kTakesSubnormals ? 0x1p111f : 1.0f);

  LaneCodes<F> codes;
  LaneSide<F> side;
  float2 gains = {kMultiplierUnit, kMultiplierUnit};  // by half

  TM_DEVICE static float sum_factor(float row_scale) { return row_scale * (0x1p-14f / kCodeUnit / kMultiplierUnit); }

  TM_DEVICE void load_scales(const u8* tile_scales, const u8* tile_zeros) { take_scales({tile_scales, tile_zeros}); }

  TM_DEVICE void take_scales(const LaneSide<F>& stored) { side = stored; }

  template <int kExponent>
  TM_DEVICE void take_scales_times(const LaneSide<F>& stored, float2 factors) {
    side = stored;
    const float power = kMultiplierUnit * __int_as_float((127 + kExponent) << 23);
    gains = {factors.x * power, factors.y * power};
  }

  // A whole warp calls it.
  TM_DEVICE void decode(Pair (&fragment)[4], int step) const {
    float scales[2], offsets[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float unit = kTakesSubnormals ? 1.0f / (1 << LaneCodes<F>::lowest_bit(half)) : 1.0f;
      scales[half] = of_group(side.scales, false, step, half, unit);
      if constexpr (F::kHasMinima) offsets[half] = offset_of(scales[half], step, half);
    }
    const Pair scale = from_owner(H::to_pair(scales[0], scales[1]), step);
    if constexpr (kTakesSubnormals) {
      constexpr Pair kMiddles = F::kMiddle | F::kMiddle << (16 + LaneCodes<F>::lowest_bit(1));
      const Pair offset = H::mul(scale, kMiddles | kSignBits);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        fragment[i] = H::fma(codes.integers(step, i), broadcast(scale, i % 2), broadcast(offset, i % 2));
    } else if constexpr (F::kHasMinima) {
      Pair offset;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        // The compiler merges repeated conversions, but not repeated shuffles.
        if (i == 0 || !F::kSharesGroups) offset = from_owner(H::to_pair(offsets[0], offsets[1]), step);
        fragment[i] = H::fma(centred(step, i), broadcast(scale, i % 2), broadcast(offset, i % 2));
      }
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) fragment[i] = H::mul(centred(step, i), broadcast(scale, i % 2));
    }
  }

 private:
  // Where a quad shares its groups, lane % 4 has worked out those of that step.
  TM_DEVICE static Pair from_owner(Pair own, int step) {
    if constexpr (F::kSharesGroups) return __shfl_sync(kAllLanes, own, step, 4);
    return own;
  }

  // The weight of the middle code.
  TM_DEVICE float offset_of(float scale, int step, int half) const {
    if constexpr (F::kSharesGroups)
      return fmaf(scale, F::kMiddle * kCodeUnit, of_group(side.zeros, true, step, half, kCodeUnit));
    return fmaf(scale, F::kMiddle, of_group(side.zeros, true, step, half, 1.0f)) * kCodeUnit;
  }

  // Exact, and in units of kCodeUnit. The integers read as subnormal floats.
  TM_DEVICE Pair centred(int step, int i) const {
    const int raise = H::kExponentBias - 1 + H::kMantissaBits - 10 - LaneCodes<F>::lowest_bit(i % 2, step);
    constexpr Pair kLessMiddle = H::powers_of_two(F::kValueBits - 11, F::kValueBits - 11) | kSignBits;
    return H::fma(codes.integers(step, i), H::powers_of_two(raise, raise), kLessMiddle);
  }

  // A group's scale or minimum, times `unit`, which is a power of two.
  template <int kBytes>
  TM_DEVICE float of_group(const Bytes<kBytes>& stored, bool is_minimum, int step, int half, float unit) const {
    const int group = step * F::kTileGroups / 4;
    const u32 word = stored.words[(2 * group + half) * F::kScaleBytes / 4];
    const float value = F::kScale == Scale::float32   ? __uint_as_float(word)
                        : F::kScale == Scale::float16 ? from_fp16(word >> 16 * half)
                                                      : from_bf16(word >> 16 * half);
    const float gain = (half ? gains.y : gains.x) * unit;
    if constexpr (F::kSharesGroups && F::kMultiplierBits == 4) {
      const float lowered = gain / (1 << codes.nibble_bit(is_minimum, half));
      return value * lowered * codes.nibble_in_place(is_minimum, half);
    }
    const float gained = value * gain;
    const int held_group = F::kSharesGroups ? 0 : step * F::kMultiplied / 4;
    return F::kMultiplied ? gained * codes.multiplier(is_minimum, held_group, half) : gained;
  }
};
