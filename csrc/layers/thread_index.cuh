// In the code after this header, each use of threadIdx reads it anew.
//
// The compiler would otherwise work out every stage's addresses before the loop over the layers, and spill them.
#pragma once

#if __CUDA_ARCH__ >= 900
__device__ __forceinline__ uint3 read_thread_index() {
  unsigned x;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(x));
  __builtin_assume(x < 1024);
  return {x, 0, 0};
}

#define threadIdx read_thread_index()
#endif
