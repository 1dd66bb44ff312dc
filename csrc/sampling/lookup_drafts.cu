// Finds a text's end earlier in the text, and copies what followed there. One block takes one request, and its threads
// share the places at which a match could end.
#include "sampling/choosing.cuh"

struct Params {
  const i64* text;
  const i64* positions;
  i64* tokens;
  i64* lengths;
  i64 row_stride;
  int columns, drafts, longest;
};

extern "C" __global__ void __launch_bounds__(kThreads) lookup_drafts(const __grid_constant__ Params p) {
  release_next_kernel();
  wait_for_previous_kernel();
  const i64* text = p.text + blockIdx.x * p.row_stride;
  const i64 position = __ldcg(p.positions + blockIdx.x);
  const int last = position < 0 ? 0 : position < p.columns ? int(position) : p.columns - 1;
  const i64 anchor = __ldcg(text + last);
  u64 best = 0;  // the match's length, and its end
  for (int first = threadIdx.x; first < last; first += kBatch * kThreads) {
    i64 ends[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) ends[i] = __ldcg(text + min(first + i * kThreads, last));
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int end = first + i * kThreads;
      if (end >= last || ends[i] != anchor) continue;
      int length = 1;
      while (length < p.longest && length <= end && __ldcg(text + end - length) == __ldcg(text + last - length))
        ++length;
      best = max(best, u64(length) << 32 | end);
    }
  }
  best = block_max(best);
  const int period = best ? last - int(u32(best)) : 1;
  for (int i = threadIdx.x; i < p.drafts; i += kThreads)
    p.tokens[i64(blockIdx.x) * p.drafts + i] = __ldcg(text + last - period + 1 + i % period);
  if (threadIdx.x == 0) p.lengths[blockIdx.x] = best >> 32;
}
