// The packed weights: their formats, and where they lie.
//
// torch_marlin/_weights/tile_bytes.py writes this layout. A tile is 16 rows by 64 columns; eight tiles
// make a slab of 128 rows. An expert holds, each indexed by slab first:
//
//   codes       [slab][k tile][tile]            see below
//   scales      [slab][k span][tile][lane / 4]  a span is a k tile or a group, whichever is longer
//   zeros       as the scales                   zero points of one byte, or minima in the scales' type
//   row scales  [row]                           float32
//
// A tile's codes are cut into planes of 4, 2 and 1 bits, each [lane]. At 4 bits a lane has a word for each step of 16
// columns. At 2 and 1 bits, two and four steps share the nibbles of a word. Codes of 8 bits stay whole, with two steps
// in each of two planes.
//
// With superblocks, `scales` and `zeros` hold a float for each 128 columns, and a tile's planes are followed by its
// groups' multipliers of these, each [lane / 4][group][half]. Multipliers of 4 bits share a byte, the scale's low.
//
// A lane holds two rows ("halves") of its tile. Tiles 2w and 2w + 1 share 32 rows, so that a lane
// which multiplies both ends with four neighbouring rows: row = 32w + 4 * (lane / 4) + 2 * (tile % 2) + half.
// In a gated weight, half 0 is a gate row and half 1 its up row.
#pragma once

#include "common/half.cuh"
#include "formats/codes.cuh"

constexpr int kTileRows = 16;
constexpr int kTileK = 64;
constexpr int kSlabTiles = 8;
constexpr int kSlabRows = kSlabTiles * kTileRows;

// The row that half 0 of a lane's quad holds in a tile.
TM_DEVICE int first_row(u32 tile, u32 quad) { return tile / 2 * 32 + 4 * quad + tile % 2 * 2; }

// The formats of a product's two operands. `Settings` is `FormatSettings` of _cuda/gemm/operands.py.
template <typename Settings>
struct Format : WeightFormat<Settings> {
  using W = WeightFormat<Settings>;
  static constexpr int kGroup = Settings::kGroup;     // or superblock; 64 if there is one group a row
  static constexpr bool kFp8 = Settings::kFp8;        // the tokens are FP8; otherwise they are `H`
  static constexpr bool kFolded = Settings::kFolded;  // they are FP8 with one scale each: see decode_folded.cuh
  using H = Half<Settings::kDtype>;

  static constexpr int kElementBytes = kFp8 ? 1 : 2;  // of a token
  static constexpr bool kFoldsExactly = kFolded && W::kCode == Code::e2m1 && W::kScale == Scale::e8m0;
  static constexpr int kTileGroups = kGroup < kTileK ? kTileK / kGroup : 1;
  static constexpr int kSpanTiles = kGroup > kTileK ? kGroup / kTileK : 1;
  static constexpr int kTileScaleBytes = kTileRows * kTileGroups * W::kScaleBytes;
  static constexpr int kTileZeroBytes = kTileRows * kTileGroups * W::kZeroBytes;

  // A quad's four lanes hold the same rows. With four groups in a tile, each works out the scales of one for all.
  static constexpr bool kSharesGroups = W::kMultiplied == 4;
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

// A lane's scales and zeros as they are stored, by group and then by half.
template <typename F>
struct LaneSide {
  Bytes<2 * F::kTileGroups*(F::kScaleBytes ? F::kScaleBytes : 1)> scales = {};
  Bytes<2 * F::kTileGroups*(F::kZeroBytes ? F::kZeroBytes : 1)> zeros = {};

  LaneSide() = default;

  TM_DEVICE LaneSide(const u8* tile_scales, const u8* tile_zeros, int quad = lane_id() / 4) {
    if (F::kScaleBytes) scales = reinterpret_cast<const decltype(scales)*>(tile_scales)[quad];
    if (F::kZeroBytes) zeros = reinterpret_cast<const decltype(zeros)*>(tile_zeros)[quad];
  }
};
