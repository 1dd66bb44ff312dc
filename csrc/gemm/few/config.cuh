// The few-token product's parameters, and the sizes that follow from its settings. See few_tokens.cu.
#pragma once

#include "formats/decode_widened.cuh"
#include "gemm/epilogue.cuh"
#include "gemm/fusion.cuh"
#include "gemm/operands.cuh"
#include "low_rank/factor.cuh"
#include "quantize/raw_tokens.cuh"
#include "routing/routing.cuh"

enum class Role { up, down, dense };

namespace few {

// These two are for low_rank.cuh.
struct UpTerms {
  float* data;  // [routes, rank]
  Factor<const u16> a;
  int blocks;
};

struct DownTerms {
  const float* data;  // [routes, parts, rank]
  Factor<const u16> b;
  int parts;
};

// An expert with a slot lies there, and not among the weights. See host/claim_slots.cu.
struct Cache {
  const int* slot_of;
  const u8* slots;

  // The bytes from the expert's place among the weights to where it is.
  TM_DEVICE u64 shift(const Weights& weights, int expert) const {
    const int slot = __ldca(slot_of + expert);
    return slot < 0 ? 0 : u64(slots + slot * weights.expert_bytes) - u64(weights.base(expert));
  }
};

// For shared_expert.cuh.
struct SharedExpert {
  const u16 *gate, *up;  // [width, hidden]
  const u16* down;       // [hidden, width]
  const u16* weigher;    // [hidden], or null
  u16* inner;            // [width]
  float* gain;           // from the weigher
  int width, hidden;
  float scale;
  int first_block;  // of its own, along the up product's x
};

struct Params {
  Weights weights;
  Routing routing;
  Output output;
  Tokens x;
  const u8* places;  // of a scattered output: for each expert, the place of each column as 16 bits
  i64 places_expert_bytes;
  int tokens;
  int warp_k_tiles;   // holds whole groups
  int row_per_route;  // up: 2^16 / (routes that share a row of x), rounded up
  Residual residual;
  Norm norm;
  Joined second, third;
  UpTerms up_terms;
  DownTerms down_terms;
  Cache cache;
  SharedExpert shared;
  RawTokens raw;  // in the place of x, for an FP8 product
};

// `Tile` is `FewTile` of _cuda/tuning/tiles.py.
template <typename Format, typename Tile, typename Epilogue>
struct Config {
  using F = Format;
  using E = Epilogue;
  static constexpr bool kWidens = F::kFp8 && F::kBits == 4;  // see decode_widened.cuh
  using Lane = Either<kWidens, LaneWeightsWidened<F>, DecoderFor<F, false>>;

  static constexpr Role kRole = Tile::kRole;
  static constexpr int kMaxTokens = Tile::kMaxTokens;
  static constexpr int kTiles = Tile::kTiles;
  static constexpr int kStages = Tile::kStages;
  static constexpr int kMaxWarps = Tile::kMaxWarps;
  static constexpr int kRegisters = Tile::kRegisters;
  static constexpr bool kReleasesFirst = Tile::kReleasesFirst;
  static constexpr bool kEarly = Tile::kEarly;  // reads all but x while the previous kernel runs
  static constexpr bool kNormed = Tile::kNormed;
  static constexpr bool kJoined = Tile::kJoined;
  static constexpr bool kAddsResidual = Tile::kAddsResidual;
  static constexpr bool kAdapted = Tile::kAdapted;
  static constexpr bool kCached = Tile::kCached;
  static constexpr bool kShared = Tile::kShared;

  static constexpr int kTokenBlocks = ceil_div(kMaxTokens, 8);
  static constexpr int kLineBytes = 2 * kTileK;        // a k tile of a 16-bit token, or a group of an FP8 one
  static constexpr int kTokenBytes = kLineBytes + 16;  // padded against bank conflicts; an FP8 token's scale lies there

  // A stage: the tiles' codes, their scales and zeros, then kMaxTokens rows of a 16-bit x and one of the norm's weight.
  static constexpr int kCodeBytes = kTiles * F::kTileCodeBytes;
  static constexpr int kScaleChunks = kTiles * F::kTileScaleBytes / 16;
  static constexpr int kSideChunks = kScaleChunks + kTiles * F::kTileZeroBytes / 16;
  static constexpr int kWeightBytes = kCodeBytes + 16 * kSideChunks;
  static constexpr int kNormStart = kWeightBytes + !F::kFp8 * kMaxTokens * kTokenBytes;
  static constexpr int kStageBytes = kNormStart + kNormed * kLineBytes;
  static constexpr int kRingBytes = kStages * kStageBytes;
  static constexpr int kSquaresStart = kMaxTokens * kTiles * kTileRows * 4;  // in a ring, after its partial sums
  static_assert(kRole == Role::dense || !(kNormed || kJoined), "the router has normalized the experts' tokens");
  static_assert(kSquaresStart <= kRingBytes, "the partial sums take the ring's place");
  static_assert(kStages % 2 == 0, "a ring holds whole groups");
};

template <typename C>
using Sums = float[C::kTiles][C::kTokenBlocks][4];

}  // namespace few
