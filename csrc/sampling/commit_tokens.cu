// Moves each request on by the tokens of its verdict, and reports them with their scores. One warp takes one request.
#include "sampling/choosing.cuh"

struct Params {
  const i64* tokens;
  Rows scores;
  const bool* active;  // or null
  i64* anchors;
  i64* positions;
  double* report;
  i64 anchor_stride, counter_stride, position_stride;
  i64 report_request_stride, report_slot_stride, report_score_stride;
  int slots, counters;
  u32 columns;
};

// It lets no later kernel start early, so that those may take the positions for settled.
extern "C" __global__ void __launch_bounds__(32) commit_tokens(const __grid_constant__ Params p) {
  const i64 request = blockIdx.x;
  wait_for_previous_kernel();
  const bool is_active = !p.active || __ldcg(reinterpret_cast<const u8*>(p.active) + request);
  int count = 0;
  i64 last = 0;
  for (int first = 0; first < p.slots; first += 32) {
    const int slot = first + lane_id();
    const i64 token = slot < p.slots ? __ldcg(p.tokens + request * p.slots + slot) : -1;
    const u32 ends = __ballot_sync(kAllLanes, !is_active || count < first || u64(token) >= p.columns);
    const int taken = ends ? __ffs(ends) - 1 : 32;
    if (taken) last = __shfl_sync(kAllLanes, token, taken - 1);
    count += taken;
    if (slot >= p.slots) continue;
    double* entry = p.report + request * p.report_request_stride + slot * p.report_slot_stride;
    entry[0] = slot < count ? token : -1;
    entry[p.report_score_stride] = slot < count ? p.scores.at(request * p.slots + slot, token) : 0.0f;
  }
  if (!count) return;
  if (lane_id() == 0) p.anchors[request * p.anchor_stride] = last;
  for (int counter = lane_id(); counter < p.counters; counter += 32)
    p.positions[counter * p.counter_stride + request * p.position_stride] += count;
}
