// Weights as FP8 operands that hold their groups' scales, for tokens with one scale each. The tensor cores then sum
// all of K by themselves.
//
// A code times its scale relative to the row's, times kGain, is rounded to fp16 and then to E4M3.
// torch_marlin/_cpu/folded.py does the same. MXFP4 needs no rounding: its weights fit E5M2, the top byte of an fp16.
//
// A lane's four bytes of a step are columns (2t, 2t + 1, 2t + 8, 2t + 9) of sixteen, as quantize_rows.cu stores tokens.
#pragma once

#include "common/fp8.cuh"
#include "formats/decode.cuh"

template <typename F>
struct InFp16 : F {
  using H = Half<FloatType::float16>;
};

template <typename F, bool kBesideWgmma>
struct LaneWeightsFolded {
  static_assert(F::kCode != Code::int8, "a code must fit E4M3");
  using Wide = LaneWeights<InFp16<F>, kBesideWgmma>;
  using H = typename Wide::H;
  static constexpr bool kExact = F::kCode == Code::e2m1 && F::kScale == Scale::e8m0;
  static constexpr int kGainExponent = F::kCode == Code::int4                                 ? 3
                                       : F::kScale == Scale::e4m3                             ? 5
                                       : F::kScale == Scale::none || F::kScale == Scale::e8m0 ? 0
                                                                                              : -1;
  // 1024 and 64, whose last bits lie where half 0's and half 1's nibbles do.
  static constexpr Pair kNibbleBases = H::powers_of_two(10, 6);

  Wide wide;

  TM_DEVICE static float sum_factor(float row_scale) { return row_scale * __int_as_float((127 - kGainExponent) << 23); }

  TM_DEVICE void load_codes(const u8* tile_codes) { wide.load_codes(tile_codes); }

  TM_DEVICE void load_scales(const u8* tile_scales, const u8* tile_zeros) {
    const LaneSide<F> side(tile_scales, tile_zeros);
#pragma unroll
    for (int group = 0; group < F::kTileGroups; ++group) {
      // An E8M0 byte less 224 is the exponent field of the same scale in fp16.
      Pair& scale = wide.scales[group];
      scale = F::kScale == Scale::e8m0 ? Wide::shift_left(less_or_zero(byte_pair(side.scales, group), 224), 10)
                                       : Wide::decode_scales(side.scales, group);
      constexpr int kDown = kGainExponent - Wide::kScaleExponent;
      if (F::kCode != Code::e2m1) scale = H::mul(scale, kDown < -14 ? 0x02000200u : H::powers_of_two(kDown, kDown));
      const u32 zeros = F::kHasZeros ? byte_pair(side.zeros, group) : 0x00080008u;
      wide.offsets[group] = (zeros & 0xffff) | (zeros >> 16 << 20) | kNibbleBases | kSignBits;
    }
  }

  // Of two small integers, which read as subnormal floats.
  TM_DEVICE static u32 less_or_zero(u32 pair, u32 amount) {
    asm("fma.rn.relu.f16x2 %0, %0, %1, %2;"
        : "+r"(pair)
        : "r"(H::powers_of_two(0, 0)), "r"(amount * 0x10001u | kSignBits));
    return pair;
  }

  TM_DEVICE u32 four_weights(int step, int half) const {
    const int group = step * F::kTileGroups / 4;
    Pair pairs[2];
    if constexpr (F::kCode == Code::e4m3) {
      const u32 codes = __byte_perm(wide.codes[step / 2].words[step % 2 * 2 + half], 0, 0x3120);
      if (F::kScale == Scale::none) return codes;
      e4m3_to_fp16(pairs, codes);
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if constexpr (F::kCode == Code::int4) {
        const Pair biased = masked_or(wide.codes[0].words[step] >> 8 * i, 0x000f000fu << 4 * half,
                                      (kNibbleBases >> 16 * half & 0xffff) * 0x10001u);
        pairs[i] = H::add(biased, broadcast(wide.offsets[group], half));
      } else if constexpr (F::kCode == Code::e2m1) {
        pairs[i] = wide.place(step, 2 * i + half);
      }
      pairs[i] = H::mul(pairs[i], broadcast(wide.scales[group], half));
      if (F::kScale == Scale::e4m3) pairs[i] = H::mul(pairs[i], H::powers_of_two(kGainExponent, kGainExponent));
    }
    return kExact ? __byte_perm(pairs[0], pairs[1], 0x7531) : fp16_to_e4m3(pairs[0], pairs[1]);
  }

  // The A operand for columns 32 * step to 32 * step + 31.
  TM_DEVICE void decode(u32 (&fragment)[4], int step) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) fragment[i] = four_weights(2 * step + i / 2, i % 2);
  }
};
