// What a product multiplies: its tokens, and the decoder that suits them.
#pragma once

#include "formats/decode.cuh"
#include "formats/decode_fp8.cuh"

// Rows of 16-bit floats, or what quantize_tokens.cu writes.
struct Tokens {
  const u8* data;
  const float* scales;  // FP8: [row][128 columns]
  u32 row_bytes;
  int valid_bytes;  // of a row; the rest of a k tile counts as zero

  TM_DEVICE const float* scales_of(u32 row) const { return scales + u64(row) * (row_bytes / 128); }
};

template <typename F, bool kBesideWgmma, bool kFp8 = F::kFp8>
struct DecoderFor {
  using Type = LaneWeights<F, kBesideWgmma>;
};

template <typename F, bool kBesideWgmma>
struct DecoderFor<F, kBesideWgmma, true> {
  using Type = LaneWeightsFp8<F>;
};
