// Shares a budget of draft tokens among requests. One block takes one request, and a warp counts the
// pairs of the whole batch that come before one of its slots.
#include "sampling/choosing.cuh"

struct Params {
  Rows confidence;
  const void* budget;
  int* verify_lens;
  int budget_is_64_bit;
  int requests, slots;
  float survival_eps;
};

extern "C" __global__ void __launch_bounds__(kThreads) schedule_verify_lens(const __grid_constant__ Params p) {
  release_next_kernel();
  wait_for_previous_kernel();
  const i64 budget =
      p.budget_is_64_bit ? __ldcg(static_cast<const i64*>(p.budget)) : __ldcg(static_cast<const int*>(p.budget));
  int admitted = 0;
  for (int slot = threadIdx.x / 32; slot < p.slots; slot += kThreads / 32) {
    float own = 1.0f;
    for (int s = 0; s <= slot; ++s) own *= p.confidence.at(blockIdx.x, s);
    int before = 0;
    for (int request = lane_id(); request < p.requests; request += 32) {
      float survival = 1.0f;
      for (int first = 0; first < p.slots; first += kBatch) {
        float values[kBatch];
        p.confidence.load(values, request, first, 1, p.slots);
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          const int s = first + i;
          survival *= values[i];
          before +=
              s < p.slots && (survival > own || (survival == own && (s < slot || (s == slot && request < blockIdx.x))));
        }
      }
    }
    before = __reduce_add_sync(kAllLanes, before);
    admitted += own >= p.survival_eps && before < budget;
  }
  admitted = __reduce_add_sync(kAllLanes, across_warps(admitted));
  if (threadIdx.x == 0) p.verify_lens[blockIdx.x] = 1 + admitted;
}
