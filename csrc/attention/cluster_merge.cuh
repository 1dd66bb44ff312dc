// Splits of the keys that are one cluster add up their results through shared memory, and need no merge_splits.cu.
//
// Each block takes an equal run of the rows' quads, and gets every block's part of those.
#pragma once

#include "attention/partial.cuh"
#include "common/cluster.cuh"

template <int kSplits, int kMostQuads>
struct ClusterMerge {
  static constexpr int kOwnQuads = ceil_div(kMostQuads, kSplits);

  float4 sums[kSplits][kOwnQuads];
  float2 stats[kSplits][kOwnQuads];
  Barrier arrived;

  TM_DEVICE static int own_quads(int split, int quads) { return max(0, min(kOwnQuads, quads - split * kOwnQuads)); }

  // All threads call this first, and `wait_for_cluster` before they send.
  TM_DEVICE void prepare(int split, int quads) {
    if (threadIdx.x == 0) {
      arrived.init(1);
      arrived.arrive_expecting(kSplits * own_quads(split, quads) * (sizeof(float4) + sizeof(float2)));
    }
    enter_cluster();
  }

  TM_DEVICE void send(int split, int index, const Partial& part) {
    const int block = index / kOwnQuads, own = index % kOwnQuads;
    send_to_block(block, &sums[split][own], part.sums, arrived);
    send_to_block(block, &stats[split][own], float2{part.top, part.total}, arrived);
  }

  // Calls finish(index, whole) for this block's quads.
  template <typename Finish>
  TM_DEVICE void receive(int split, int quads, Finish finish) {
    for (int own = threadIdx.x; own < own_quads(split, quads); own += blockDim.x) {
      arrived.wait(0);
      Partial parts[kSplits];
#pragma unroll
      for (int i = 0; i < kSplits; ++i) parts[i] = {stats[i][own].x, stats[i][own].y, sums[i][own]};
      finish(split * kOwnQuads + own, Partial::sum_of(parts));
    }
  }
};
