// The parameters of decode_layers.cu, and its shared memory.
#pragma once

#include "attention/cache.cuh"
#include "gemm/epilogue.cuh"
#include "layers/products.cuh"

// The hardware barriers.
enum Meeting { kAmongMultipliers = 1, kAmongFetchers, kExpertsAreChosen, kRingsAreFree, kHasAttended, kInFirstTeam };

struct Layer {
  const u8 *q, *k, *v, *out, *gate_up, *down;
  const u16 *attention_norm, *q_norm, *k_norm, *experts_norm, *router;
};

// What few models have. Any pointer may be null.
struct Extras {
  const u16 *q_bias, *k_bias, *v_bias, *out_bias, *router_bias, *gate_up_bias, *down_bias, *sinks;
  int is_global;
  int place;  // among the layers of its pool
};

// The keys of the layers that have one window.
struct Pool {
  Pages pages;  // of the first such layer; the others' follow
  int window, splits;
};

// What a layer's blocks hand to each other. See mail.cuh.
struct Mail {
  alignas(128) u16 qkv[kAllHeads * kWidth];
  alignas(128) u16 attended[kQueryHeads * kWidth];
  alignas(128) u16 mixed[kHidden];
  alignas(128) u32 logits[kExperts][8];  // apart, since 32 writers of one line hold each other up by 0.5 us
  alignas(128) u16 inner[kTopK * kInner];
  alignas(128) u16 out[kHidden];
};
static_assert(sizeof(Mail) == settings::kMailBytes, "the launcher provides this much for each layer");

struct Roll {
  int arrivals;
  u32 workers;
};

// What one split of the keys has found for a strip of a head's columns, as tagged floats.
struct alignas(32) Part {
  u64 sums[32];
  u64 stats[2];  // top and total
};

struct Params {
  const u16* x;
  u16* out;
  Roll* roll;
  Mail* mail;                                // [layers]
  Part* parts;                               // [heads, strips, splits], and eight more
  Weights q, kv, projection, gate_up, down;  // only their layouts
  Pool local_pool, global_pool;
  const i64* position;
  const float *cos, *sin;
  int layer_count;
  float eps, score_scale, branch_scale, alpha, limit;
  Layer layers[kMaxLayers];
  Extras extras[kMaxLayers];
};

constexpr int kRingPieces = 3;

// A multiplier's place in its ring, over two turns.
struct Cursor {
  u32 count = 0;

  TM_DEVICE u32 parity() const { return count >= kRingPieces; }
  TM_DEVICE u32 place() const { return count >= kRingPieces ? count - kRingPieces : count; }
  TM_DEVICE void advance() { count = count + 1 == 2 * kRingPieces ? 0 : count + 1; }
};

// See attend.cuh.
constexpr int kPassStages = 2;
constexpr int kMaxMergers = 16;

template <int kTeamWarps>
struct TeamMemory {
  KeyTile<kWidth> tiles[kPassStages][kTeamWarps];
  HeadTile<kWidth> new_values;  // all rows but the first are zero
  uint4 new_key[kWidth / 8];
  uint4 queries[8][kWidth / 8 + 1];                // padded against bank conflicts
  uint2 weights[kPassStages + 1][kTeamWarps][32];  // of a tile's keys, as the tensor cores take them
  float2 shrinks[kPassStages + 1][kTeamWarps][4];  // of the sums before that tile
  float4 stats[kTeamWarps][4];                     // two queries' top and total
  float sinks[8];
};

constexpr int kUnweighedChunks = Qkv::kIsPacked ? 32 * Qkv::kShares : kHidden / 8;

struct Shared {
  union {
    alignas(128) u8 rings[kMultipliers * kRingPieces][settings::kPieceBytes];
    TeamMemory<kFetchers> whole_team;
    TeamMemory<kFetchers / 2> split_teams[2];
  };
  uint4 columns[settings::kHeldRuns][32];      // of the token: see the items
  uint4 unweighed[kUnweighedChunks];           // the same before the norm's weight
  uint4 mixed[kHidden / 8];                    // the token after attention
  uint4 router_row[kHidden / 8];               // times the norm's weight
  uint4 normalized[Up::kKTiles * kTileK / 8];  // zeros fill its last k tile
  float2 sums[2][kMultipliers][8];
  float squares[2][Qkv::kShares];
  float2 router_sums[settings::kRouterWarps];
  float2 merged_stats[kMaxMergers];
  float merged_sums[kMaxMergers][32];
  int fetched_experts[2][kTopK];  // by the layer's parity, since an idle fetcher may be a layer behind
  int experts[kTopK];
  float gains[kTopK];
  Barrier chosen;  // racecheck does not follow kExpertsAreChosen, but follows this
  Barrier full[kMultipliers * kRingPieces];
  Barrier empty[kMultipliers * kRingPieces];
  Layer layers[kMaxLayers];
  Extras extras[settings::kHasExtras ? kMaxLayers : 1];
  int worker, workers;
  int position;  // -1 for padding
};
static_assert(sizeof(Shared) <= settings::kSharedBytes, "the launcher provides this much");

// What a warp knows of its block, and the layer that it has reached.
struct Block {
  const Params& p;
  Shared& shared;
  int index = 0;
  int worker, workers;  // among the blocks that answered the roll call

  // Reading these again frees their registers in between, and keeps what follows from them inside the loop.
  TM_DEVICE void read_place() {
    worker = warp_uniform(shared.worker);
    workers = warp_uniform(shared.workers);
  }

  TM_DEVICE const Layer& layer() const { return shared.layers[index]; }
  TM_DEVICE const Extras& extras() const { return shared.extras[index]; }
  TM_DEVICE Mail& mail() const { return p.mail[index]; }
  TM_DEVICE const u16* input() const { return index ? p.mail[index - 1].out : p.x; }
  TM_DEVICE u16* output() const { return index + 1 < p.layer_count ? mail().out : p.out; }

  TM_DEVICE const Pool& pool() const {
    return settings::kHasGlobal && warp_uniform(extras().is_global) ? p.global_pool : p.local_pool;
  }
  TM_DEVICE int place_in_pool() const { return settings::kHasGlobal ? extras().place : index; }
  TM_DEVICE bool is_split() const { return kMaySplit && (!kMayNotSplit || pool().splits > 1); }

  // Attention is dealt from the last block on, since the products may leave those free.
  TM_DEVICE int from_last() const { return workers - 1 - worker; }
  TM_DEVICE bool attends() const { return from_last() < kKeyHeads * pool().splits; }
};

// A block's rounds of the product `P`.
template <typename P>
struct Rounds {
  int first, step;

  // Blocks that attend would be late with unquantized output rows, since attention takes their rings. And where some
  // blocks get one more round, neighbouring products pick different ones.
  TM_DEVICE explicit Rounds(const Block& block) : first(block.worker), step(block.workers) {
    constexpr bool kIsFloatOut = P::kStage == Stage::out && !P::kIsPacked;
    if (kIsFloatOut && !block.is_split() && step > 2 * kKeyHeads) step -= kKeyHeads;
    if (kIsFloatOut && first >= step) first = P::kRounds;
    else if ((kIsFloatOut || P::kStage == Stage::down) && P::kRounds > step) first = step - 1 - first;
  }

  TM_DEVICE int at(u32 nth) const { return first + nth * step; }
};

// The bits of an entry of a bias, which are those of 0 if there is none.
TM_DEVICE u32 load_bias(const u16* bias, u32 index) { return settings::kHasExtras && bias ? __ldcg(bias + index) : 0; }

// The same for the entries of an even row and of the next.
TM_DEVICE Pair load_bias_pair(const u16* bias, u32 row) {
  return settings::kHasExtras && bias ? __ldcg(reinterpret_cast<const u32*>(bias + row)) : 0;
}

// Which of q, k and v has a row of the three together, and where.
struct QkvRow {
  int matrix;
  u32 row;

  TM_DEVICE explicit QkvRow(u32 joint) {
    constexpr u32 kQueryRows = kQueryHeads * kWidth;
    constexpr u32 kKeyRows = kKeyHeads * kWidth;
    matrix = (joint >= kQueryRows) + (joint >= kQueryRows + kKeyRows);
    row = matrix ? joint - kQueryRows - (matrix - 1) * kKeyRows : joint;
  }
};
