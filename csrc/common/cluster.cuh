// Blocks that run together and write to each other's shared memory (sm_90 and later).
#pragma once

#include "common/ptx.cuh"

// All threads of a cluster call this first. It shows the barriers that they have set up to the other blocks.
TM_DEVICE void enter_cluster() {
  asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed;" ::: "memory");
}

TM_DEVICE void wait_for_cluster() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// Stores to `shared` in the cluster's first block, and reports four bytes to that block's `barrier`.
TM_DEVICE void send_to_first_block(void* shared, u32 word, Barrier& barrier) {
  asm volatile(
      "{ .reg .b32 place, barrier;\n"
      "mapa.shared::cluster.u32 place, %0, 0; mapa.shared::cluster.u32 barrier, %2, 0;\n"
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [place], %1, [barrier]; }" ::"r"(
          shared_address(shared)),
      "r"(word), "r"(shared_address(&barrier))
      : "memory");
}
