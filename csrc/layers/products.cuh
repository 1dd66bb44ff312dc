// A layer's sizes, and how its four products are cut up.
//
// An item is a tile of rows times a share of K, for one slot: what a warp of few_tokens.cu or few_floats.cu takes. A
// round is as many whole tiles as a block multiplies at once, with an item for each multiplier. An item's weights come
// in pieces.
#pragma once

#include "attention/heads.cuh"
#include "gemm/floats/product.cuh"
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

// Some or all of the layers split their keys, and some or all do not.
constexpr bool kMaySplit = settings::kSplit;
constexpr bool kMayNotSplit = !settings::kSplit || settings::kHasGlobal;

enum class Stage { qkv, out, up, down };

constexpr int kRunTiles = 4;  // a lane takes 16 bytes of the token's columns for so many k tiles

// `Settings` are `PackedSettings` of _cuda/layers/shares.py.
template <Stage kOwnStage, typename Settings, int kRows, int kOwnColumns>
struct PackedProduct {
  using F = Format<typename Settings::Format>;
  using Lane = DecoderFor<F, false>;
  static constexpr bool kIsPacked = true;
  static constexpr Stage kStage = kOwnStage;
  static constexpr int kColumns = kOwnColumns;
  static constexpr int kKTiles = ceil_div(kColumns, kTileK);
  static constexpr int kTilePairs = kTileRows / 2;
  static constexpr int kMatrixTiles = kRows / kTileRows;
  static constexpr int kTiles = kMatrixTiles * (kStage == Stage::up ? kTopK : 1);
  static constexpr int kShareTiles = Settings::kShareTiles;
  static constexpr int kShares = ceil_div(kKTiles, kShareTiles);
  static constexpr int kTileItems = kShares * (kStage == Stage::down ? kTopK : 1);
  static constexpr int kRoundTiles = Settings::kRoundTiles;
  static constexpr int kRounds = ceil_div(kTiles, kRoundTiles);
  static constexpr int kPieceTiles = Settings::kPieceTiles;
  static constexpr int kPieces = ceil_div(kShareTiles, kPieceTiles);
  static constexpr int kHeldRuns = Settings::kHeldRuns;      // of an item's columns, in shared memory: one, or all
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

  // The first of the two rows of a tile's pair.
  TM_DEVICE static int row_of(u32 tile, u32 pair) { return first_row(tile, pair); }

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

// `Settings` are `FloatsSettings` of _cuda/layers/shares.py. A share is every kShares-th piece of K.
//
// A tile has half the rows of the tensor cores' operand, so that a piece fits a ring. No sum depends on that.
template <Stage kOwnStage, typename Settings, int kRows, int kOwnColumns>
struct FloatProduct {
  static constexpr bool kIsPacked = false;
  static constexpr Stage kStage = kOwnStage;
  static constexpr int kColumns = kOwnColumns;
  static constexpr int kTileRows = 8;
  static constexpr int kTilePairs = kTileRows / 2;
  static constexpr int kTiles = kRows / kTileRows;
  static constexpr int kShares = Settings::kShares;
  static constexpr int kTileItems = kShares;
  static constexpr int kRoundTiles = Settings::kRoundTiles;
  static constexpr int kRounds = ceil_div(kTiles, kRoundTiles);
  static constexpr int kPieces = ceil_div(kColumns, kShares* floats::kPiece);
  static constexpr bool kIsRegular = kColumns % (kShares * floats::kPiece) == 0;
  static_assert(kRows % kTileRows == 0 && kColumns % 32 == 0, "there are only whole tiles and whole steps");
  static_assert(kRoundTiles * kTileItems <= kMultipliers, "a multiplier takes one item of a round");

  // Two neighbouring rows are read together, so the odd ones lie in the other half of the banks.
  static constexpr int kRunBytes = 2 * floats::kPiece;
  static constexpr int kOddRowsStart = kTilePairs * kRunBytes + 64;
  static_assert(Settings::kIsPacked || kOddRowsStart + kTilePairs * kRunBytes <= settings::kPieceBytes,
                "a ring has room for any piece");

  TM_DEVICE static int start_of(u32 row) { return row % 2 * kOddRowsStart + row / 2 * kRunBytes; }
  TM_DEVICE static int row_of(u32 tile, u32 pair) { return tile * kTileRows + 2 * pair; }

  struct Item {
    int tile, share;
    bool exists;

    TM_DEVICE Item(u32 round, u32 multiplier)
        : tile(round * kRoundTiles + multiplier / kShares),
          share(multiplier % kShares),
          exists(multiplier < kRoundTiles * kShares && tile < kTiles) {}

    TM_DEVICE int first_column(int piece) const { return (piece * kShares + share) * floats::kPiece; }

    // Not positive beyond the item's end.
    TM_DEVICE int columns(int piece) const {
      return kIsRegular ? floats::kPiece : min(floats::kPiece, kColumns - first_column(piece));
    }
  };
};

template <Stage kStage, typename Settings, int kRows, int kColumns>
using Product = Either<Settings::kIsPacked, PackedProduct<kStage, Settings, kRows, kColumns>,
                       FloatProduct<kStage, Settings, kRows, kColumns>>;

using Qkv = Product<Stage::qkv, settings::Qkv, kAllHeads * kWidth, kHidden>;
using Out = Product<Stage::out, settings::Out, kHidden, kQueryHeads * kWidth>;
using Up = Product<Stage::up, settings::Up, 2 * kInner, kHidden>;
using Down = Product<Stage::down, settings::Down, kHidden, kInner>;
