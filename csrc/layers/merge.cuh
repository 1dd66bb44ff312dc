// The multipliers' sum over the splits of attend.cuh, in the order of merge_splits.cu.
//
// A block takes a strip of a head, a warp eight splits at a time, and a lane one column.
#pragma once

#include "layers/attend.cuh"
#include "layers/multiply.cuh"

constexpr int kMergeBatch = 8;
constexpr int kStrips = Team<true>::kStrips;
constexpr int kStripColumns = 16 * Team<true>::kStripSteps;

// The sum of the first `count` parts, or of eight.
TM_DEVICE Partial receive_parts(const Part* parts, int count, u32 tag) {
  const int lane = lane_id();
  const u64* own_stat = parts[min(lane / 2, min(count, kMergeBatch) - 1)].stats + lane % 2;
  // Asking for all the sums again and again would hold up their writers. The stats are written last.
  while (tag_of(load_relaxed(own_stat)) != tag) {
  }
  __syncwarp();
  u64 stat;
  u64 sums[kMergeBatch];
  u32 differences;
  do {
    stat = load_relaxed(own_stat);
#pragma unroll
    for (int i = 0; i < kMergeBatch; ++i) sums[i] = load_relaxed(parts[i].sums + lane % kStripColumns);
    differences = 0;
#pragma unroll
    for (int i = 0; i < kMergeBatch; ++i) differences |= i < count ? tag_of(sums[i]) ^ tag : 0;
  } while (differences);
  Partial batch[kMergeBatch];
#pragma unroll
  for (int i = 0; i < kMergeBatch; ++i) {
    const float top = __shfl_sync(kAllLanes, value_of(stat), 2 * i);
    const float total = __shfl_sync(kAllLanes, value_of(stat), 2 * i + 1);
    if (i < count) batch[i] = {top, total, {value_of(sums[i])}};
  }
  return Partial::sum_of(batch);
}

TM_DEVICE void post_merged(const Block& block, int strip, int mergers, float sink) {
  const Shared& shared = block.shared;
  const int lane = lane_id();
  const auto merged = [&](int warp) {
    return Partial{shared.merged_stats[warp].x, shared.merged_stats[warp].y, {shared.merged_sums[warp][lane]}};
  };
  Partial whole = merged(0);
#pragma unroll 1
  for (int first = 1; first < mergers; first += kMergeBatch) {
    Partial batch[kMergeBatch];
#pragma unroll
    for (int i = 0; i < kMergeBatch; ++i) {
      if (first + i < mergers) batch[i] = merged(first + i);
    }
    whole.add(Partial::sum_of(batch));
  }
  const float factor = result_factor(whole, sink);
  const int column = strip % kStrips * kStripColumns + lane;
  u16* head = block.mail().attended + strip / kStrips * kWidth;
  if (lane < kStripColumns && column < kWidth) store_relaxed(head + column, H::to_pair(whole.sums.x * factor, 0.0f));
}

// All multipliers call this.
TM_DEVICE void merge(const Block& block, int warp) {
  constexpr int kAllStrips = kQueryHeads * kStrips;
  const int splits = block.pool().splits;
  const int mergers = min(kMaxMergers, ceil_div(splits, kMergeBatch));
  if (block.attends()) sync_threads(kHasAttended, kThreads);  // asking sooner would slow this block's attention
#pragma unroll 1
  for (int strip = block.worker; strip < kAllStrips; strip += block.workers) {
    const bool posts = warp == kMultipliers - 1;
    const float sink = posts ? load_sink(block, strip / kStrips) : -infinity();
    if (warp < mergers) {
      Partial whole;
#pragma unroll 1
      for (int first = kMergeBatch * warp; first < splits; first += kMergeBatch * mergers)
        whole.add(receive_parts(block.p.parts + strip * splits + first, splits - first, block.index));
      if (lane_id() == 0) block.shared.merged_stats[warp] = {whole.top, whole.total};
      block.shared.merged_sums[warp][lane_id()] = whole.sums.x;
    }
    sync_multipliers();  // every warp's sums are written
    if (posts) post_merged(block, strip, mergers, sink);
    if (strip + block.workers < kAllStrips) sync_multipliers();  // they have been read
  }
}
