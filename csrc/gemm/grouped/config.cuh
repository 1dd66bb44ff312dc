// The grouped product's parameters, and the sizes that follow from its settings. See grouped_gemm.cu.
#pragma once

#include "common/wgmma.cuh"
#include "gemm/epilogue.cuh"
#include "gemm/operands.cuh"
#include "gemm/progress.cuh"
#include "gemm/slopes.cuh"
#include "low_rank/factor.cuh"
#include "routing/tiles.cuh"

namespace grouped {

// How it overlaps with the kernels before and after it. See gemm/progress.cuh.
struct Overlap {
  int* reports;         // or null
  const int* awaited;   // the previous product's reports by band; or null
  int reports_by_band;  // at the index of the band's first tile, and not by section
  int awaited_per_tile;
  int guessed_experts;  // it may fetch the weights of so many before the tiles are known
};

struct Params {
  Weights weights;
  Output output;
  Tokens x;
  Factor<const u16> factor;  // with `terms`, if it is adapted
  const u16* terms;
  const TokenTile* tiles;  // null: one dense matrix times `dense_tokens` rows
  const int* tile_count;
  int* next_item;  // this product's own counter, which starts at zero
  // By position in the sorted order. Null stands for the position itself, and for a gain of 1.
  const int* sources;  // the row of x
  const int* targets;  // the row of the output, or -1
  const float* gains;
  Overlap overlap;
  int tile_capacity;  // dense: the number of token tiles
  int dense_tokens;
  int dense_width;  // of a token tile
  int wider_tiles;  // the first ones, which have a step more
  int sections;     // runs of the output's columns, each a matrix of its own. They are finished one after another
  int section_rows;
  int row_blocks;         // of a section
  int tiles_are_settled;  // no running kernel writes them or their count
  u16* kept;              // by position, the products without gain or bias, for the backward pass; or null
  // If it steps back. `output` then takes the activations, or has no data.
  FirstProduct first;
  float* gain_parts;  // [position][slab][4]: see sum_gain_parts.cu
};

// `Tile` is `GroupedTile` of _cuda/tuning/tiles.py, and `Variant` is that of _cuda/gemm/grouped_gemm.py.
template <typename Format, typename Tile, typename Epilogue, typename Variant, int kBlockSharedBytes>
struct Config {
  using F = Format;
  using E = Epilogue;

  static constexpr int kTeams = Tile::kTeams;
  static constexpr int kSlabs = Tile::kSlabs;  // of a team: one for each consumer warpgroup
  static constexpr int kMaxTokens = Tile::kMaxTokens;
  static constexpr int kTokenStep = Tile::kTokenStep;
  static constexpr int kDepth = Tile::kDepth;            // k tiles in a stage
  static constexpr int kWgmmaSteps = Tile::kWgmmaSteps;  // between two waits
  static constexpr int kMaxStages = Tile::kMaxStages;
  static constexpr int kSharedBytes = kBlockSharedBytes;

  static constexpr bool kTransposed = Variant::kTransposed;
  static constexpr bool kAdapted = Variant::kAdapted;
  static constexpr bool kKeeps = Variant::kKeeps;
  static constexpr bool kStepsBack = kTransposed && E::kActivation != Activation::none;  // see step_back.cuh
  static constexpr bool kSplit = Variant::kSplit;
  static constexpr bool kMayBeDense = !(kAdapted || kKeeps || kStepsBack);  // their producers lack the registers
  static constexpr bool kOverlaps = kHasDependentLaunch && !kSplit && !kTransposed;
  static constexpr bool kFetchesAhead = Tile::kFetchesAhead;
  static constexpr bool kScalesGroups = F::kFp8 && !F::kFolded;  // see multiply_fp8.cuh
  static constexpr int kTileSteps = F::kFp8 ? 2 : 4;             // products for a k tile, of 32 bytes of each token
  static constexpr bool kUsesWgmma = kWgmmaSteps > 0;
  static constexpr bool kQuantizesOutput = E::kDestination == Destination::fp8;
  static constexpr Operand kOperand = F::kFoldsExactly ? Operand::e5m2
                                      : F::kFp8        ? Operand::e4m3
                                      : F::H::kBf16    ? Operand::bfloat16
                                                       : Operand::float16;
  using Lane = DecoderFor<F, kUsesWgmma>;

  static constexpr int kProducerWarps = 4 / kTeams;  // of a team
  static constexpr int kProducers = 32 * kProducerWarps;
  static constexpr int kTeamThreads = kProducers + 128 * kSlabs;
  static constexpr int kThreads = 128 * (1 + kTeams * kSlabs);

  static constexpr int kProducerRegisters = Tile::kProducerRegisters;
  static constexpr int kLaunchRegisters = 65536 / kThreads / 8 * 8;
  static constexpr int kConsumerRegisters =
      (kLaunchRegisters * (kThreads / 128) - kProducerRegisters) / (kTeams * kSlabs) / 8 * 8;

  // In a stage: lines of 128 bytes for each token, and the bytes of each slab.
  static constexpr int kLines = kDepth * kTileK * F::kElementBytes / 128;
  static constexpr int kStageSpans = ceil_div(kDepth, F::kSpanTiles);
  static constexpr int kSlabCodeBytes = kDepth * kSlabTiles * F::kTileCodeBytes;
  static constexpr int kSlabScaleBytes = kStageSpans * kSlabTiles * F::kTileScaleBytes;
  static constexpr int kSlabZeroBytes = kStageSpans * kSlabTiles * F::kTileZeroBytes;

  // A low-rank stage puts its factor in the codes' place, and narrow codes leave too little.
  static constexpr int kFactorKTiles = ceil_div(2 * kRankStep * kSlabRows, kSlabTiles* F::kTileCodeBytes);
  static constexpr int kRoomForKTiles = kAdapted && kFactorKTiles > kDepth ? kFactorKTiles : kDepth;

  // The batches of kept products that are on their way. See step_back.cuh.
  static constexpr int kKeptBatches = 2;

  // The length of a result before its activation, and that of the sums in runs of 64.
  TM_DEVICE static int outputs(const Params& p) { return kTransposed ? p.output.width : p.weights.rows; }
  TM_DEVICE static int k_tiles(const Params& p) {
    if (kSplit) return min(share(p), p.weights.k_tiles - first_k_tile(p));
    return kTransposed ? ceil_div(p.weights.rows, kTileK) : p.weights.k_tiles;
  }

  // A split product's k tiles for each block. They hold whole groups.
  TM_DEVICE static int share(const Params& p) { return ceil_div(p.weights.k_tiles, 2 * gridDim.x) * 2; }
  TM_DEVICE static int first_k_tile(const Params& p) { return kSplit ? blockIdx.x * share(p) : 0; }

  static_assert(!F::kFp8 || !(kTransposed || kAdapted || kKeeps), "these take 16-bit tokens");
  static_assert(kProducerWarps >= kSlabs, "a warp copies one slab");
  static_assert(kDepth % F::kSpanTiles == 0 || F::kSpanTiles % kDepth == 0,
                "a stage holds whole groups, or lies in one");
  static_assert(kMaxTokens % kTokenStep == 0 && kTokenStep % 8 == 0, "tensor cores take eight tokens at a time");
  static_assert(E::kDestination != Destination::scattered, "reorder_columns.cu does that for many tokens");
};

}  // namespace grouped
