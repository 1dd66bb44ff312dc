// A team's shared memory and barriers. See grouped_gemm.cu.
#pragma once

#include "gemm/grouped/config.cuh"

namespace grouped {

// One token tile times one block of kSlabs slabs, over all of K.
struct alignas(16) Item {
  int expert;
  int slab;
  int first;
  int count;  // -1 tells the consumers that the work is done
};

// An item as its producers see it.
struct Job {
  Item item;
  int section;
  int band;  // the index of its first tile
  int band_tiles;
};

constexpr int kPlannedJobs = 16;

// The items that a team has finished and not yet reported, all for one counter.
struct alignas(8) Report {
  int counter;
  int items;
};

struct Column {
  int target;
  float gain;
};

// Beside a stage's tokens. An item's first stage fills in `item`, `report` and `unit`, and its last one the rest.
template <typename C>
struct alignas(16) StageWeights {
  u8 codes[C::kSlabs][C::kRoomForKTiles][kSlabTiles][C::F::kTileCodeBytes];
  float row_scales[C::kSlabs * kSlabRows];
  Column columns[C::kMaxTokens];
  float token_scales[C::F::kFp8 ? C::kMaxTokens : 4];
  Item item;
  u8 side[C::kSlabs * (C::kSlabScaleBytes + C::kSlabZeroBytes) + 4];  // some formats have neither
  float unit;                                                         // see transposed.cuh
  Report report;                                                      // due before this item

  TM_DEVICE u8* scales(int slab) { return side + slab * C::kSlabScaleBytes; }
  TM_DEVICE u8* zeros(int slab) { return scales(C::kSlabs) + slab * C::kSlabZeroBytes; }
};

// Chunk c of token t lies at c ^ (t % 8), as wgmma's 128-byte swizzle wants.
template <typename C>
struct alignas(1024) StageTokens {
  uint4 chunks[C::kLines][C::kMaxTokens][8];
};

// Where a team's warps agree on the scales of an FP8 output.
template <typename C>
struct Exchange {
  alignas(16) u16 largest[8][C::kScalesGroups ? C::kMaxTokens : 2];
  float inverses[2][C::kScalesGroups ? C::kMaxTokens : 2];
};

// Each consumer's own kept products, for four tokens in each batch.
template <typename C, bool = C::kStepsBack>
struct KeptProducts {
  uint4 chunks[C::kKeptBatches][4][128 * C::kSlabs];
};

template <typename C>
struct alignas(16) KeptProducts<C, false> {};

enum TeamBarrier { kExchangeBarrier, kClaimBarrier };

template <typename C>
struct Ring {
  using Jobs = Job[C::kProducerWarps][kPlannedJobs];
  static constexpr int kFittingStages =
      (C::kSharedBytes / C::kTeams / 1024 * 1024 - sizeof(Exchange<C>) - sizeof(KeptProducts<C>) - sizeof(Jobs) - 16) /
      (sizeof(StageTokens<C>) + sizeof(StageWeights<C>) + 16);

  // Each team has its share of the 15 free hardware barriers: a TeamBarrier's two, if it uses them, and one a stage.
  static constexpr int kBarriers = 15 / C::kTeams, kOwnBarriers = C::F::kFp8 || C::kProducerWarps > 1 ? 2 : 0;

  // More bytes in flight than the memory needs only make some SMs starve others.
  static constexpr int kStages = smaller(smaller(kFittingStages, C::kMaxStages), kBarriers - kOwnBarriers);
  static_assert(kStages >= 2, "this tile does not fit the device's shared memory");

  StageTokens<C> tokens[kStages];
  StageWeights<C> weights[kStages];
  Exchange<C> exchange;
  KeptProducts<C> kept;
  Jobs jobs;
  int claimed[2];  // passes an item from one producer to the others
  Barrier full[kStages];

  TM_DEVICE static int team_barrier(int team, int which) { return 1 + team * kBarriers + which; }

  // Consumers arrive here once they have read the stage, and producers wait here before they fill it again.
  TM_DEVICE static int empty_barrier(int team, int stage) { return team_barrier(team, kOwnBarriers + stage); }
};

template <typename C>
struct Cursor {
  int stage = 0;
  u32 parity = 0;

  TM_DEVICE void advance() {
    if (++stage == Ring<C>::kStages) {
      stage = 0;
      parity ^= 1;
    }
  }
};

}  // namespace grouped
