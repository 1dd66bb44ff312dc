// The products' input: rows of 16-bit floats, or what quantize_tokens.cu writes.
#pragma once

#include "weights.cuh"

constexpr int kElementBytes = kFp8 ? 1 : 2;

struct Tokens {
  const u8* data;
  const float* scales;  // FP8: [row][128 columns]
  u32 row_bytes;
  int valid_bytes;  // of a row; the rest of a k tile counts as zero

  TM_DEVICE const float* scales_of(u32 row) const { return scales + u64(row) * (row_bytes / 128); }
};
