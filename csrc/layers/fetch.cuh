// A fetcher's stream of weights into the rings of its three multipliers. See decode_layers.cu.
#pragma once

#include "layers/config.cuh"

// Where a piece lies in a matrix, or in an expert's.
template <typename P>
struct Piece {
  using F = typename P::F;

  u32 codes, scales, zeros, row_scales;
  int k_tiles;  // not positive if there is no such piece
  int matrix;   // q, k or v; or an expert's slot

  TM_DEVICE u32 start_of(const Params& p, i64 Weights::* section) const {
    if (P::kStage == Stage::qkv) return matrix ? p.kv.*section : p.q.*section;
    return (P::kStage == Stage::out ? p.projection : P::kStage == Stage::up ? p.gate_up : p.down).*section;
  }

  TM_DEVICE Piece(const Params& p, const typename P::Item& item, int piece) : matrix(item.slot) {
    u32 tile = item.tile;
    if constexpr (P::kStage == Stage::qkv) {
      constexpr int kQueryTiles = kQueryHeads * kWidth / kTileRows;
      constexpr int kKeyTiles = kKeyHeads * kWidth / kTileRows;
      matrix = (tile >= kQueryTiles) + (tile >= kQueryTiles + kKeyTiles);
      if (matrix) tile -= kQueryTiles + (matrix - 1) * kKeyTiles;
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
    start = reinterpret_cast<const u8*>(__shfl_sync(kAllLanes, reinterpret_cast<u64>(start), lane));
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

struct Stream {
  static constexpr int kServed = kMultipliers / kFetchers;
  static constexpr int kTurns = 32 / kServed;  // that the lanes work out at once. In each, a multiplier gets a piece
  static constexpr u32 kEveryThirdLane = 0x49249249;
  static_assert(kServed == 3, "the lanes take the multipliers in turn");

  Cursor cursor;     // of the multiplier that this lane's pieces go to
  u32 recent = ~0u;  // a byte for each of the last pieces: twice its place among the rings, plus its parity

  // Mail queues behind whatever has been asked of memory. So while the multipliers may be waiting for some, a fetcher
  // has only so many pieces on their way. Nothing is awaited during the up product's, and 0 sets no limit.
  template <Stage kStage>
  static constexpr int kDepth = kStage == Stage::up     ? 0
                                : kStage == Stage::down ? 2
                                                        : 1;

  template <int kOwnDepth>
  TM_DEVICE void pace(Shared& shared) const {
    static_assert(kOwnDepth < kRingPieces, "that piece's barrier has not been used again");
    const u32 entry = recent >> 8 * (kOwnDepth - 1) & 0xff;
    if (entry != 0xff) shared.full[entry / 2].wait(entry % 2);
  }

  // Each lane works out one of the next pieces, and the warp then copies them in turn.
  template <typename P, typename Await>
  TM_DEVICE void fetch(const Block& block, int fetcher, Await await_start) {
    Shared& shared = block.shared;
    const int lane = lane_id();
    const auto round_of = [&](u32 turn) { return block.worker + turn / P::kPieces * block.workers; };
#pragma unroll 1
    for (u32 first = 0; first == 0 || round_of(first) < P::kRounds; first += kTurns) {
      const u32 turn = first + lane / kServed;
      const u32 served = fetcher + lane % kServed * kFetchers;
      const Piece<P> piece(block.p, {round_of(turn), served}, turn % P::kPieces);
      u32 waiting = __ballot_sync(kAllLanes, lane < kTurns * kServed && piece.k_tiles > 0);
      if (first == 0) await_start();
      const u8* start = piece.matrix_start(block);
#pragma unroll 1
      for (; waiting; waiting &= waiting - 1) {
        const int next = __ffs(waiting) - 1;
        const u32 entry = __shfl_sync(kAllLanes, 2 * (served * kRingPieces + cursor.place()) + cursor.parity(), next);
        piece.copy(next, start, shared.rings[entry / 2], shared.full[entry / 2], [&] {
          shared.empty[entry / 2].wait(entry % 2 ^ 1);
          if constexpr (kDepth<P::kStage> > 0) {
            if (first == 0 && next < kServed * kRingPieces) pace<kDepth<P::kStage>>(shared);
          }
        });
        __syncwarp();
        recent = recent << 8 | entry;
        if (kEveryThirdLane << lane % kServed >> next & 1) cursor.advance();
      }
    }
  }

  template <typename P>
  TM_DEVICE void fetch(const Block& block, int fetcher) {
    fetch<P>(block, fetcher, [] {});
  }
};

// Asks L2 for the small tensors of a layer, and for its mail. Each would otherwise cost a wait for memory.
TM_DEVICE void prefetch_small_tensors(const Block& block, int index, int fetcher) {
  const Layer& layer = block.shared.layers[index];
  const int lane = lane_id();
  const auto prefetch = [&](const void* start, int bytes, int first_line, int step) {
#pragma unroll 1
    for (int offset = 128 * first_line; start && offset < bytes; offset += 128 * step)
      prefetch_line(static_cast<const u8*>(start) + offset);
  };
  if (fetcher == 0 && block.worker < kExperts) prefetch(layer.router + block.worker * kHidden, 2 * kHidden, lane, 32);
  if (fetcher == 1)
    prefetch(block.p.mail + index, sizeof(Mail), block.worker + lane * block.workers, 32 * block.workers);
  if (fetcher == 2 && block.worker % 16 == 0) prefetch(layer.attention_norm, 2 * kHidden, lane, 32);
  if (fetcher == 3 && block.worker % 16 == 1) prefetch(layer.experts_norm, 2 * kHidden, lane, 32);
  if (fetcher == 4 && block.attends()) prefetch(lane < 16 ? layer.q_norm : layer.k_norm, 2 * kWidth, lane % 16, 16);
}
