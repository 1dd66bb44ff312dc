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
// sm_90a multiplies all but the narrowest tiles with wgmma, and copies weights in bulk. Other GPUs use
// mma.sync, and before sm_90 16-byte copies, on the same weights and the same ring.
#if TM_FP8
#include "grouped_multiply_fp8.cuh"
#else
#include "grouped_multiply.cuh"
#endif
#include "grouped_producer.cuh"
#include "grouped_store.cuh"

constexpr bool kQuantizesOutput = kFp8 && kActivation != Activation::none;

// Takes the narrowest product that holds the item's tokens: 8, then multiples of kTokenStep.
template <int kTokens = 8>
TM_DEVICE void compute_item(Consumer& consumer) {
  if constexpr (kTokens < kMaxTokens) {
    if (consumer.item.count > kTokens) return compute_item<kTokens / kTokenStep * kTokenStep + kTokenStep>(consumer);
  }
  Sums<kTokens> sums = {};
#if TM_FP8
  Products<kTokens> products = {};
  consumer.for_each_stage([&] { multiply_stage<kTokens>(consumer, sums, products); });
  if constexpr (kQuantizesOutput) return store_quantized<kTokens>(consumer, sums);
#else
  consumer.for_each_stage([&] { multiply_stage<kTokens>(consumer, sums); });
#endif
  store_floats<kTokens>(consumer, sums);
}

TM_DEVICE void consume(Consumer consumer) {
  consumer.ring.full[0].wait(0);
  for (Item& item = consumer.item;; consumer.next_stage()) {
    item = consumer.stage().item;
    item.count = warp_uniform(item.count);
    item.slab = warp_uniform(item.slab);
    if (item.count < 0) return;
    // The last block of rows may have no slab for this warpgroup.
    if (kSlabs == 1 || kQuantizesOutput || (item.slab + consumer.slab) * kSlabRows < consumer.p.weights.rows)
      compute_item(consumer);
    else consumer.for_each_stage([] {});
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, 1) grouped_gemm(const __grid_constant__ Params p) {
  extern __shared__ Ring rings[];
  if (threadIdx.x < kTeams * kStages) {
    rings[threadIdx.x / kStages].full[threadIdx.x % kStages].init(kProducers + kProducerWarps);
    publish_barriers_to_bulk_copies();
  }
  __syncthreads();

#if TM_WGMMA_STEPS
  constexpr int kLaunchRegisters = 65536 / kThreads / 8 * 8, kProducerRegisters = TM_PRODUCER_REGISTERS;
  constexpr int kConsumerRegisters =
      (kLaunchRegisters * (kThreads / 128) - kProducerRegisters) / (kTeams * kSlabs) / 8 * 8;
#endif
  const int warp = warp_uniform(threadIdx.x / 32);
  if (warp < 4) {
#if TM_WGMMA_STEPS
    shrink_registers<kProducerRegisters>();
#endif
    const int team = warp / kProducerWarps;
    if (team < kTeams) Producer{p, rings[team], team, int(threadIdx.x % kProducers), warp % kProducerWarps}.run();
  } else {
#if TM_WGMMA_STEPS
    grow_registers<kConsumerRegisters>();
#endif
    const int group = warp / 4 - 1;
    consume({p, rings[group / kSlabs], group / kSlabs, group % kSlabs, warp % 4});
  }
}
