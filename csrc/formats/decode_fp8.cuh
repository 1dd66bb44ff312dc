// Weights as operands of the FP8 tensor cores.
//
// A code becomes an exact E4M3 number (sum_factor undoes its exponent and sign), and
// the group scales go on the float32 sums. A lane's four
// bytes of a step are columns (2t, 2t + 8, 2t + 1, 2t + 9) of sixteen, where the tensor cores expect
// 4t to 4t + 3; tokens are stored in that order too (see fragment_place).
#pragma once

#include "common/fp8.cuh"
#include "formats/lane_codes.cuh"

// Each byte's top bit, eight times.
TM_DEVICE u32 spread_top_bits(u32 bytes) {
  asm("prmt.b32 %0, %0, 0, 0xba98;" : "+r"(bytes));
  return bytes;
}

template <typename F>
struct LaneWeightsFp8 {
  static_assert(F::kCode == Code::int4 || !F::kIsInteger, "a code must fit E4M3");
  static_assert(F::kGroup >= 32, "a product must lie within a group");

  LaneCodes<F> codes;
  float scales[F::kTileGroups][2];  // relative, times 2^14
  u32 zeros[F::kTileGroups][2];     // in every byte

  // What a sum of decoded weights must be multiplied by.
  TM_DEVICE static float sum_factor(float row_scale) {
    constexpr float kInt4Unit = F::kHasZeros ? -0x1p9f : 0x1p9f;
    return row_scale * (0x1p-14f * (F::kCode == Code::int4 ? kInt4Unit : F::kCode == Code::e2m1 ? 0x1p6f : 1.0f));
  }

  TM_DEVICE void load_scales(const u8* tile_scales, const u8* tile_zeros) { take_scales({tile_scales, tile_zeros}); }

  TM_DEVICE void take_scales(const LaneSide<F>& side) {
#pragma unroll
    for (int i = 0; i < 2 * F::kTileGroups; ++i) {
      const u32 word = side.scales.words[i * F::kScaleBytes / 4];
      scales[i / 2][i % 2] = F::kScale == Scale::float32    ? __uint_as_float(word)
                             : F::kScale == Scale::float16  ? from_fp16(word >> 16 * (i % 2))
                             : F::kScale == Scale::bfloat16 ? from_bf16(word >> 16 * (i % 2))
                             : F::kScale == Scale::e8m0 ? __uint_as_float((word >> 8 * (i % 4) & 255) << 23) * 0x1p-112f
                                                        : 0x1p14f;
      zeros[i / 2][i % 2] = __byte_perm(side.zeros.words[i / 4], 0, 0x1111 * (i % 4));
    }
  }

  TM_DEVICE u32 four_codes(int step, int half) const {
    if constexpr (F::kCode == Code::e4m3) {
      return codes.bytes(step, half);
    } else if constexpr (F::kCode == Code::e2m1) {
      // The bits that LaneWeights::place reads, each moved to s00eem00 in a byte.
      const u32 word = codes.nibbles(step);
      const u32 signs = half ? (word >> 5 & 0x00800080u) | (word << 1 & 0x80008000u)
                             : (word >> 8 & 0x00800080u) | (word << 2 & 0x80008000u);
      return signs | (word >> (half ? 1 : 4) & 0x001c001cu) | (word << (half ? 1 : 10) & 0x1c001c00u);
    } else if constexpr (!F::kHasZeros) {
      // Bytes 0 to 8 read as multiples of 2^-9. Below the zero point of 8, three bits are flipped and 0x81 is added:
      // one to finish the negation, and the sign. `below` is 255 times a 1 in each such byte, and 255 has an inverse.
      const u32 word = codes.nibbles(step), below = spread_top_bits(~word << 4 * (1 - half));
      return ((word >> 4 * half ^ below) & 0x07070707u) + below * (0x81u * 0xfefefeffu);
    } else {
      // Bytes 0 to 15 read as multiples of 2^-9. Bit 7 of `above` says that code >= zero, and stays as the sign.
      const u32 code = codes.nibbles(step) >> 4 * half & 0x0f0f0f0fu, zero = zeros[step * F::kTileGroups / 4][half];
      const u32 above = code + (0x80808080u - zero), below = (0x80808080u + zero - code) & 0x0f0f0f0fu;
      const u32 mask = spread_top_bits(above);
      return (above & mask) | (below & ~mask);
    }
  }

  // The A operand for columns 32 * step to 32 * step + 31.
  TM_DEVICE void decode(u32 (&fragment)[4], int step) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) fragment[i] = four_codes(2 * step + i / 2, i % 2);
  }
};

// Adds one group's products, for two rows and two tokens, to the sums.
TM_DEVICE void add_group(float* sums, const float* products, const float (&row_scales)[2], float2 token_scales) {
#pragma unroll
  for (int i = 0; i < 4; ++i)
    sums[i] = fmaf(products[i], row_scales[i / 2] * (i % 2 ? token_scales.y : token_scales.x), sums[i]);
}
