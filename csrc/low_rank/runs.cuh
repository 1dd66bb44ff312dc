// An expert's positions are cut into runs, so that a popular expert is not left to a few blocks.
//
//   positions   0         R         2R        3R        4R          R = kRunPositions
//   experts     |  0  |             1           |   2   |
//   runs        |first|  first  |  later  |later| first |
//   slots                 |    0    |    1    |    2    |
//
// Later runs start at least R apart, so each has a slot of its own: the one that it starts in.
#pragma once

#include "common/ptx.cuh"

constexpr int kRunPositions = 512;  // 320 to 512 are as fast, on an H100 with Qwen3-30B's layer at 4,096 tokens

struct Run {
  int expert, first, count;
};

// `extent` is an expert's first position, and their number.
TM_DEVICE int later_runs(int2 extent) { return (extent.y - 1) / kRunPositions; }

TM_DEVICE int first_slot(int2 extent) { return extent.x / kRunPositions; }

TM_DEVICE Run run_of(int expert, int2 extent, int index) {
  const int before = index * kRunPositions;
  return {expert, extent.x + before, min(extent.y - before, kRunPositions)};
}

// The run in a slot, or one with no positions. The whole warp calls this.
TM_DEVICE Run run_in_slot(const int2* extents, int experts, int slot) {
  int found = -1;
#pragma unroll 4
  for (int expert = lane_id(); expert < experts; expert += 32) {
    const int2 extent = __ldcg(extents + expert);
    if (u32(slot - first_slot(extent)) < u32(later_runs(extent))) found = expert;
  }
  found = __reduce_max_sync(kAllLanes, found);
  if (found < 0) return {};
  const int2 extent = __ldcg(extents + found);
  return run_of(found, extent, 1 + slot - first_slot(extent));
}
