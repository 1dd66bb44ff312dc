// The experts' norm, the router's logits and the choice of experts, with the bits of fused_router.cu.
//
// A block finds one expert's logit at a time. Every block chooses for itself, which saves handing the choice on.
#pragma once

#include "layers/multiply.cuh"
#include "routing/choose_narrow.cuh"

constexpr int kRouterWarps = settings::kRouterWarps;
constexpr int kRouterChunks = 4 * settings::kRouterSteps;  // of eight columns, that a warp takes at a time
constexpr int kHiddenChunks = kHidden / 8;
static_assert(kHiddenChunks <= kMultiplierThreads, "a thread holds a chunk of the token");

// This warp's share of the logit, and of the token's squares.
TM_DEVICE float2 multiply_router_row(const Shared& shared, int warp) {
  float sums[4] = {};
  Squares squares;
#pragma unroll 1
  for (int first = kRouterChunks * warp; first < kHiddenChunks; first += kRouterChunks * kRouterWarps) {
#pragma unroll
    for (int step = 0; step < settings::kRouterSteps; ++step) {
      const int chunk = first + 4 * step + lane_id() % 4;
      const bool exists = kHiddenChunks % kRouterChunks == 0 || chunk < kHiddenChunks;
      const uint4 token = exists ? shared.mixed[chunk] : uint4{};
      const uint4 row = exists ? shared.router_row[chunk] : uint4{};
      squares.add<H>({token.x, token.y, token.z, token.w});
      H::mma(sums, {row.x, 0, row.y, 0}, token.x, token.y);
      H::mma(sums, {row.z, 0, row.w, 0}, token.z, token.w);
    }
    if (kHiddenChunks <= kRouterChunks * kRouterWarps) break;
  }
  return {sums[0], squares.products[0]};
}

// Posts the expert's sort key, if there is such an expert, and normalizes the token. No key is 0, so keys are inverted.
TM_DEVICE void find_logit(const Block& block, int warp, int expert) {
  Shared& shared = block.shared;
  const Layer& layer = block.layer();
  const int chunk = threadIdx.x;
  const bool has_chunk = chunk < kHiddenChunks;
  const bool posts = chunk == kMultiplierThreads - 32 && expert < kExperts;
  const u32 bias = posts ? load_bias(block.extras().router_bias, expert) : 0;
  uint4 gains = {};
  uint4 token = {};
  if (has_chunk) {
    gains = __ldcg(reinterpret_cast<const uint4*>(layer.experts_norm) + chunk);
    const uint4 row =
        __ldcg(reinterpret_cast<const uint4*>(layer.router + min(expert, kExperts - 1) * kHidden) + chunk);
    token = receive(reinterpret_cast<const uint4*>(block.mail().mixed) + chunk);
    shared.mixed[chunk] = token;
    shared.router_row[chunk] = weighed(row, gains);
  }
  sync_multipliers();  // the token and the row are written
  if (warp < kRouterWarps) {
    const float2 sums = multiply_router_row(shared, warp);
    if (lane_id() == 0) shared.router_sums[warp] = sums;
  }
  sync_multipliers();  // every warp's sums are written
  if (!has_chunk && !posts) return;
  float2 total = {};
#pragma unroll
  for (int i = 0; i < kRouterWarps; ++i) total = {total.x + shared.router_sums[i].x, total.y + shared.router_sums[i].y};
  const float factor = norm_factor(block.p, total.y);
  const float logit = H::to_float(H::to_pair(fmaf(total.x, factor, H::to_float(bias, 0)), 0.0f), 0);
  if (posts) store_relaxed(block.mail().logits[expert], ~key_of(logit, expert));
  if (has_chunk) shared.normalized[chunk] = Eight<H>(token).scaled(factor, gains);
}

// The fetchers get the experts before this warp works out their gains.
TM_DEVICE void choose(const Block& block) {
  constexpr int kLaneKeys = ceil_div(kExperts, 32);
  Shared& shared = block.shared;
  const int lane = lane_id();
  const auto* posted = block.mail().logits + lane;
  u32 keys[kLaneKeys];
  u32 least;
  do {
    least = ~0u;
#pragma unroll
    for (int i = 0; i < kLaneKeys; ++i) {
      keys[i] = 0;
      if (32 * i + 32 > kExperts && 32 * i + lane >= kExperts) continue;
      keys[i] = ~load_relaxed(posted[32 * i]);
      least = min(least, keys[i]);
    }
  } while (least == 0);
  const TopKeys top = find_top_keys<kTopK>(keys);
  if (lane < kTopK) shared.fetched_experts[block.index % 2u][lane] = expert_of(top.own);
  shared.chosen.arrive();
  sync_threads(kExpertsAreChosen, 32 + kFetcherThreads);
  store_top_keys<kTopK>({shared.experts, shared.gains, false, block.p.branch_scale}, 0, top);
}

// All multipliers call this. It leaves the normalized token, the experts and their gains in shared memory.
TM_DEVICE void route(const Block& block, int warp) {
  int expert = block.worker;
  do {
    find_logit(block, warp, expert);
    expert += block.workers;
  } while (expert < kExperts);
  if (warp == kMultipliers - 2) choose(block);
  sync_multipliers();  // those are written
}
