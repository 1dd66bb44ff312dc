// Accepts drafts while they equal the target's best tokens, after summarize_rows.cu. One block takes
// one request, and a warp one row.
#include "sampling/verdict.cuh"

struct Params {
  Verdict verdict;
  const Summary* summaries;
  int chunks;
};

extern "C" __global__ void __launch_bounds__(kThreads) verify_greedy(const __grid_constant__ Params p) {
  release_next_kernel();
  wait_for_previous_kernel();
  const int trial = p.verdict.on_trial(), rows = p.verdict.slots + 1;
  u64 stop = 0;  // the first row that ends the run, and its token
  for (int row = threadIdx.x / 32; row < rows; row += kThreads / 32) {
    const i64 draft = row < rows - 1 ? p.verdict.draft(row) : -1;
    u64 best = 0;
#pragma unroll 4
    for (int chunk = lane_id(); chunk < p.chunks; chunk += 32) {
      best = max(best, __ldcg(&p.summaries[(i64(blockIdx.x) * rows + row) * p.chunks + chunk].best));
    }
    const int token = column_of(warp_max(best));
    if (row == trial || draft != token) stop = max(stop, u64(~u32(row)) << 32 | token);
  }
  stop = block_max(stop);
  p.verdict.write(~u32(stop >> 32), u32(stop));
}
