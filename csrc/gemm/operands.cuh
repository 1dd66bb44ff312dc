// What a product multiplies: its tokens, and the decoder that suits them.
#pragma once

#include "formats/decode.cuh"
#include "formats/decode_affine.cuh"
#include "formats/decode_folded.cuh"
#include "formats/decode_fp8.cuh"

// Rows of 16-bit floats, or what quantize_tokens.cu or quantize_rows.cu writes.
struct Tokens {
  const u8* data;
  const float* scales;  // FP8: [row][128 columns], or [row]
  u32 row_bytes;
  int valid_bytes;  // of a row; the rest of a k tile counts as zero

  TM_DEVICE const u8* row(u32 index) const { return data + u64(index) * row_bytes; }

  TM_DEVICE const float* scales_of(u32 row) const { return scales + u64(row) * (row_bytes / 128); }
};

// One of several matrices that multiply the same tokens, from block `first_block` on.
struct Joined {
  Weights weights;
  u16* output;
  int first_block;
};

template <typename F, bool kBesideWgmma>
using HalfDecoderFor = Either<F::kHasMinima || F::kMultiplied != 0, LaneWeightsAffine<F>, LaneWeights<F, kBesideWgmma>>;

template <typename F, bool kBesideWgmma>
using DecoderFor = Either<F::kFolded, LaneWeightsFolded<F, kBesideWgmma>,
                          Either<F::kFp8, LaneWeightsFp8<F>, HalfDecoderFor<F, kBesideWgmma>>>;
