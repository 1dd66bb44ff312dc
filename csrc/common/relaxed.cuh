// Loads and stores that running blocks may race on. They go to L2, and order nothing else.
#pragma once

#include "common/ptx.cuh"

TM_DEVICE u32 load_relaxed(const u32* source) {
  u32 out;
  asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(out) : "l"(source) : "memory");
  return out;
}

TM_DEVICE u64 load_relaxed(const u64* source) {
  u64 out;
  asm volatile("ld.relaxed.gpu.global.u64 %0, [%1];" : "=l"(out) : "l"(source) : "memory");
  return out;
}

// Each word is loaded whole, but the four need not be loaded at once.
TM_DEVICE uint4 load_relaxed(const uint4* source) {
  uint4 out;
  asm volatile("ld.relaxed.gpu.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(out.x), "=r"(out.y), "=r"(out.z), "=r"(out.w)
               : "l"(source)
               : "memory");
  return out;
}

TM_DEVICE void store_relaxed(u16* target, u16 bits) {
  asm volatile("st.relaxed.gpu.global.u16 [%0], %1;" ::"l"(target), "h"(bits) : "memory");
}

TM_DEVICE void store_relaxed(u32* target, u32 bits) {
  asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" ::"l"(target), "r"(bits) : "memory");
}

TM_DEVICE void store_relaxed(u64* target, u64 bits) {
  asm volatile("st.relaxed.gpu.global.u64 [%0], %1;" ::"l"(target), "l"(bits) : "memory");
}
