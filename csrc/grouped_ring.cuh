// The grouped product's configuration, parameters and shared memory. See grouped_gemm.cu.
#pragma once

#include "activation.cuh"
#include "tiles.cuh"
#include "tokens.cuh"
#if TM_WGMMA_STEPS
#include "wgmma.cuh"
#endif

constexpr int kTeams = TM_TEAMS;
constexpr int kSlabs = TM_SLABS;  // of a team: one for each consumer warpgroup
constexpr int kMaxTokens = TM_MAX_TOKENS;
constexpr int kTokenStep = TM_TOKEN_STEP;
constexpr int kDepth = TM_DEPTH;  // k tiles in a stage

constexpr int kProducerWarps = 4 / kTeams;  // of a team
constexpr int kProducers = 32 * kProducerWarps;
constexpr int kTeamThreads = kProducers + 128 * kSlabs;
constexpr int kThreads = 128 * (1 + kTeams * kSlabs);
constexpr int kLines = kDepth * kTileK * kElementBytes / 128;  // of 128 bytes, for each token in a stage
constexpr int kStageSpans = ceil_div(kDepth, kSpanTiles);
static_assert(kProducerWarps >= kSlabs, "a warp copies one slab");
static_assert(kDepth % kSpanTiles == 0 || kSpanTiles % kDepth == 0, "a stage holds whole groups, or lies in one");
static_assert(kMaxTokens % kTokenStep == 0 && kTokenStep % 8 == 0, "tensor cores take eight tokens at a time");

struct Params {
  Weights weights;
  Output output;
  float* output_scales;  // if the output is FP8
  Tokens x;
  const TokenTile* tiles;  // null: one dense matrix times `dense_tokens` rows
  int* tile_count;         // see publish_tile_count
  // By position in the sorted order. Null stands for the position itself, and for a gain of 1.
  const int* sources;  // the row of x
  const int* targets;  // the row of the output, or -1
  const float* gains;
  int tile_capacity;
  int dense_tokens;
  int row_blocks;
  int tiles_are_settled;  // the previous kernel did not write them
};
static_assert(sizeof(Params) == TM_PARAMS_BYTES, "the launcher packs this struct");

// One token tile times one block of kSlabs slabs, over all of K.
struct alignas(16) Item {
  int expert;
  int slab;
  int first;
  int count;  // -1 tells the consumers that the work is done
};

struct Column {
  int target;
  float gain;
};

// Beside a stage's tokens. An item's first stage fills in `item`, and its last one the rest.
struct alignas(16) StageWeights {
  u8 codes[kSlabs][kDepth][kSlabTiles][kTileCodeBytes];
  float row_scales[kSlabs * kSlabRows];
  Column columns[kMaxTokens];
  float token_scales[kFp8 ? kMaxTokens : 4];
  Item item;
  u8 side[kSlabs * kStageSpans * kSlabTiles * (kTileScaleBytes + kTileZeroBytes) + 16];

  TM_DEVICE u8* scales(int slab) { return side + slab * kStageSpans * kSlabTiles * kTileScaleBytes; }
  TM_DEVICE u8* zeros(int slab) { return scales(kSlabs) + slab * kStageSpans * kSlabTiles * kTileZeroBytes; }
};

// Chunk c of token t lies at c ^ (t % 8), as wgmma's 128-byte swizzle wants.
struct alignas(1024) StageTokens {
  uint4 chunks[kLines][kMaxTokens][8];
};

// Where a team's warps agree on the scales of an FP8 output.
struct Exchange {
  alignas(16) u16 largest[8][kFp8 ? kMaxTokens : 2];
  float inverses[2][kFp8 ? kMaxTokens : 2];
};

__host__ __device__ constexpr int smaller(int a, int b) { return a < b ? a : b; }

constexpr int kFittingStages = (TM_SHARED_BYTES / kTeams / 1024 * 1024 - sizeof(Exchange) - 16) /
                               (sizeof(StageTokens) + sizeof(StageWeights) + 16);

// Each team has its share of the 15 free hardware barriers: these, if it uses them, and one a stage.
enum TeamBarrier { kExchangeBarrier, kClaimBarrier };
constexpr int kTeamBarriers = 15 / kTeams, kOwnBarriers = kFp8 || kProducerWarps > 1 ? 2 : 0;

// More bytes in flight than the memory needs only make some SMs starve others.
constexpr int kStages = smaller(smaller(kFittingStages, TM_MAX_STAGES), kTeamBarriers - kOwnBarriers);
static_assert(kStages >= 2, "this tile does not fit the device's shared memory");

TM_DEVICE int team_barrier(int team, int which) { return 1 + team * kTeamBarriers + which; }

// Consumers arrive here once they have read the stage, and producers wait here before they fill it again.
TM_DEVICE int empty_barrier(int team, int stage) { return team_barrier(team, kOwnBarriers + stage); }

struct Ring {
  StageTokens tokens[kStages];
  StageWeights weights[kStages];
  Exchange exchange;
  int claimed[2];  // passes an item from one producer to the others
  Barrier full[kStages];
};
static_assert(kTeams * sizeof(Ring) <= TM_SHARED_BYTES, "the launcher provides this much");

struct Cursor {
  int stage = 0;
  u32 parity = 0;

  TM_DEVICE void advance() {
    if (++stage == kStages) {
      stage = 0;
      parity ^= 1;
    }
  }
};
