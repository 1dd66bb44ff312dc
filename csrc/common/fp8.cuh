// Quantizing a group of activations to 8 bits. Every step is one correctly rounded float32 operation.
#pragma once

#include "common/numbers.cuh"

constexpr float kE4m3Max = 448.0f;
constexpr u32 kNanBits = 0x7fc00000u;

// The larger magnitude, or NaN if either is. The bits of such values order as unsigned integers.
TM_DEVICE float larger_magnitude(float a, float b) { return larger(fabsf(a), fabsf(b)); }

// Correctly rounded for what a scale can be, which spares the branches of a general division.
TM_DEVICE float inverse_of(float scale) {
  const float rough = fast_reciprocal(scale);
  return fmaf(rough, fmaf(-scale, rough, 1.0f), rough);
}

// NaN for a group that holds a NaN or an infinity, which turns all its codes into NaN.
TM_DEVICE float group_scale(float largest, float floor, float largest_code, bool power_of_two) {
  const float bounded = fmaxf(largest, floor), rough = __fmul_rn(bounded, 1.0f / largest_code);
  const float scale = fmaf(fmaf(-rough, largest_code, bounded), 1.0f / largest_code, rough);  // bounded / largest_code
  const u32 rounded_up = (__float_as_uint(scale) + 0x7fffffu) & 0x7f800000u;
  return __uint_as_float(__float_as_uint(largest) >= 0x7f800000u ? kNanBits
                         : power_of_two                          ? rounded_up
                                                                 : __float_as_uint(scale));
}

TM_DEVICE u32 to_e4m3(float a, float b, float c, float d) {
  u32 codes = 0;
#if __CUDA_ARCH__ >= 890
  asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;\n"
      "mov.b32 %0, {low, high}; }"
      : "=r"(codes)
      : "f"(a), "f"(b), "f"(c), "f"(d));
#else
  __trap();  // the launcher refuses FP8 on these GPUs
#endif
  return codes;
}

// FP8 activations inside the expert layer: groups of 128, each run of 16 in the order of formats/decode_fp8.cuh.
constexpr int kTokenGroup = 128;

TM_DEVICE float token_scale(float largest) { return group_scale(largest, 1e-10f, kE4m3Max, false); }

__host__ __device__ constexpr int fragment_place(int column) {
  return (column & ~15) | (column & 7) << 1 | (column >> 3 & 1);
}
