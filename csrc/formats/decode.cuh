// How a lane turns packed weights into 16-bit tensor-core fragments.
//
// Decoding only moves bits. A code is placed at the bottom of a 16-bit float's range, where it
// reads as its value times 2^-kCodeExponent, and one multiplication by a scale near the top of the
// range makes it a weight. Group scales are stored relative to their row's scale, which keeps that
// product in range in fp16; the row scale and the powers of two go on the float32 sums.
#pragma once

#include "formats/lane_codes.cuh"

// Bytes 2 * index and 2 * index + 1, each at the bottom of a half.
template <int kBytes>
TM_DEVICE u32 byte_pair(const Bytes<kBytes>& bytes, int index) {
  return __byte_perm(bytes.words[index / 2], 0, index % 2 ? 0x4342 : 0x4140);
}

// Bytes `first` and `first + 2`, each sign-extended to a half.
TM_DEVICE u32 signed_bytes(u32 word, int first) {
  u32 out;
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(out) : "r"(word), "r"(0xa280 + 0x1111 * first));
  return out;
}

// One lane's share of a tile.
template <typename F, bool kBesideWgmma = false>
struct LaneWeights {
  using H = typename F::H;
  static constexpr int kScaleExponent = H::kExponentBias - 1;  // a relative scale is below 2
  static constexpr int kRaise = kScaleExponent - 14;           // floats are stored times 2^14, which suits fp16
  static constexpr int kCodeExponent = F::kIsInteger            ? H::kExponentBias - 1 + H::kMantissaBits
                                       : F::kCode == Code::e2m1 ? H::kExponentBias - 1
                                                                : H::kExponentBias - 7;

  LaneCodes<F> codes;
  Pair scales[F::kTileGroups];
  Pair offsets[F::kTileGroups];  // integers: minus the zero point, times the scale if symmetric

  // What a sum of decoded weights must be multiplied by.
  TM_DEVICE static float sum_factor(float row_scale) {
    return row_scale * __int_as_float((127 + kCodeExponent - kScaleExponent) << 23);
  }

  // Beside wgmma the shifts and masks fill the integer pipe, and the multiplier has room. ptxas would turn a
  // product with a power of two back into a shift, unless it cannot see the factor.
  TM_DEVICE static u32 shift_left(u32 word, int bits) {
    if constexpr (kBesideWgmma) {
      u32 factor;
      asm("shl.b32 %0, %1, %2;" : "=r"(factor) : "r"(opaque_one<u32>), "r"(bits));
      if (bits) return word * factor;
    }
    return word << bits;
  }

  // A pair of small floats: each half of `word` has a sign at bit kSign, and kBits exponent and
  // mantissa bits from bit kLow up, of which kFraction are mantissa.
  template <int kSign, int kLow, int kBits, int kFraction>
  TM_DEVICE static Pair widen(u32 word) {
    constexpr int kTarget = H::kMantissaBits - kFraction;
    constexpr u32 kMask = (((1u << kBits) - 1) << kTarget) * 0x10001u;
    constexpr int kLeft = kTarget > kLow ? kTarget - kLow : 0, kRight = kLow > kTarget ? kLow - kTarget : 0;
    if (kTarget - kLow == 15 - kSign) return shift_left(word, kLeft) & (kSignBits | kMask);
    return (shift_left(word, 15 - kSign) & kSignBits) | (shift_left(word, kLeft) >> kRight & kMask);
  }

  // Scales that are floats, as a pair of `H`.
  template <int kBytes>
  TM_DEVICE static Pair stored_floats(const Bytes<kBytes>& stored, int group) {
    const Pair pair = stored.words[group];
    if constexpr (F::kScale == Scale::float32)
      return H::to_pair(__uint_as_float(stored.words[2 * group]), __uint_as_float(stored.words[2 * group + 1]));
    else if constexpr (F::kScale == Scale::float16 && H::kBf16)
      return H::to_pair(from_fp16(pair), from_fp16(pair >> 16));
    else if constexpr (F::kScale == Scale::bfloat16 && !H::kBf16)
      return H::to_pair(from_bf16(pair), from_bf16(pair >> 16));
    else return pair;
  }

  // The scales of a lane's two rows in one group, times 2^kScaleExponent.
  template <int kBytes>
  TM_DEVICE static Pair decode_scales(const Bytes<kBytes>& stored, int group) {
    constexpr Pair kTop = H::powers_of_two(kScaleExponent, kScaleExponent);
    if constexpr (F::kScale == Scale::none) {
      return kTop;
    } else if constexpr (F::kScale == Scale::e8m0) {
      const u32 as_bf16 = byte_pair(stored, group) << 7;
      return H::kBf16 ? as_bf16 : H::to_pair(from_bf16(as_bf16) * 0x1p-112f, from_bf16(as_bf16 >> 16) * 0x1p-112f);
    } else if constexpr (F::kScale == Scale::e4m3) {
      const Pair tiny = widen<15, 8, 7, 3>(__byte_perm(stored.words[group / 2], 0, group % 2 ? 0x3424 : 0x1404));
      return H::mul(H::kBf16 ? H::mul(tiny, H::powers_of_two(kRaise, kRaise)) : tiny, kTop);
    } else {
      const Pair pair = stored_floats(stored, group);
      return H::kBf16 ? H::mul(pair, H::powers_of_two(kRaise, kRaise)) : pair;
    }
  }

  // `scale` times 2^kExponent is as decode_scales gives it.
  template <int kExponent = 0>
  TM_DEVICE void set_scales(const LaneSide<F>& side, int group, Pair scale) {
    constexpr int kNibble = F::kIsInteger ? LaneCodes<F>::lowest_bit(1) : 0;
    scales[group] = kNibble || kExponent ? H::mul(scale, H::powers_of_two(kExponent, kExponent - kNibble)) : scale;
    if (F::kHasZeros) {
      offsets[group] = H::mul(byte_pair(side.zeros, group), H::powers_of_two(0, kNibble) | kSignBits);
    } else if (F::kIsInteger) {
      // The zero point is a power of two, so this is exact and a weight is rounded once.
      constexpr int kMiddleExponent = F::kValueBits - 1 - kCodeExponent + kExponent;
      constexpr Pair kMiddle = kExponent ? H::powers_of_two(kMiddleExponent, kMiddleExponent) : F::kMiddle * 0x10001u;
      offsets[group] = H::mul(scale, kMiddle | kSignBits);
    }
  }

  TM_DEVICE void load_scales(const u8* tile_scales, const u8* tile_zeros) { take_scales({tile_scales, tile_zeros}); }

  TM_DEVICE void take_scales(const LaneSide<F>& side) {
#pragma unroll
    for (int group = 0; group < F::kTileGroups; ++group) set_scales(side, group, decode_scales(side.scales, group));
  }

  // For one group, whose two rows take these factors times 2^kExponent too.
  template <int kExponent>
  TM_DEVICE void take_scales_times(const LaneSide<F>& side, float2 factors) {
    constexpr bool kAreFloats = F::kScale != Scale::none && F::kScale != Scale::e8m0 && F::kScale != Scale::e4m3;
    if constexpr (H::kBf16 && kAreFloats) {  // all powers of two then join the multiplications of set_scales
      set_scales<kRaise + kExponent>(side, 0, H::mul(stored_floats(side.scales, 0), H::to_pair(factors.x, factors.y)));
    } else {
      const float power = __int_as_float((127 + kExponent) << 23);
      set_scales(side, 0, H::mul(decode_scales(side.scales, 0), H::to_pair(factors.x * power, factors.y * power)));
    }
  }

  // Register i of a fragment holds two neighbouring columns of half i % 2.
  TM_DEVICE Pair place(int step, int i) const {
    if constexpr (F::kIsInteger) {
      return codes.integers(step, i);
    } else if constexpr (F::kCode == Code::e2m1) {
      // These places let bf16 take two of the four with one shift and one mask.
      const u32 word = codes.nibbles(step);
      return i == 0   ? widen<15, 6, 3, 1>(word)
             : i == 1 ? widen<12, 3, 3, 1>(word)
             : i == 2 ? widen<13, 0, 3, 1>(word)
                      : widen<14, 9, 3, 1>(word);
    } else {
      // With the sign repeated above each byte, one shift puts all the bits in place.
      constexpr int kShift = H::kMantissaBits - 3;
      return shift_left(signed_bytes(codes.bytes(step, i % 2), i / 2), kShift) & (0x8000 | 0x7f << kShift) * 0x10001u;
    }
  }

  // The A operand for columns 16 * step to 16 * step + 15.
  TM_DEVICE void decode(Pair (&fragment)[4], int step) const {
    const int group = step * F::kTileGroups / 4;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Pair code = place(step, i), scale = broadcast(scales[group], i % 2);
      if (F::kHasZeros) fragment[i] = H::mul(H::add(code, broadcast(offsets[group], i % 2)), scale);
      else if (F::kIsInteger) fragment[i] = H::fma(code, scale, broadcast(offsets[group], i % 2));
      else fragment[i] = H::mul(code, scale);
    }
  }
};
