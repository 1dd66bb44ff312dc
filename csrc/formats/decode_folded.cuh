// Weights as FP8 operands that hold their groups' scales, for tokens with one scale each. The tensor cores then sum
// all of K by themselves.
//
// A code times its scale relative to the row's, times 2^kGainExponent, is rounded to fp16 and then to E4M3.
// torch_marlin/_cpu/folded.py does the same. MXFP4 needs no rounding: its weights fit E5M2, the top byte of an fp16.
//
// A lane's four bytes are columns (2t, 2t + 1, 2t + 16, 2t + 17) of 32, or those eight further, which is how
// quantize_rows.cu stores tokens. The four lie at the same bits of two words.
#pragma once

#include "common/fp8.cuh"
#include "formats/decode.cuh"

template <typename F>
struct InFp16 : F {
  using H = Half<FloatType::float16>;
};

template <typename F, bool kBesideWgmma>
struct LaneWeightsFolded : LaneWeights<InFp16<F>, kBesideWgmma> {
  static_assert(F::kCode == Code::int4 || !F::kIsInteger, "a code must fit E4M3");
  using Wide = LaneWeights<InFp16<F>, kBesideWgmma>;
  using H = typename Wide::H;
  static constexpr int kGainExponent = F::kCode == Code::int4                                 ? 3
                                       : F::kScale == Scale::e4m3                             ? 5
                                       : F::kScale == Scale::none || F::kScale == Scale::e8m0 ? 0
                                                                                              : -1;
  // 1024 and 64, whose last bits lie where half 0's and half 1's nibbles do.
  static constexpr Pair kNibbleBases = H::powers_of_two(10, 6);

  TM_DEVICE static float sum_factor(float row_scale) { return row_scale * __int_as_float((127 - kGainExponent) << 23); }

  TM_DEVICE void take_scales(const LaneSide<F>& side) {
#pragma unroll
    for (int group = 0; group < F::kTileGroups; ++group) {
      // An E8M0 byte less 224 is the exponent field of the same scale in fp16.
      Pair& scale = this->scales[group];
      scale = F::kScale == Scale::e8m0 ? Wide::shift_left(less_or_zero(byte_pair(side.scales, group), 224), 10)
                                       : Wide::decode_scales(side.scales, group);
      constexpr int kDown = kGainExponent - Wide::kScaleExponent;
      constexpr Pair kFactor =
          kDown == -15 ? H::powers_of_two(-14, -14) / 2 : H::powers_of_two(kDown, kDown);  // subnormal
      if (F::kCode != Code::e2m1) scale = H::mul(scale, kFactor);
      const u32 zeros = F::kHasZeros ? byte_pair(side.zeros, group) : 0x00080008u;
      this->offsets[group] = (zeros & 0xffff) | (zeros >> 16 << 20) | kNibbleBases | kSignBits;
    }
  }

  // Of two small integers, which read as subnormal floats.
  TM_DEVICE static u32 less_or_zero(u32 pair, u32 amount) {
    asm("fma.rn.relu.f16x2 %0, %0, %1, %2;"
        : "+r"(pair)
        : "r"(H::powers_of_two(0, 0)), "r"(amount * 0x10001u | kSignBits));
    return pair;
  }

  // Register i of the fragment for columns 16 * step to 16 * step + 15, in fp16 and without its scale.
  TM_DEVICE Pair widened(int step, int i) const {
    if constexpr (F::kCode == Code::int4) {
      const Pair base = (kNibbleBases >> 16 * (i % 2) & 0xffff) * 0x10001u;
      const Pair biased = masked_or(this->codes.nibbles(step) >> 8 * (i / 2), 0x000f000fu << 4 * (i % 2), base);
      return H::add(biased, broadcast(this->offsets[step * F::kTileGroups / 4], i % 2));
    } else {  // the magnitudes of LaneWeights::place
      return Wide::shift_left(this->codes.nibbles(step), i == 3 ? 0 : 3 + 3 * i) & 0x0e000e00u;
    }
  }

  // Register i of the A operand for columns 32 * step to 32 * step + 31.
  TM_DEVICE u32 four_weights(int step, int i) const {
    Pair pairs[2];
    if constexpr (F::kCode == Code::e4m3) {
      const u32* words = this->codes.planes[step].words + i % 2;
      const u32 codes = __byte_perm(words[0], words[2], i / 2 ? 0x7531 : 0x6420);
      if (F::kScale == Scale::none) return codes;
      e4m3_to_fp16(pairs, codes);
    }
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      if constexpr (F::kCode != Code::e4m3) pairs[j] = widened(2 * step + j, i);
      pairs[j] = H::mul(pairs[j], broadcast(this->scales[(2 * step + j) * F::kTileGroups / 4], i % 2));
      if (F::kScale == Scale::e4m3) pairs[j] = H::mul(pairs[j], H::powers_of_two(kGainExponent, kGainExponent));
    }
    const u32 four = F::kFoldsExactly ? __byte_perm(pairs[0], pairs[1], 0x7531) : fp16_to_e4m3(pairs[0], pairs[1]);
    if constexpr (F::kCode != Code::e2m1) return four;
    const u32 top_bytes = __byte_perm(this->codes.nibbles(2 * step), this->codes.nibbles(2 * step + 1), 0x7531);
    return four ^ (Wide::shift_left(top_bytes, (4 - i) % 4) & 0x80808080u);
  }

  TM_DEVICE void decode(u32 (&fragment)[4], int step) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) fragment[i] = four_weights(step, i);
  }
};
