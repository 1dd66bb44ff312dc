// The quantized product for tokens sorted by expert, and for a dense matrix with many tokens.
//
// One persistent block for each SM holds kTeams independent teams. A team is a ring of stages in
// shared memory, producer warps that fill it, and kSlabs consumer warpgroups of 128 weight rows
// each. Few tokens an expert want several small teams, which keep the memory busy; many want one
// large team, which keeps the tensor cores busy. docs/architecture.md draws it.
//
// Weights are the A operand, decoded in registers, and tokens the B operand, so the product's width
// follows each tile's token count. A column's sum never depends on the other columns or on the
// width: a token gets the same bits in any batch.
//
// A layer's second product starts on the bands that the first has finished, and reports its own sections to the sum
// (gemm/progress.cuh).
//
// Backward passes run it on the transposed weights (transposed.cuh), LoRA adds stages (low_rank.cuh), and a dense
// product with few items splits K (split.cuh). In training a layer's first product also keeps its plain sums, and
// the transposed down product takes the gradient on through the activation (step_back.cuh).
//
// sm_90a multiplies all but the narrowest tiles with wgmma, and copies weights in bulk. Other GPUs use
// mma.sync, and before sm_90 16-byte copies, on the same weights and the same ring.
#include "gemm/grouped/low_rank.cuh"
#include "gemm/grouped/multiply.cuh"
#include "gemm/grouped/multiply_fp8.cuh"
#include "gemm/grouped/pipeline_fp8.cuh"
#include "gemm/grouped/producer.cuh"
#include "gemm/grouped/step_back.cuh"
#include "gemm/grouped/store.cuh"
#include "settings.cuh"

namespace grouped {

template <typename C, int kTokens>
TM_DEVICE void compute_item(Consumer<C>& consumer, RoundedSums<C>& rounded) {
  Sums<kTokens> sums = {};
  if constexpr (kHasFp8Pipeline<C>) {
    Fp8Pipeline<C, kTokens>{consumer, sums}.run();
  } else if constexpr (C::kScalesGroups) {
    Products<kTokens> products = {};
    consumer.for_each_stage([&] { multiply_stage_fp8<C, kTokens>(consumer, sums, products); });
  } else if constexpr (C::kUsesWgmma) {
    WgmmaPipeline<C, kTokens>{consumer, sums}.run();
  } else {
    consumer.for_each_stage([&] { multiply_stage_mma<C, kTokens>(consumer, sums); });
  }
  LaneRows<C> rows(consumer);
  if constexpr (C::kAdapted) {
    rows.scale(sums);
    consumer.for_each_low_rank_stage([&] { add_low_rank<C, kTokens>(consumer, sums); });
  }
  if constexpr (C::kKeeps) keep_products<C, kTokens>(consumer, rows, sums);
  if constexpr (C::kQuantizesOutput) store_quantized<C, kTokens>(consumer, rows, sums);
  else if constexpr (C::kSplit) store_split<C, kTokens>(consumer, rows, sums);
  else if constexpr (C::kStepsBack) rounded.template take<kTokens>(rows, sums);
  else store_floats<C, kTokens>(consumer, rows, sums);
}

// Takes the narrowest product that holds the item's tokens: 8, then multiples of kTokenStep. It bisects, since each
// jump over a product's code misses the instruction cache.
template <typename C, int kFirst = 8 / C::kTokenStep, int kLast = C::kMaxTokens / C::kTokenStep>
TM_DEVICE void choose_width(Consumer<C>& consumer, RoundedSums<C>& rounded) {
  constexpr int kMiddle = (kFirst + kLast) / 2, kTokens = kMiddle ? kMiddle * C::kTokenStep : 8;
  if constexpr (kFirst == kLast) compute_item<C, kTokens>(consumer, rounded);
  else if (consumer.item.count <= kTokens) choose_width<C, kFirst, kMiddle>(consumer, rounded);
  else choose_width<C, kMiddle + 1, kLast>(consumer, rounded);
}

template <typename C>
TM_DEVICE void consume(Consumer<C> consumer) {
  consumer.wait_for_stage();
  for (Item& item = consumer.item;; consumer.next_stage()) {
    item = consumer.stage().item;
    item.count = warp_uniform(item.count);
    item.slab = warp_uniform(item.slab);
    if constexpr (C::kOverlaps) {
      const Report report = consumer.stage().report;
      if (report.items) report_items(consumer.p.overlap.reports + report.counter, report.items);
    }
    if (item.count < 0) return;
    if (C::kTransposed) consumer.unit = consumer.stage().unit;
    // The last block of rows may have no slab for this warpgroup.
    if (C::kSlabs == 1 || C::kQuantizesOutput || (item.slab + consumer.slab) * kSlabRows < C::outputs(consumer.p)) {
      RoundedSums<C> rounded;
      if constexpr (C::kStepsBack) StepLane<C>(consumer).fetch_first_batches();
      choose_width<C>(consumer, rounded);
      if constexpr (C::kStepsBack) StepLane<C>(consumer).step_back(rounded);
    } else {
      consumer.for_each_stage([] {});
      consumer.for_each_low_rank_stage([] {});
    }
    if (C::kSplit) return;
  }
}

template <typename C>
TM_DEVICE void run_block(const Params& p, Ring<C>* rings) {
  constexpr int kStages = Ring<C>::kStages;
  static_assert(C::kTeams * sizeof(Ring<C>) <= C::kSharedBytes, "the launcher provides this much");
  if (threadIdx.x < C::kTeams * kStages) {
    rings[threadIdx.x / kStages].full[threadIdx.x % kStages].init(C::kProducers + C::kProducerWarps);
    publish_barriers_to_bulk_copies();
  }
  __syncthreads();

  const int warp = warp_uniform(threadIdx.x / 32);
  if (warp < 4) {
    if constexpr (C::kUsesWgmma) shrink_registers<C::kProducerRegisters>();
    const int team = warp / C::kProducerWarps;
    if (team < C::kTeams)
      Producer<C>{p, rings[team], team, int(threadIdx.x % C::kProducers), warp % C::kProducerWarps}.run();
  } else {
    if constexpr (C::kUsesWgmma) grow_registers<C::kConsumerRegisters>();
    const int group = warp / 4 - 1, team = group / C::kSlabs;
    consume<C>({p, rings[team], team, group % C::kSlabs, warp % 4});
  }
}

}  // namespace grouped

using Config = grouped::Config<Format<settings::Format>, settings::Tile, Epilogue<settings::Epilogue>,
                               settings::Variant, settings::kSharedBytes>;

extern "C" __global__ void __launch_bounds__(Config::kThreads, 1)
    grouped_gemm(const __grid_constant__ grouped::Params p) {
  extern __shared__ grouped::Ring<Config> rings[];
  grouped::run_block<Config>(p, rings);
}
