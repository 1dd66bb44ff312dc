// Hopper's warpgroup product (sm_90a): 64 weight rows from registers times tokens in shared memory.
#pragma once

#include "common/ptx.cuh"

TM_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

TM_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
TM_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from reading a sum ahead of the wait that completes it.
template <int kCount>
TM_DEVICE void pin(float (&sums)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(sums[i])::"memory");
}

// Keeps the compiler from decoding a fragment after the fence that must follow it.
TM_DEVICE void pin(u32 (&fragment)[4]) {
  asm volatile("" : "+r"(fragment[0]), "+r"(fragment[1]), "+r"(fragment[2]), "+r"(fragment[3])::"memory");
}

// With a plain product between two wgmmas, ptxas wants a second set of registers for the sums.
TM_DEVICE void multiply_in_place(float& sum, float factor) {
  asm volatile("mul.f32 %0, %0, %1;" : "+f"(sum) : "f"(factor));
}

template <int kRegisters>
TM_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
TM_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// Rows of 128 bytes with the 128-byte swizzle; eight rows are 1024 bytes apart. Adding 1 moves 16 bytes.
TM_DEVICE u64 describe_tokens(const void* rows) {
  return (u64(1) << 62 | u64(1024 / 16) << 32 | u64(1) << 16) + shared_address(rows) / 16;
}

enum class Operand { float16, bfloat16, e4m3, e5m2 };  // of the weights. Both FP8 types take E4M3 tokens

template <int kTokens>
struct WgmmaWidth;

// sums[64 rows, kTokens] = (accumulate ? sums : 0) + weights[64 rows, 32 bytes] * tokens[kTokens, 32 bytes]^T
template <Operand kOperand, int kTokens>
TM_DEVICE void wgmma(float* sums, const u32 (&weights)[4], u64 tokens, int accumulate) {
  WgmmaWidth<kTokens>::template run<kOperand>(sums, weights, tokens, accumulate);
}

// The instruction names each register, so every width has its own operand list.
#define TM_SUMS_8(next)
#define TM_SUMS_16(next) TM_SUMS_8(next) next(4, 5, 6, 7)
#define TM_SUMS_24(next) TM_SUMS_16(next) next(8, 9, 10, 11)
#define TM_SUMS_32(next) TM_SUMS_24(next) next(12, 13, 14, 15)
#define TM_SUMS_40(next) TM_SUMS_32(next) next(16, 17, 18, 19)
#define TM_SUMS_48(next) TM_SUMS_40(next) next(20, 21, 22, 23)
#define TM_SUMS_56(next) TM_SUMS_48(next) next(24, 25, 26, 27)
#define TM_SUMS_64(next) TM_SUMS_56(next) next(28, 29, 30, 31)
#define TM_SUMS_72(next) TM_SUMS_64(next) next(32, 33, 34, 35)
#define TM_SUMS_80(next) TM_SUMS_72(next) next(36, 37, 38, 39)
#define TM_SUMS_88(next) TM_SUMS_80(next) next(40, 41, 42, 43)
#define TM_SUMS_96(next) TM_SUMS_88(next) next(44, 45, 46, 47)
#define TM_SUMS_104(next) TM_SUMS_96(next) next(48, 49, 50, 51)
#define TM_SUMS_112(next) TM_SUMS_104(next) next(52, 53, 54, 55)
#define TM_SUMS_120(next) TM_SUMS_112(next) next(56, 57, 58, 59)
#define TM_SUMS_128(next) TM_SUMS_120(next) next(60, 61, 62, 63)
#define TM_SUMS_136(next) TM_SUMS_128(next) next(64, 65, 66, 67)
#define TM_SUMS_144(next) TM_SUMS_136(next) next(68, 69, 70, 71)
#define TM_SUMS_152(next) TM_SUMS_144(next) next(72, 73, 74, 75)
#define TM_SUMS_160(next) TM_SUMS_152(next) next(76, 77, 78, 79)
#define TM_SUMS_168(next) TM_SUMS_160(next) next(80, 81, 82, 83)
#define TM_SUMS_176(next) TM_SUMS_168(next) next(84, 85, 86, 87)
#define TM_SUMS_184(next) TM_SUMS_176(next) next(88, 89, 90, 91)
#define TM_SUMS_192(next) TM_SUMS_184(next) next(92, 93, 94, 95)

#define TM_NAMES(a, b, c, d) ", %" #a ", %" #b ", %" #c ", %" #d
#define TM_OPERANDS(a, b, c, d) , "+f"(sums[a]), "+f"(sums[b]), "+f"(sums[c]), "+f"(sums[d])
// clang-format off
#define TM_WGMMA_ASM(types, flags, n, a, b, c, d, descriptor, flag)                                                 \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #flag ", 0;\n"                                                    \
               "wgmma.mma_async.sync.aligned.m64n" #n types " {%0, %1, %2, %3" TM_SUMS_##n(TM_NAMES) "}, "          \
               "{%" #a ", %" #b ", %" #c ", %" #d "}, %" #descriptor ", p" flags "; }"                              \
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) TM_SUMS_##n(TM_OPERANDS)                \
               : "r"(weights[0]), "r"(weights[1]), "r"(weights[2]), "r"(weights[3]), "l"(tokens), "r"(accumulate))
#define TM_WGMMA(n, ...)                                                                                            \
  template <>                                                                                                       \
  struct WgmmaWidth<n> {                                                                                            \
    template <Operand kOperand>                                                                                     \
    TM_DEVICE static void run(float* sums, const u32 (&weights)[4], u64 tokens, int accumulate) {                   \
      if constexpr (kOperand == Operand::e4m3) TM_WGMMA_ASM("k32.f32.e4m3.e4m3", ", 1, 1", n, __VA_ARGS__);         \
      if constexpr (kOperand == Operand::e5m2) TM_WGMMA_ASM("k32.f32.e5m2.e4m3", ", 1, 1", n, __VA_ARGS__);         \
      if constexpr (kOperand == Operand::float16) TM_WGMMA_ASM("k16.f32.f16.f16", ", 1, 1, 0", n, __VA_ARGS__);     \
      if constexpr (kOperand == Operand::bfloat16) TM_WGMMA_ASM("k16.f32.bf16.bf16", ", 1, 1, 0", n, __VA_ARGS__);  \
    }                                                                                                               \
  };
// clang-format on

TM_WGMMA(8, 4, 5, 6, 7, 8, 9)
TM_WGMMA(16, 8, 9, 10, 11, 12, 13)
TM_WGMMA(24, 12, 13, 14, 15, 16, 17)
TM_WGMMA(32, 16, 17, 18, 19, 20, 21)
TM_WGMMA(40, 20, 21, 22, 23, 24, 25)
TM_WGMMA(48, 24, 25, 26, 27, 28, 29)
TM_WGMMA(56, 28, 29, 30, 31, 32, 33)
TM_WGMMA(64, 32, 33, 34, 35, 36, 37)
TM_WGMMA(72, 36, 37, 38, 39, 40, 41)
TM_WGMMA(80, 40, 41, 42, 43, 44, 45)
TM_WGMMA(88, 44, 45, 46, 47, 48, 49)
TM_WGMMA(96, 48, 49, 50, 51, 52, 53)
TM_WGMMA(104, 52, 53, 54, 55, 56, 57)
TM_WGMMA(112, 56, 57, 58, 59, 60, 61)
TM_WGMMA(120, 60, 61, 62, 63, 64, 65)
TM_WGMMA(128, 64, 65, 66, 67, 68, 69)
TM_WGMMA(136, 68, 69, 70, 71, 72, 73)
TM_WGMMA(144, 72, 73, 74, 75, 76, 77)
TM_WGMMA(152, 76, 77, 78, 79, 80, 81)
TM_WGMMA(160, 80, 81, 82, 83, 84, 85)
TM_WGMMA(168, 84, 85, 86, 87, 88, 89)
TM_WGMMA(176, 88, 89, 90, 91, 92, 93)
TM_WGMMA(184, 92, 93, 94, 95, 96, 97)
TM_WGMMA(192, 96, 97, 98, 99, 100, 101)
