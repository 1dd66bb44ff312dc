// The parameters of decode_layers.cu, and the sizes that follow from its settings.
#pragma once

#include "attention/cache.cuh"
#include "attention/heads.cuh"
#include "gemm/epilogue.cuh"
#include "gemm/operands.cuh"
#include "settings.cuh"

using OneHead = Head<settings::Heads>;
using H = OneHead::H;
using Sizes = settings::Sizes;

constexpr int kMultipliers = 24;  // warps
constexpr int kFetchers = 8;
constexpr int kMultiplierThreads = 32 * kMultipliers;
constexpr int kFetcherThreads = 32 * kFetchers;
constexpr int kThreads = kMultiplierThreads + kFetcherThreads;
constexpr int kMaxLayers = 64;

constexpr int kHidden = Sizes::kHidden;
constexpr int kInner = Sizes::kInner;
constexpr int kExperts = Sizes::kExperts;
constexpr int kTopK = Sizes::kTopK;
constexpr int kWidth = OneHead::kWidth;
constexpr int kGroup = Sizes::kGroup;
constexpr int kKeyHeads = Sizes::kKeyHeads;
constexpr int kQueryHeads = kKeyHeads * kGroup;
constexpr int kAllHeads = kQueryHeads + 2 * kKeyHeads;

// The hardware barriers.
enum Meeting { kAmongMultipliers = 1, kAmongFetchers, kExpertsAreChosen, kRingsAreFree, kHasAttended, kInFirstTeam };

struct Layer {
  const u8 *q, *k, *v, *out, *gate_up, *down;
  const u16 *attention_norm, *q_norm, *k_norm, *experts_norm, *router;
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
  Pages pages;                               // of the first layer; the others' follow
  const i64* position;
  const float *cos, *sin;
  int window, splits, layer_count;
  float eps, score_scale, branch_scale;
  Layer layers[kMaxLayers];
};

enum class Stage { qkv, out, up, down };

constexpr int kRunTiles = 4;  // a lane takes 16 bytes of the token's columns for so many k tiles

// One of a layer's four products. Its `Settings` are `ProductSettings` of _cuda/layers/plan.py.
//
// An item is a tile of rows times a share of K, for one slot: what a warp of few_tokens.cu takes. A round is as many
// whole tiles as a block multiplies at once, with an item for each multiplier. An item's weights come in pieces.
template <Stage kOwnStage, typename Settings, int kRows, int kOwnColumns>
struct Product {
  using F = Format<typename Settings::Format>;
  using Lane = DecoderFor<F, false>;
  static constexpr Stage kStage = kOwnStage;
  static constexpr int kColumns = kOwnColumns;
  static constexpr int kKTiles = ceil_div(kColumns, kTileK);
  static constexpr int kMatrixTiles = kRows / kTileRows;
  static constexpr int kTiles = kMatrixTiles * (kStage == Stage::up ? kTopK : 1);
  static constexpr int kShareTiles = Settings::kShareTiles;
  static constexpr int kShares = ceil_div(kKTiles, kShareTiles);
  static constexpr int kTileItems = kShares * (kStage == Stage::down ? kTopK : 1);
  static constexpr int kRoundTiles = Settings::kRoundTiles;
  static constexpr int kRounds = ceil_div(kTiles, kRoundTiles);
  static constexpr int kPieceTiles = Settings::kPieceTiles;
  static constexpr int kPieces = ceil_div(kShareTiles, kPieceTiles);
  static constexpr int kEarlySteps = Settings::kEarlySteps;  // of 16 columns, decoded before the token is there
  static constexpr bool kIsRegular = kShareTiles % kRunTiles == 0 && kColumns % (kShareTiles * kTileK) == 0;
  static_assert(kRows % 32 == 0, "tiles share their rows in pairs");
  static_assert(kRoundTiles * kTileItems <= kMultipliers, "a multiplier takes one item of a round");
  static_assert(kRunTiles % kPieceTiles == 0 && kPieceTiles % F::kSpanTiles == 0, "a piece holds whole groups");
  static_assert(kEarlySteps <= 4 * kPieceTiles, "they lie in one piece");

  // A piece: the codes of its k tiles, their scales and zeros, and the row scales of its pair of tiles.
  static constexpr int kSpans = kPieceTiles / F::kSpanTiles;
  static constexpr int kScalesStart = kPieceTiles * F::kTileCodeBytes;
  static constexpr int kZerosStart = kScalesStart + kSpans * F::kTileScaleBytes;
  static constexpr int kRowScalesStart = kZerosStart + kSpans * F::kTileZeroBytes;
  static constexpr int kRowScaleBytes = 2 * kTileRows * 4;
  static_assert(kRowScalesStart + kRowScaleBytes <= settings::kPieceBytes, "a ring has room for any piece");

  struct Item {
    int tile, slot, share;
    bool exists;

    TM_DEVICE Item(u32 round, u32 multiplier) {
      const u32 own = round * kRoundTiles + multiplier / kTileItems;
      exists = multiplier < kRoundTiles * kTileItems && own < kTiles;
      tile = kStage == Stage::up ? own % kMatrixTiles : own;
      slot = kStage == Stage::up ? own / kMatrixTiles : multiplier % kTileItems / kShares;
      share = multiplier % kShares;
    }

    TM_DEVICE int first_k_tile(int piece) const { return share * kShareTiles + piece * kPieceTiles; }

    // How many of `most` k tiles from the piece's start are the item's. Not positive beyond its end.
    TM_DEVICE int k_tiles(int piece, int most = kPieceTiles) const {
      if (kIsRegular) return most;
      return min(min(most, kShareTiles - piece * kPieceTiles), kKTiles - first_k_tile(piece));
    }
  };
};

using Qkv = Product<Stage::qkv, settings::Qkv, kAllHeads * kWidth, kHidden>;
using Out = Product<Stage::out, settings::Out, kHidden, kQueryHeads * kWidth>;
using Up = Product<Stage::up, settings::Up, 2 * kInner, kHidden>;
using Down = Product<Stage::down, settings::Down, kHidden, kInner>;

constexpr int kRingPieces = 3;

// A multiplier's place in its ring, over two turns.
struct Cursor {
  u32 count = 0;

  TM_DEVICE u32 parity() const { return count >= kRingPieces; }
  TM_DEVICE u32 place() const { return count >= kRingPieces ? count - kRingPieces : count; }
  TM_DEVICE void advance() { count = count + 1 == 2 * kRingPieces ? 0 : count + 1; }
};

// See attend.cuh.
constexpr bool kIsSplit = settings::kSplit;
constexpr int kTeams = kIsSplit ? 2 : 1;
constexpr int kTeamWarps = kFetchers / kTeams;
constexpr int kPassStages = 2;
constexpr int kMaxMergers = 16;

struct TeamMemory {
  KeyTile<kWidth> tiles[kPassStages][kTeamWarps];
  HeadTile<kWidth> new_values;  // all rows but the first are zero
  uint4 new_key[kWidth / 8];
  uint4 queries[8][kWidth / 8 + 1];                // padded against bank conflicts
  uint2 weights[kPassStages + 1][kTeamWarps][32];  // of a tile's keys, as the tensor cores take them
  float2 shrinks[kPassStages + 1][kTeamWarps][4];  // of the sums before that tile
  float4 stats[kTeamWarps][4];                     // two queries' top and total
};

struct Shared {
  union {
    alignas(128) u8 rings[kMultipliers * kRingPieces][settings::kPieceBytes];
    TeamMemory teams[kTeams];
  };
  uint4 columns[kMultipliers][32];             // of the token, for a run of k tiles
  uint4 unweighed[Qkv::kShares][32];           // the same before the norm's weight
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
  TM_DEVICE Mail& mail() const { return p.mail[index]; }
  TM_DEVICE const u16* input() const { return index ? p.mail[index - 1].out : p.x; }
  TM_DEVICE u16* output() const { return index + 1 < p.layer_count ? mail().out : p.out; }

  // Attention is dealt from the last block on, since the products may leave those free.
  TM_DEVICE int from_last() const { return workers - 1 - worker; }
  TM_DEVICE bool attends() const { return from_last() < kKeyHeads * p.splits; }
};
