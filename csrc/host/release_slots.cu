// Gives up the cache that claim_slots.cu took, once the call's other kernels have ended. One thread does it.
#include "common/ptx.cuh"

struct Params {
  int* lock;
  const int* has_lock;
  int* holders;
  int forgotten;  // all slots, if the call failed and may not have filled those that it claimed
};

extern "C" __global__ void release_slots(const __grid_constant__ Params p) {
  follow_previous_kernel();
  if (!__ldcg(p.has_lock)) return;
  for (int slot = 0; slot < p.forgotten; ++slot) p.holders[slot] = -1;
  __threadfence();  // the next owner, on any stream, sees this call's slots
  atomicExch(p.lock, 0);
}
