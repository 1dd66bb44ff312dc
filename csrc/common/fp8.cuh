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

TM_DEVICE u32 fp16_to_e4m3(u32 first_pair, u32 second_pair) {
  u32 codes;
  asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f16x2 low, %1; cvt.rn.satfinite.e4m3x2.f16x2 high, %2;\n"
      "mov.b32 %0, {low, high}; }"
      : "=r"(codes)
      : "r"(first_pair), "r"(second_pair));
  return codes;
}

TM_DEVICE void e4m3_to_fp16(u32 (&pairs)[2], u32 codes) {
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
      : "=r"(pairs[0]), "=r"(pairs[1])
      : "r"(codes));
}

// sums[16 rows, 8 tokens] += weights[16 rows, 32] * tokens[8 tokens, 32]^T. The weights are E4M3 or E5M2.
template <bool kE5m2 = false>
TM_DEVICE void mma_fp8(float* sums, const u32 (&weights)[4], u32 tokens_low, u32 tokens_high) {
#define TM_MMA(type)                                                              \
  asm("mma.sync.aligned.m16n8k32.row.col.f32." type                               \
      ".e4m3.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                \
      : "r"(weights[0]), "r"(weights[1]), "r"(weights[2]), "r"(weights[3]), "r"(tokens_low), "r"(tokens_high))
  if constexpr (kE5m2) TM_MMA("e5m2");
  else TM_MMA("e4m3");
#undef TM_MMA
}

// FP8 activations inside the expert layer: groups of 128, each run of 16 in the order of formats/decode_fp8.cuh.
constexpr int kTokenGroup = 128;

TM_DEVICE float token_scale(float largest) { return group_scale(largest, 1e-10f, kE4m3Max, false); }

__host__ __device__ constexpr int fragment_place(int column) {
  return (column & ~15) | (column & 7) << 1 | (column >> 3 & 1);
}
