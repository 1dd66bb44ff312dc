// Which expert a warp multiplies, and by which tokens. See few_tokens.cu.
#pragma once

#include "gemm/few/config.cuh"

namespace few {

template <typename C>
struct Job {
  int expert;  // -1: nothing to do
  int count;
  int first;
  u64 routes;  // up: a bit for each route

  // The route (or, if dense, the token) in a column of the product.
  TM_DEVICE int member(int column) const {
    if (C::kRole != Role::up || C::kMaxTokens == 1) return first + column;
    u64 rest = routes;
#pragma unroll
    for (int i = 1; i < C::kMaxTokens; ++i) {
      if (i <= column) rest &= rest - 1;
    }
    return __ffsll(rest) - 1;
  }

  TM_DEVICE u32 row_of_x(const Params& p, int column) const {
    const u32 own = member(column);
    return C::kRole == Role::up ? own * p.row_per_route >> 16 : own;
  }
};

template <typename C>
TM_DEVICE Job<C> find_job(const Params& p) {
  constexpr int kMaxTokens = C::kMaxTokens;
  if (C::kRole == Role::dense) {
    const int first = blockIdx.x * kMaxTokens;
    return {0, min(kMaxTokens, p.tokens - first), first, 0};
  }
  if (C::kRole == Role::down) {
    const int route = blockIdx.x * p.routing.top_k + threadIdx.z;
    return {p.routing.expert_of(route), 1, route, 0};
  }
  const int route = blockIdx.y;
  if (kMaxTokens == 1) return {p.routing.expert_of(route), 1, route, 0};
  const uint2 low_id = p.routing.load_id(int(threadIdx.x)), high_id = p.routing.load_id(32 + int(threadIdx.x));
  const int low = p.routing.local_expert(low_id), high = p.routing.local_expert(high_id);
  const int expert = __shfl_sync(kAllLanes, route < 32 ? low : high, route);
  const u64 same = __ballot_sync(kAllLanes, low == expert) | u64(__ballot_sync(kAllLanes, high == expert)) << 32;
  const u64 later = same >> route << route;
  const bool leads = __popcll(same ^ later) % u32(kMaxTokens) == 0;
  return {leads ? expert : -1, min(kMaxTokens, __popcll(later)), route, later};
}

}  // namespace few
