// Two activations (fp16, or bf16 if TM_BF16) in one register, and their tensor-core product.
#pragma once

#include "numbers.cuh"

constexpr bool kBf16 = TM_BF16;

#if TM_BF16
#define TM_TYPE "bf16"
#else
#define TM_TYPE "f16"
#endif

using Pair = u32;

constexpr int kMantissaBits = kBf16 ? 7 : 10;
constexpr int kExponentBias = kBf16 ? 127 : 15;
constexpr Pair kSignBits = 0x80008000u;

__host__ __device__ constexpr Pair powers_of_two(int low, int high) {
  return u32(low + kExponentBias) << kMantissaBits | u32(high + kExponentBias) << (16 + kMantissaBits);
}

TM_DEVICE Pair pair_fma(Pair a, Pair b, Pair c) {
  Pair out;
  asm("fma.rn." TM_TYPE "x2 %0, %1, %2, %3;" : "=r"(out) : "r"(a), "r"(b), "r"(c));
  return out;
}

TM_DEVICE Pair pair_mul(Pair a, Pair b) {
#if TM_BF16 && __CUDA_ARCH__ < 900
  return pair_fma(a, b, kSignBits);
#else
  Pair out;
  asm("mul.rn." TM_TYPE "x2 %0, %1, %2;" : "=r"(out) : "r"(a), "r"(b));
  return out;
#endif
}

TM_DEVICE Pair pair_add(Pair a, Pair b) {
#if TM_BF16 && __CUDA_ARCH__ < 900
  return pair_fma(a, powers_of_two(0, 0), b);
#else
  Pair out;
  asm("add.rn." TM_TYPE "x2 %0, %1, %2;" : "=r"(out) : "r"(a), "r"(b));
  return out;
#endif
}

// One half in both places. Written so that it folds into the operand of the next instruction.
TM_DEVICE Pair broadcast(Pair pair, int half) {
  Pair out;
  if (half == 0) asm("{ .reg .b16 l, h; mov.b32 {l, h}, %1; mov.b32 %0, {l, l}; }" : "=r"(out) : "r"(pair));
  else asm("{ .reg .b16 l, h; mov.b32 {l, h}, %1; mov.b32 %0, {h, h}; }" : "=r"(out) : "r"(pair));
  return out;
}

TM_DEVICE Pair to_pair(float low, float high) {
  Pair out;
  asm("cvt.rn." TM_TYPE "x2.f32 %0, %1, %2;" : "=r"(out) : "f"(high), "f"(low));
  return out;
}

TM_DEVICE float to_float(Pair pair, int half) {
  const u16 bits = half ? pair >> 16 : pair;
  return kBf16 ? from_bf16(bits) : from_fp16(bits);
}

// sums[16 rows, 8 tokens] += weights[16 rows, 16] * tokens[8 tokens, 16]^T
TM_DEVICE void mma(float* sums, const Pair (&weights)[4], Pair tokens_low, Pair tokens_high) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TM_TYPE "." TM_TYPE
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(weights[0]), "r"(weights[1]), "r"(weights[2]), "r"(weights[3]), "r"(tokens_low), "r"(tokens_high));
}
