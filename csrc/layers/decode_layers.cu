// One token through many decoder layers in one launch, with the bits of the kernels that would otherwise run in turn.
//
// Each SM has one block. A layer's stages hand their results to all blocks through memory (mail.cuh), and no barrier
// spans the grid. Weights do not wait for that: a block's fetchers stream them into its multipliers' rings.
//
//   24 multipliers   | q, k, v |           | merge | out | logit | choose | gate and up | down |
//    8 fetchers      |         | attention | out's weights       |        | up's, down's, the next q, k and v's
//
// Work is dealt to however many blocks are running, and the order of no sum depends on their number.

// clang-format off
#include "layers/thread_index.cuh"
// clang-format on

#include "layers/fetch.cuh"
#include "layers/merge.cuh"
#include "layers/route.cuh"

constexpr int kMultiplierRegisters = 56;
constexpr int kFetcherRegisters = 88;

// Each stage asks again, so that no register holds these meanwhile.
TM_DEVICE int warp_index() { return warp_uniform(threadIdx.x / 32); }
TM_DEVICE int fetcher_index() { return warp_index() - kMultipliers; }

TM_DEVICE void run_multiplier(Block& block) {
#if __CUDA_ARCH__ == 900
  shrink_registers<kMultiplierRegisters>();
#endif
  Multiplier multiplier;
#pragma unroll 1
  for (; block.index < block.p.layer_count; ++block.index) {
    const int warp = warp_index();
    block.read_place();
    multiplier.run<Qkv>(block, warp);
    if (block.attends()) sync_threads(kRingsAreFree, kThreads);
    if (block.is_split()) merge(block, warp);
    block.read_place();
    multiplier.run<Out>(block, warp);
    route(block, warp);
    multiplier.run<Up>(block, warp);
    multiplier.run<Down>(block, warp);
  }
}

// A quantized output projection's weights have time, and would slow the queries on their way to attention.
TM_DEVICE void await_own_queries(const Block& block) {
  const int row = Qkv::row_of(block.worker * Qkv::kRoundTiles % Qkv::kTiles, 0);
  receive(reinterpret_cast<const u32*>(block.mail().qkv + row));
}

TM_DEVICE void run_fetcher(Block& block) {
#if __CUDA_ARCH__ == 900
  grow_registers<kFetcherRegisters>();
#endif
  Stream stream;
  prefetch_small_tensors(block, 0, fetcher_index());
#pragma unroll 1
  for (; block.index < block.p.layer_count; ++block.index) {
    block.read_place();
    stream.fetch<Qkv>(block, fetcher_index());
    if (block.attends()) {
      if (block.is_split()) attend<true>(block, fetcher_index());
      else attend<false>(block, fetcher_index());
    }
    block.read_place();
    const int fetcher = fetcher_index();
    if (Out::kIsPacked && !block.attends()) await_own_queries(block);
    stream.fetch<Out>(block, fetcher);
    stream.fetch<Up>(block, fetcher, [&] {
      block.shared.chosen.wait(block.index % 2u);
      sync_threads(kExpertsAreChosen, 32 + kFetcherThreads);  // so the next phase ends only after every such wait
    });
    if (block.index + 1 < block.p.layer_count) prefetch_small_tensors(block, block.index + 1, fetcher);
    stream.fetch<Down>(block, fetcher);
  }
}

template <typename Struct>
TM_DEVICE void copy_structs(Struct* target, const Struct* source, int count) {
  for (int word = threadIdx.x; word < count * int(sizeof(Struct) / 8); word += kThreads)
    reinterpret_cast<u64*>(target)[word] = reinterpret_cast<const u64*>(source)[word];
}

TM_DEVICE void set_up(const Params& p, Shared& shared) {
  copy_structs(shared.layers, p.layers, p.layer_count);
  if (settings::kHasExtras) copy_structs(shared.extras, p.extras, p.layer_count);
  if (threadIdx.x < kMultipliers * kRingPieces) {
    shared.full[threadIdx.x].init(kHasBulkCopy ? 1 : 32);
    shared.empty[threadIdx.x].init(32);
    publish_barriers_to_bulk_copies();
  }
  if (kHiddenChunks + threadIdx.x < sizeof(shared.normalized) / 16) shared.normalized[kHiddenChunks + threadIdx.x] = {};
  if (threadIdx.x == 0) shared.chosen.init(32);
  follow_previous_kernel();
  if (threadIdx.x == 0) call_roll(*p.roll, shared);
  if (threadIdx.x == 32) shared.position = max(-1ll, min(__ldcg(p.position), 1ll << 30));
  __syncthreads();  // all of that is written
}

extern "C" __global__ void __launch_bounds__(kThreads, 1) decode_layers(const __grid_constant__ Params p) {
  extern __shared__ __align__(128) u8 memory[];
  Block block = {p, *reinterpret_cast<Shared*>(memory)};
  set_up(p, block.shared);
  block.read_place();
  if (block.workers == 0) return;
  if (warp_index() < kMultipliers) run_multiplier(block);
  else run_fetcher(block);
}
