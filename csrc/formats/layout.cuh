// The packed weights: their formats, and where they lie.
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
#pragma once

#include "common/half.cuh"

enum class Code { int4, int8, e2m1, e4m3 };
enum class Scale { none, float16, bfloat16, float32, e4m3, e8m0 };

constexpr int kTileRows = 16;
constexpr int kTileK = 64;
constexpr int kSlabTiles = 8;
constexpr int kSlabRows = kSlabTiles * kTileRows;

// The formats of a product's two operands. `Settings` is `FormatSettings` of _cuda/gemm/operands.py.
template <typename Settings>
struct Format {
  static constexpr Code kCode = Settings::kCode;
  static constexpr Scale kScale = Settings::kScale;
  static constexpr int kGroup = Settings::kGroup;  // 64 if there is one group a row
  static constexpr bool kHasZeros = Settings::kHasZeros;
  static constexpr bool kFp8 = Settings::kFp8;        // the tokens are FP8; otherwise they are `H`
  static constexpr bool kFolded = Settings::kFolded;  // they are FP8 with one scale each: see decode_folded.cuh
  using H = Half<Settings::kDtype>;

  static constexpr int kElementBytes = kFp8 ? 1 : 2;  // of a token
  static constexpr bool kIsInteger = kCode == Code::int4 || kCode == Code::int8;
  static constexpr bool kFoldsExactly = kFolded && kCode == Code::e2m1 && kScale == Scale::e8m0;
  static constexpr int kPlanes = kCode == Code::int8 || kCode == Code::e4m3 ? 2 : 1;
  static constexpr int kTileGroups = kGroup < kTileK ? kTileK / kGroup : 1;
  static constexpr int kSpanTiles = kGroup > kTileK ? kGroup / kTileK : 1;
  static constexpr int kScaleBytes = kScale == Scale::none                            ? 0
                                     : kScale == Scale::float32                       ? 4
                                     : kScale == Scale::e4m3 || kScale == Scale::e8m0 ? 1
                                                                                      : 2;

  static constexpr int kTileCodeBytes = 512 * kPlanes;
  static constexpr int kTileScaleBytes = kTileRows * kTileGroups * kScaleBytes;
  static constexpr int kTileZeroBytes = kHasZeros ? kTileRows * kTileGroups : 0;
};

struct Weights {
  const u8* data;
  i64 expert_bytes;
  i64 scales_offset, zeros_offset, row_scales_offset;
  const void* bias;  // [experts, rows] in the caller's row order, or null
  FloatType bias_type;
  int rows;
  int k_tiles;  // an odd number is stored with one more, of zeros

  TM_DEVICE const u8* base(u32 expert) const { return data + expert * u64(expert_bytes); }

  TM_DEVICE u32 stored_tiles() const { return k_tiles + 1 & ~1; }

  template <typename F>
  TM_DEVICE u64 first_span(u32 slab) const {
    return slab * (stored_tiles() / F::kSpanTiles);
  }

  template <typename F>
  TM_DEVICE const u8* codes(int expert, int slab) const {
    return base(expert) + u64(slab * stored_tiles()) * (kSlabTiles * F::kTileCodeBytes);
  }

  template <typename F>
  TM_DEVICE const u8* scales(int expert, int slab) const {
    return base(expert) + scales_offset + first_span<F>(slab) * (kSlabTiles * F::kTileScaleBytes);
  }

  template <typename F>
  TM_DEVICE const u8* zeros(int expert, int slab) const {
    return base(expert) + zeros_offset + first_span<F>(slab) * (kSlabTiles * F::kTileZeroBytes);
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

template <int kBytes>
struct alignas(kBytes < 16 ? kBytes : 16) Bytes {
  u32 words[kBytes / 4];
};

template <>
struct Bytes<2> {
  u16 words[1];
};

template <int kPlanes>
TM_DEVICE void load_lane_codes(Bytes<16> (&codes)[kPlanes], const u8* tile_codes) {
#pragma unroll
  for (int plane = 0; plane < kPlanes; ++plane)
    codes[plane] = reinterpret_cast<const Bytes<16>*>(tile_codes)[32 * plane + lane_id()];
}

// A lane's scales and zeros as they are stored, by group and then by half.
template <typename F>
struct LaneSide {
  Bytes<2 * F::kTileGroups*(F::kScaleBytes ? F::kScaleBytes : 1)> scales = {};
  Bytes<2 * F::kTileGroups> zeros = {};

  LaneSide() = default;

  TM_DEVICE LaneSide(const u8* tile_scales, const u8* tile_zeros, int quad = lane_id() / 4) {
    if (F::kScaleBytes) scales = reinterpret_cast<const decltype(scales)*>(tile_scales)[quad];
    if (F::kHasZeros) zeros = reinterpret_cast<const decltype(zeros)*>(tile_zeros)[quad];
  }
};
