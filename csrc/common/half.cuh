// Two 16-bit floats in one register, and their tensor-core product.
#pragma once

#include "common/numbers.cuh"

using Pair = u32;

constexpr Pair kSignBits = 0x80008000u;

// One half in both places. Written so that it folds into the operand of the next instruction.
TM_DEVICE Pair broadcast(Pair pair, int half) {
  Pair out;
  if (half == 0) asm("{ .reg .b16 l, h; mov.b32 {l, h}, %1; mov.b32 %0, {l, l}; }" : "=r"(out) : "r"(pair));
  else asm("{ .reg .b16 l, h; mov.b32 {l, h}, %1; mov.b32 %0, {h, h}; }" : "=r"(out) : "r"(pair));
  return out;
}

// Two pairs as the rows of a 2 x 2 matrix; `out` gets its columns.
TM_DEVICE void transpose_pairs(Pair* out, Pair first, Pair second) {
  out[0] = __byte_perm(first, second, 0x5410), out[1] = __byte_perm(first, second, 0x7632);
}

// An instruction whose name holds the type, between `before` and `after`.
#define TM_HALF_ASM(before, after, ...)                        \
  if constexpr (kBf16) asm(before "bf16" after : __VA_ARGS__); \
  else asm(before "f16" after : __VA_ARGS__)

template <FloatType kType>
struct Half {
  static_assert(kType != FloatType::float32, "a pair holds 16-bit floats");
  static constexpr bool kBf16 = kType == FloatType::bfloat16;
  static constexpr int kMantissaBits = kBf16 ? 7 : 10;
  static constexpr int kExponentBias = kBf16 ? 127 : 15;
#if __CUDA_ARCH__ < 900
  static constexpr bool kHasOnlyFma = kBf16;
#else
  static constexpr bool kHasOnlyFma = false;
#endif

  __host__ __device__ static constexpr Pair powers_of_two(int low, int high) {
    return u32(low + kExponentBias) << kMantissaBits | u32(high + kExponentBias) << (16 + kMantissaBits);
  }

  TM_DEVICE static Pair fma(Pair a, Pair b, Pair c) {
    Pair out;
    TM_HALF_ASM("fma.rn.", "x2 %0, %1, %2, %3;", "=r"(out) : "r"(a), "r"(b), "r"(c));
    return out;
  }

  TM_DEVICE static Pair mul(Pair a, Pair b) {
    Pair out;
    if constexpr (kHasOnlyFma) {
      out = fma(a, b, kSignBits);
    } else {
      TM_HALF_ASM("mul.rn.", "x2 %0, %1, %2;", "=r"(out) : "r"(a), "r"(b));
    }
    return out;
  }

  TM_DEVICE static Pair add(Pair a, Pair b) {
    Pair out;
    if constexpr (kHasOnlyFma) {
      out = fma(a, powers_of_two(0, 0), b);
    } else {
      TM_HALF_ASM("add.rn.", "x2 %0, %1, %2;", "=r"(out) : "r"(a), "r"(b));
    }
    return out;
  }

  TM_DEVICE static Pair to_pair(float low, float high) {
    Pair out;
    TM_HALF_ASM("cvt.rn.", "x2.f32 %0, %1, %2;", "=r"(out) : "f"(high), "f"(low));
    return out;
  }

  TM_DEVICE static float to_float(Pair pair, int half) {
    const u16 bits = half ? pair >> 16 : pair;
    return kBf16 ? from_bf16(bits) : from_fp16(bits);
  }

  // sums[16 rows, 8 tokens] += weights[16 rows, 16] * tokens[8 tokens, 16]^T
  TM_DEVICE static void mma(float* sums, const Pair (&weights)[4], Pair tokens_low, Pair tokens_high) {
#define TM_MMA(type)                                                         \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(weights[0]), "r"(weights[1]), "r"(weights[2]), "r"(weights[3]), "r"(tokens_low), "r"(tokens_high))
    if constexpr (kBf16) TM_MMA("bf16");
    else TM_MMA("f16");
#undef TM_MMA
  }
};

#undef TM_HALF_ASM

// The eight floats in 16 bytes.
template <typename H>
struct Eight {
  float values[8];

  TM_DEVICE explicit Eight(uint4 words) {
    const Pair pairs[4] = {words.x, words.y, words.z, words.w};
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] = H::to_float(pairs[i / 2], i % 2);
  }

  TM_DEVICE static uint4 pack(const float (&v)[8]) {
    return {H::to_pair(v[0], v[1]), H::to_pair(v[2], v[3]), H::to_pair(v[4], v[5]), H::to_pair(v[6], v[7])};
  }

  TM_DEVICE void add_to(float (&sums)[8]) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) sums[i] += values[i];
  }

  TM_DEVICE float sum_of_squares() const {
    float sum = 0.0f;
#pragma unroll
    for (int i = 0; i < 8; ++i) sum = fmaf(values[i], values[i], sum);
    return sum;
  }

  // Each value times `factor` and its own gain.
  TM_DEVICE uint4 scaled(float factor, uint4 gains) const {
    Eight out(gains);
#pragma unroll
    for (int i = 0; i < 8; ++i) out.values[i] *= values[i] * factor;
    return pack(out.values);
  }
};
