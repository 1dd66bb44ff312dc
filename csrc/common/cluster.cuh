// Blocks that run together and write to each other's shared memory (sm_90 and later).
#pragma once

#include "common/ptx.cuh"

// All threads of a cluster call this first. It shows the barriers that they have set up to the other blocks.
TM_DEVICE void enter_cluster() {
  asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed;" ::: "memory");
}

TM_DEVICE void wait_for_cluster() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// Where `shared` lies in another block of the cluster.
TM_DEVICE u32 address_in_block(int block, const void* shared) {
  u32 address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(shared)), "r"(block));
  return address;
}

// These store to `shared` in a block of the cluster, and report their bytes to that block's `barrier`.

TM_DEVICE void send_to_block(int block, float* shared, float value, Barrier& barrier) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %2, [%1];" ::"r"(
                   address_in_block(block, shared)),
               "r"(address_in_block(block, &barrier)), "f"(value)
               : "memory");
}

TM_DEVICE void send_to_block(int block, float2* shared, float2 value, Barrier& barrier) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [%0], {%2, %3}, [%1];" ::"r"(
                   address_in_block(block, shared)),
               "r"(address_in_block(block, &barrier)), "f"(value.x), "f"(value.y)
               : "memory");
}

TM_DEVICE void send_to_block(int block, float4* shared, float4 value, Barrier& barrier) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%2, %3, %4, %5}, [%1];" ::"r"(
                   address_in_block(block, shared)),
               "r"(address_in_block(block, &barrier)), "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w)
               : "memory");
}
