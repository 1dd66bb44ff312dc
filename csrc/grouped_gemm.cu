// The quantized product for tokens sorted by expert, and for a dense matrix with many tokens.
//
// One persistent block for each SM holds kTeams independent teams. A team is a ring of stages in
// shared memory, producer warps that fill it, and kSlabs consumer warpgroups of 128 weight rows
// each. Few tokens an expert want several small teams, which keep the memory busy; many want one
// large team, which keeps the tensor cores busy.
//
// Weights are the A operand, decoded in registers, and tokens the B operand, so the product's width
// follows each tile's token count. A column's sum never depends on the other columns or on the
// width: a token gets the same bits in any batch.
//
// sm_90a multiplies with wgmma and copies weights in bulk. Other GPUs use mma.sync, and before
// sm_90 16-byte copies, on the same weights and the same ring.
#include "grouped_consumer.cuh"
#include "grouped_producer.cuh"

extern "C" __global__ void __launch_bounds__(kThreads, 1) grouped_gemm(const __grid_constant__ Params p) {
  extern __shared__ Ring rings[];
  if (threadIdx.x < kTeams * kStages) {
    Ring& ring = rings[threadIdx.x / kStages];
    ring.full[threadIdx.x % kStages].init(kProducers + kProducerWarps);
    ring.empty[threadIdx.x % kStages].init(4 * kSlabs);
    publish_barriers_to_bulk_copies();
  }
  __syncthreads();

#if TM_WGMMA_STEPS
  constexpr int kLaunchRegisters = 65536 / kThreads / 8 * 8, kProducerRegisters = TM_PRODUCER_REGISTERS;
  constexpr int kConsumerRegisters = (kLaunchRegisters * (kThreads / 128) - kProducerRegisters) / (kTeams * kSlabs) / 8 * 8;
#endif
  const int warp = warp_uniform(threadIdx.x / 32);
  if (warp < 4) {
#if TM_WGMMA_STEPS
    shrink_registers<kProducerRegisters>();
#endif
    const int team = warp / kProducerWarps;
    if (team < kTeams) Producer{p, rings[team], int(threadIdx.x % kProducers), warp % kProducerWarps}.run(team);
  } else {
#if TM_WGMMA_STEPS
    grow_registers<kConsumerRegisters>();
#endif
    const int group = warp / 4 - 1;
    Consumer{p, rings[group / kSlabs], group % kSlabs, warp % 4}.run();
  }
}
