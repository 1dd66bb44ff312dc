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
  // These keep fp16 in range. A stored float is below 2^15, a multiplier at most 2^7, and so is a centred code.
  static constexpr float kCodeUnit = 0x1p-10f;
  static constexpr float kMultiplierUnit = F::kMultiplied ? 0x1p-7f : 1.0f;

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

  TM_DEVICE void decode(Pair (&fragment)[4], int step) const {
    float scales[2], offsets[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      scales[half] = of_group(side.scales, false, step, half);
      if constexpr (F::kHasMinima)
        offsets[half] = fmaf(scales[half], F::kMiddle, of_group(side.zeros, true, step, half)) * kCodeUnit;
    }
    const Pair scale = H::to_pair(scales[0], scales[1]);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (F::kHasMinima) {
        const Pair offset = H::to_pair(offsets[0], offsets[1]);
        fragment[i] = H::fma(centred(step, i), broadcast(scale, i % 2), broadcast(offset, i % 2));
      } else {
        fragment[i] = H::mul(centred(step, i), broadcast(scale, i % 2));
      }
    }
  }

 private:
  // Exact, and in units of kCodeUnit. The integers read as subnormal floats.
  TM_DEVICE Pair centred(int step, int i) const {
    const int raise = H::kExponentBias - 1 + H::kMantissaBits - 10 - LaneCodes<F>::lowest_bit(i % 2);
    constexpr Pair kLessMiddle = H::powers_of_two(F::kValueBits - 11, F::kValueBits - 11) | kSignBits;
    return H::fma(codes.integers(step, i), H::powers_of_two(raise, raise), kLessMiddle);
  }

  template <int kBytes>
  TM_DEVICE float of_group(const Bytes<kBytes>& stored, bool is_minimum, int step, int half) const {
    const int group = step * F::kTileGroups / 4;
    const u32 word = stored.words[(2 * group + half) * F::kScaleBytes / 4];
    const float value = F::kScale == Scale::float32   ? __uint_as_float(word)
                        : F::kScale == Scale::float16 ? from_fp16(word >> 16 * half)
                                                      : from_bf16(word >> 16 * half);
    const float gained = value * (half ? gains.y : gains.x);
    return F::kMultiplied ? gained * codes.multiplier(is_minimum, step * F::kMultiplied / 4, half) : gained;
  }
};
