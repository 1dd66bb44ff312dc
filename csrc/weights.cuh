// The packed weights: where they lie, and how a lane turns them into tensor-core fragments.
//
// torch_marlin/_weights/tiling.py writes this layout. A tile is 16 rows by 64 columns; eight tiles
// make a slab of 128 rows. An expert holds, each indexed by slab first:
//
//   codes       [slab][k tile][tile][lane]      16 bytes a lane (two such planes at 8 bits)
//   scales      [slab][k span][tile][lane / 4]  a span is a k tile or a group, whichever is longer
//   zeros       as the scales, one byte each
//   row scales  [row]                           float32
//
// A lane holds two rows ("halves") of its tile. Tiles 2w and 2w + 1 share 32 rows, so that a lane
// which multiplies both ends with four neighbouring rows: row = 32w + 4 * (lane / 4) + 2 * (tile % 2) + half.
// In a gated weight, half 0 is a gate row and half 1 its up row.
//
// Decoding only moves bits. A code is placed at the bottom of a 16-bit float's range, where it
// reads as its value times 2^-kCodeExponent, and one multiplication by a scale near the top of the
// range makes it a weight. Group scales are stored relative to their row's scale, which keeps that
// product in range in fp16; the row scale and the powers of two go on the float32 sums.
#pragma once

#include "pair.cuh"

enum class Code { int4, int8, e2m1, e4m3 };
enum class Scale { none, float16, bfloat16, float32, e4m3, e8m0 };

constexpr Code kCode = Code::TM_CODE;
constexpr Scale kScale = Scale::TM_SCALE;
constexpr int kGroup = TM_GROUP;  // 64 if there is one group a row
constexpr bool kHasZeros = TM_ZEROS;
constexpr bool kFp8 = TM_FP8;  // the tokens are FP8: see weights_fp8.cuh

constexpr int kTileRows = 16;
constexpr int kTileK = 64;
constexpr int kSlabTiles = 8;
constexpr int kSlabRows = kSlabTiles * kTileRows;

constexpr bool kIsInteger = kCode == Code::int4 || kCode == Code::int8;
constexpr int kPlanes = kCode == Code::int8 || kCode == Code::e4m3 ? 2 : 1;
constexpr int kTileGroups = kGroup < kTileK ? kTileK / kGroup : 1;
constexpr int kSpanTiles = kGroup > kTileK ? kGroup / kTileK : 1;
constexpr int kScaleBytes = kScale == Scale::none                            ? 0
                            : kScale == Scale::float32                       ? 4
                            : kScale == Scale::e4m3 || kScale == Scale::e8m0 ? 1
                                                                             : 2;

constexpr int kTileCodeBytes = 512 * kPlanes;
constexpr int kTileScaleBytes = kTileRows * kTileGroups * kScaleBytes;
constexpr int kTileZeroBytes = kHasZeros ? kTileRows * kTileGroups : 0;

struct Weights {
  const u8* data;
  i64 expert_bytes;
  i64 scales_offset, zeros_offset, row_scales_offset;
  const void* bias;  // [experts, rows] in the caller's row order, or null
  int bias_type;
  int rows;
  int k_tiles;  // an odd number is stored with one more, of zeros

  TM_DEVICE const u8* base(u32 expert) const { return data + expert * u64(expert_bytes); }

  TM_DEVICE u32 stored_tiles() const { return k_tiles + 1 & ~1; }

  TM_DEVICE u64 first_span(u32 slab) const { return slab * (stored_tiles() / kSpanTiles); }

  TM_DEVICE const u8* codes(int expert, int slab) const {
    return base(expert) + u64(slab * stored_tiles()) * (kSlabTiles * kTileCodeBytes);
  }

  TM_DEVICE const u8* scales(int expert, int slab) const {
    return base(expert) + scales_offset + first_span(slab) * (kSlabTiles * kTileScaleBytes);
  }

  TM_DEVICE const u8* zeros(int expert, int slab) const {
    return base(expert) + zeros_offset + first_span(slab) * (kSlabTiles * kTileZeroBytes);
  }

  TM_DEVICE const float* row_scales(int expert) const {
    return reinterpret_cast<const float*>(base(expert) + row_scales_offset);
  }

  // The biases of kCount neighbouring rows from the even row `row`, which must exist.
  template <int kCount>
  TM_DEVICE void load_bias(float (&out)[kCount], int expert, int row, bool gated) const {
    const auto index = [&](int i) {
      return i64(expert) * rows + (gated ? row / 2 + i / 2 + i % 2 * (rows / 2) : row + i);
    };
    load_floats(out, bias, bias_type, index);
  }
};

constexpr int kScaleExponent = kExponentBias - 1;  // a relative scale is below 2
constexpr int kCodeExponent = kIsInteger            ? kExponentBias - 1 + kMantissaBits
                              : kCode == Code::e2m1 ? kExponentBias - 1
                                                    : kExponentBias - 7;

// What a sum of decoded weights must be multiplied by.
TM_DEVICE float sum_factor(float row_scale) {
  constexpr float kInt4Unit = kHasZeros ? -0x1p9f : 0x1p9f;
  if (kFp8) return row_scale * (0x1p-14f * (kCode == Code::int4 ? kInt4Unit : kCode == Code::e2m1 ? 0x1p6f : 1.0f));
  return row_scale * __int_as_float((127 + kCodeExponent - kScaleExponent) << 23);
}

// Beside wgmma the shifts and masks fill the integer pipe, and the multiplier has room. ptxas would turn a product with
// a power of two back into a shift, unless it cannot see the factor: that kernel's gridDim.y is 1.
TM_DEVICE u32 shift_left(u32 word, int bits) {
#if TM_WGMMA_STEPS
  u32 factor;
  asm("shl.b32 %0, %1, %2;" : "=r"(factor) : "r"(gridDim.y), "r"(bits));
  if (bits) return word * factor;
#endif
  return word << bits;
}

// A pair of small floats: each half of `word` has a sign at bit kSign, and kBits exponent and
// mantissa bits from bit kLow up, of which kFraction are mantissa.
template <int kSign, int kLow, int kBits, int kFraction>
TM_DEVICE Pair widen(u32 word) {
  constexpr int kTarget = kMantissaBits - kFraction;
  constexpr u32 kMask = (((1u << kBits) - 1) << kTarget) * 0x10001u;
  constexpr int kLeft = kTarget > kLow ? kTarget - kLow : 0, kRight = kLow > kTarget ? kLow - kTarget : 0;
  if (kTarget - kLow == 15 - kSign) return shift_left(word, kLeft) & (kSignBits | kMask);
  return (shift_left(word, 15 - kSign) & kSignBits) | (shift_left(word, kLeft) >> kRight & kMask);
}

template <int kBytes>
struct alignas(kBytes < 16 ? kBytes : 16) Bytes {
  u32 words[kBytes / 4];
};

template <>
struct Bytes<2> {
  u16 words[1];
};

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

// The scales of a lane's two rows in one group, times 2^kScaleExponent.
template <int kBytes>
TM_DEVICE Pair decode_scales(const Bytes<kBytes>& stored, int group) {
  constexpr int kRaise = kScaleExponent - 14;  // floats are stored times 2^14, which suits fp16
  constexpr Pair kTop = powers_of_two(kScaleExponent, kScaleExponent);
  if constexpr (kScale == Scale::none) {
    return kTop;
  } else if constexpr (kScale == Scale::e8m0) {
    const u32 as_bf16 = byte_pair(stored, group) << 7;
    return kBf16 ? as_bf16 : to_pair(from_bf16(as_bf16) * 0x1p-112f, from_bf16(as_bf16 >> 16) * 0x1p-112f);
  } else if constexpr (kScale == Scale::e4m3) {
    const Pair tiny = widen<15, 8, 7, 3>(__byte_perm(stored.words[group / 2], 0, group % 2 ? 0x3424 : 0x1404));
    return pair_mul(kBf16 ? pair_mul(tiny, powers_of_two(kRaise, kRaise)) : tiny, kTop);
  } else {
    Pair scales = stored.words[group];
    if constexpr (kScale == Scale::float32) {
      scales = to_pair(__uint_as_float(stored.words[2 * group]), __uint_as_float(stored.words[2 * group + 1]));
    } else if constexpr (kScale == Scale::float16 && kBf16) {
      scales = to_pair(from_fp16(scales), from_fp16(scales >> 16));
    } else if constexpr (kScale == Scale::bfloat16 && !kBf16) {
      scales = to_pair(from_bf16(scales), from_bf16(scales >> 16));
    }
    return kBf16 ? pair_mul(scales, powers_of_two(kRaise, kRaise)) : scales;
  }
}

TM_DEVICE void load_lane_codes(Bytes<16> (&codes)[kPlanes], const u8* tile_codes) {
#pragma unroll
  for (int plane = 0; plane < kPlanes; ++plane)
    codes[plane] = reinterpret_cast<const Bytes<16>*>(tile_codes)[32 * plane + lane_id()];
}

// A lane's scales and zeros as they are stored, by group and then by half.
struct LaneSide {
  Bytes<2 * kTileGroups*(kScaleBytes ? kScaleBytes : 1)> scales = {};
  Bytes<2 * kTileGroups> zeros = {};

  TM_DEVICE LaneSide(const u8* tile_scales, const u8* tile_zeros) {
    if (kScaleBytes) scales = reinterpret_cast<const decltype(scales)*>(tile_scales)[lane_id() / 4];
    if (kHasZeros) zeros = reinterpret_cast<const decltype(zeros)*>(tile_zeros)[lane_id() / 4];
  }
};

// One lane's share of a tile.
struct LaneWeights {
  Bytes<16> codes[kPlanes];
  Pair scales[kTileGroups];
  Pair offsets[kTileGroups];  // integers: minus the zero point, times the scale if symmetric

  TM_DEVICE void load_codes(const u8* tile_codes) { load_lane_codes(codes, tile_codes); }

  TM_DEVICE void load_scales(const u8* tile_scales, const u8* tile_zeros) {
    const LaneSide side(tile_scales, tile_zeros);
    constexpr int kNibble = kCode == Code::int4 ? 4 : 0;  // half 1's nibbles are decoded where they lie
#pragma unroll
    for (int group = 0; group < kTileGroups; ++group) {
      const Pair scale = decode_scales(side.scales, group);
      scales[group] = kNibble ? pair_mul(scale, powers_of_two(0, -kNibble)) : scale;
      if (kHasZeros) {
        offsets[group] = pair_mul(byte_pair(side.zeros, group), powers_of_two(0, kNibble) | kSignBits);
      } else if (kIsInteger) {
        // The zero point is a power of two, so this is exact and a weight is rounded once.
        offsets[group] = pair_mul(scale, (kNibble ? 0x00080008u : 0x00800080u) | kSignBits);
      }
    }
  }

  // Register i of a fragment holds two neighbouring columns of half i % 2.
  TM_DEVICE Pair place(int step, int i) const {
    if constexpr (kPlanes == 1) {
      const u32 word = codes[0].words[step];
      if constexpr (kIsInteger) return word >> 8 * (i / 2) & 0x000f000fu << 4 * (i % 2);
      // These places let bf16 take two of the four with one shift and one mask.
      return i == 0   ? widen<15, 6, 3, 1>(word)
             : i == 1 ? widen<12, 3, 3, 1>(word)
             : i == 2 ? widen<13, 0, 3, 1>(word)
                      : widen<14, 9, 3, 1>(word);
    } else {
      const u32 word = codes[step / 2].words[step % 2 * 2 + i % 2];
      if constexpr (kIsInteger) return __byte_perm(word, 0, i / 2 ? 0x4341 : 0x4240);
      // With the sign repeated above each byte, one shift puts all the bits in place.
      constexpr int kShift = kMantissaBits - 3;
      return shift_left(signed_bytes(word, i / 2), kShift) & (0x8000 | 0x7f << kShift) * 0x10001u;
    }
  }

  // The A operand for columns 16 * step to 16 * step + 15.
  TM_DEVICE void decode(Pair (&fragment)[4], int step) const {
    const int group = step * kTileGroups / 4;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Pair code = place(step, i), scale = broadcast(scales[group], i % 2);
      if (kHasZeros) fragment[i] = pair_mul(pair_add(code, broadcast(offsets[group], i % 2)), scale);
      else if (kIsInteger) fragment[i] = pair_fma(code, scale, broadcast(offsets[group], i % 2));
      else fragment[i] = pair_mul(code, scale);
    }
  }
};
