// Where a piece of weights lies, and its copy into a ring.
#pragma once

#include "layers/config.cuh"

TM_DEVICE const u8* pointer_of_lane(const u8* pointer, int lane) {
  return reinterpret_cast<const u8*>(__shfl_sync(kAllLanes, reinterpret_cast<u64>(pointer), lane));
}

// Its offsets are within a matrix, or an expert's.
template <typename P>
struct PackedPiece {
  using F = typename P::F;

  u32 codes, scales, zeros, row_scales;
  int k_tiles;  // not positive if there is no such piece
  int matrix;   // q, k or v; or an expert's slot

  TM_DEVICE u32 start_of(const Params& p, i64 Weights::* section) const {
    if (P::kStage == Stage::qkv) return matrix ? p.kv.*section : p.q.*section;
    return (P::kStage == Stage::out ? p.projection : P::kStage == Stage::up ? p.gate_up : p.down).*section;
  }

  TM_DEVICE PackedPiece(const Params& p, const typename P::Item& item, int piece) : matrix(item.slot) {
    u32 tile = item.tile;
    if constexpr (P::kStage == Stage::qkv) {
      const QkvRow own(tile * kTileRows);
      matrix = own.matrix;
      tile = own.row / kTileRows;
    }
    constexpr u32 kStoredTiles = P::kKTiles + 1 & ~1;
    const u32 k_tile = tile / kSlabTiles * kStoredTiles + item.first_k_tile(piece);
    const u32 span = k_tile / F::kSpanTiles * kSlabTiles + tile % kSlabTiles;
    codes = (k_tile * kSlabTiles + tile % kSlabTiles) * F::kTileCodeBytes;
    scales = start_of(p, &Weights::scales_offset) + span * F::kTileScaleBytes;
    zeros = start_of(p, &Weights::zeros_offset) + span * F::kTileZeroBytes;
    row_scales = start_of(p, &Weights::row_scales_offset) + tile / 2 * P::kRowScaleBytes;
    k_tiles = item.exists ? item.k_tiles(piece) : 0;
  }

  TM_DEVICE bool exists() const { return k_tiles > 0; }

  TM_DEVICE const u8* matrix_start(const Block& block) const {
    const Layer& layer = block.layer();
    if (P::kStage == Stage::qkv) return (&layer.q)[matrix];
    if (P::kStage == Stage::out) return layer.out;
    const u64 expert = u32(block.shared.fetched_experts[block.index % 2u][k_tiles > 0 ? matrix : 0]);
    const u8* first = P::kStage == Stage::up ? layer.gate_up : layer.down;
    return first + expert * start_of(block.p, &Weights::expert_bytes);
  }

  // The whole warp copies the piece that one lane holds, once `wait` has returned.
  template <typename Wait>
  TM_DEVICE void copy(int lane, const u8* start, u8* target, Barrier& full, Wait wait) const {
    const auto of_lane = [&](u32 value) { return __shfl_sync(kAllLanes, value, lane); };
    start = pointer_of_lane(start, lane);
    const u8* own_codes = start + of_lane(codes);
    const u8* own_scales = start + of_lane(scales);
    const u8* own_zeros = start + (F::kZeroBytes ? of_lane(zeros) : 0);
    const u8* own_row_scales = start + of_lane(row_scales);
    const int tiles = P::kIsRegular ? P::kPieceTiles : of_lane(k_tiles);
    const int spans = ceil_div(tiles, F::kSpanTiles);
    const u64 policy = cache_policy(true);
    wait();
    if (kHasBulkCopy && !elect_one()) return;
    const int side_bytes = spans * (F::kTileScaleBytes + F::kTileZeroBytes) + P::kRowScaleBytes;
    full.arrive_expecting(tiles * F::kTileCodeBytes + side_bytes);
#pragma unroll
    for (int i = 0; i < P::kPieceTiles; ++i) {
      constexpr int kBytes = F::kTileCodeBytes;
      if (i < tiles) copy_run<kBytes>(target + i * kBytes, own_codes + i * kSlabTiles * kBytes, full, policy);
    }
    constexpr int kAtOnce = F::kZeroBytes ? 1 : P::kSpans;  // more copies run out of uniform registers
#pragma unroll kAtOnce
    for (int i = 0; i < P::kSpans; ++i) {
      if (i >= spans) break;
      constexpr int kScales = F::kTileScaleBytes;
      constexpr int kZeros = F::kTileZeroBytes;
      copy_run<kScales>(target + P::kScalesStart + i * kScales, own_scales + i * kSlabTiles * kScales, full, policy);
      copy_run<kZeros>(target + P::kZerosStart + i * kZeros, own_zeros + i * kSlabTiles * kZeros, full, policy);
    }
    copy_run<P::kRowScaleBytes>(target + P::kRowScalesStart, own_row_scales, full, policy);
    if (!kHasBulkCopy) full.arrive_after_copies();
  }
};

template <typename P>
struct FloatPiece {
  static constexpr int kRowBytes = 2 * P::kColumns;
  static constexpr int kLastRunBytes = kRowBytes % P::kRunBytes;

  u32 offset;
  int columns;     // not positive if there is no such piece
  int matrix = 0;  // q, k or v

  TM_DEVICE FloatPiece(const Params&, const typename P::Item& item, int piece) {
    u32 row = P::row_of(item.tile, 0);
    if constexpr (P::kStage == Stage::qkv) {
      const QkvRow own(row);
      matrix = own.matrix;
      row = own.row;
    }
    offset = row * kRowBytes + 2 * item.first_column(piece);
    columns = item.exists ? item.columns(piece) : 0;
  }

  TM_DEVICE bool exists() const { return columns > 0; }

  TM_DEVICE const u8* matrix_start(const Block& block) const {
    return P::kStage == Stage::qkv ? (&block.layer().q)[matrix] : block.layer().out;
  }

  template <int kBytes>
  TM_DEVICE static void copy_rows(const u8* source, u8* target, Barrier& full, u64 policy) {
    full.arrive_expecting(P::kTileRows * kBytes);
#pragma unroll
    for (int row = 0; row < P::kTileRows; ++row)
      copy_run<kBytes>(target + P::start_of(row), source + row * kRowBytes, full, policy);
  }

  // As `PackedPiece` does.
  template <typename Wait>
  TM_DEVICE void copy(int lane, const u8* start, u8* target, Barrier& full, Wait wait) const {
    const u8* source = pointer_of_lane(start + offset, lane);
    const bool is_short = kLastRunBytes && __shfl_sync(kAllLanes, columns, lane) < floats::kPiece;
    const u64 policy = cache_policy(true);
    wait();
    if (kHasBulkCopy && !elect_one()) return;
    if (is_short) copy_rows<kLastRunBytes>(source, target, full, policy);
    else copy_rows<P::kRunBytes>(source, target, full, policy);
    if (!kHasBulkCopy) full.arrive_after_copies();
  }
};

template <typename P>
using Piece = Either<P::kIsPacked, PackedPiece<P>, FloatPiece<P>>;
