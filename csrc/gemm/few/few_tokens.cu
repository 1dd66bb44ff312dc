// Quantized products for a handful of tokens, with no sorting and no atomics.
//
// A block computes kTiles tiles of 16 weight rows. Its warps split K (threadIdx.y) and, in the down
// projection, the token's slots (threadIdx.z). Each warp streams its share through a ring of its
// own, so nothing waits on another warp until the partial sums meet, in a fixed order, at the end.
//
//   up     grid (tiles, routes). The first route of an expert takes the next ones along, so the
//          expert is read once. Writes a row for each route.
//   down   grid (tokens, tiles). Sums a token's slots times their routing weights. Tokens that
//          share an expert run side by side, and meet its weights in L2.
//   dense  grid (token blocks, tiles). No routing. It can normalize its tokens, and take up to three
//          matrices, whose tiles follow each other in the grid.
#include "gemm/few/product.cuh"
#include "gemm/few/shared_expert.cuh"
#include "gemm/few/store.cuh"
#include "settings.cuh"

namespace few {

template <typename C>
TM_DEVICE void run_block(const Params& p, int row_block, u8* rings) {
  const int tile = C::kTiles * row_block;
  const int warp = warp_in_block();
  u8* ring = rings + warp * C::kRingBytes;
  Store<C> store(rings);
  if (C::kReleasesFirst) release_next_kernel();

  const Copier<C> copier(p, tile, warp_uniform(threadIdx.y) * p.warp_k_tiles, ring);
  if (C::kRole == Role::dense && !C::kEarly) prefetch_dense<C>(p, tile);
  if (C::kRole == Role::up && !C::kEarly && blockIdx.x + blockIdx.y == 0) p.routing.prefetch(32 * warp + threadIdx.x);
  if (!C::kEarly) follow_previous_kernel();
  const Job<C> job = find_job<C>(p);
  static_assert(4 % C::kTiles == 0, "a thread adds up the same rows of every token");
  const int row = first_row(tile + threadIdx.x / 8 % C::kTiles, threadIdx.x % 8);
  store.prepare(p, job, row);
  SharedDown<C> shared(p, tile);
  const auto after_wait = [&] {
    store.fetch_residuals(p, job, row);
    shared.multiply(p, tile);
  };
  if (warp_uniform(job.expert) >= 0) {
    run_warp<C>(p, job, tile, rings, copier, after_wait);
  } else {
    follow_previous_kernel();
    if (C::kRole == Role::up) return;
    after_wait();
    if (int(threadIdx.x) < 8 * C::kTiles) reinterpret_cast<float2*>(ring)[int(threadIdx.x)] = {};
  }
  shared.add_to(ring);
  store.finish(p, job, row);
}

template <typename C>
TM_DEVICE void run_adapted_up(const Params& p, u8* rings) {
  if (blockIdx.x < p.up_terms.blocks) find_terms<C>(p);
  else run_block<C>(p, blockIdx.x - p.up_terms.blocks, rings);
}

template <typename C>
TM_DEVICE void run_up_with_shared(const Params& p, u8* rings) {
  if (blockIdx.x < p.shared.first_block) run_block<C>(p, blockIdx.x, rings);
  else run_shared_up<C>(p, rings);
}

template <typename C>
TM_DEVICE void run_joined(const Params& p, u8* rings) {
  Params own = p;
  int row_block = blockIdx.y;
  if (row_block >= p.second.first_block) {
    const Joined& part = row_block >= p.third.first_block ? p.third : p.second;
    own.weights = part.weights, own.output.data = part.output, own.output.width = part.weights.rows;
    row_block -= part.first_block;
  }
  run_block<C>(own, row_block, rings);
}

}  // namespace few

using Config = few::Config<Format<settings::Format>, settings::Tile, Epilogue<settings::Epilogue>>;
static_assert(Config::kRingBytes <= settings::kWarpBytes, "the launcher provides this much for each warp");

extern "C" __global__ void __maxnreg__(Config::kRegisters) few_tokens(const __grid_constant__ few::Params p) {
  extern __shared__ __align__(16) u8 rings[];
  if constexpr (Config::kJoined) few::run_joined<Config>(p, rings);
  else if constexpr (Config::kAdapted && Config::kRole == Role::up) few::run_adapted_up<Config>(p, rings);
  else if constexpr (Config::kShared && Config::kRole == Role::up) few::run_up_with_shared<Config>(p, rings);
  else few::run_block<Config>(p, Config::kRole == Role::up ? blockIdx.x : blockIdx.y, rings);
}
