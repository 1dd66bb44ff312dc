// A fetcher's stream of weights into the rings of its three multipliers. See decode_layers.cu.
#pragma once

#include "layers/pieces.cuh"

struct Stream {
  static constexpr int kServed = kMultipliers / kFetchers;
  static constexpr int kTurns = 32 / kServed;  // that the lanes work out at once. In each, a multiplier gets a piece
  static constexpr u32 kEveryThirdLane = 0x49249249;
  static_assert(kServed == 3, "the lanes take the multipliers in turn");

  Cursor cursor;     // of the multiplier that this lane's pieces go to
  u32 recent = ~0u;  // a byte for each of the last pieces: twice its place among the rings, plus its parity

  // Mail queues behind whatever has been asked of memory. So while the multipliers may be waiting for some, a fetcher
  // has only so many pieces on their way. Nothing is awaited during the up product's, and 0 sets no limit.
  template <typename P>
  static constexpr int kDepth = P::kStage == Stage::up                                                   ? 0
                                : P::kStage == Stage::down || (P::kStage == Stage::qkv && !P::kIsPacked) ? 2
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
    const Rounds<P> rounds(block);
#pragma unroll 1
    for (u32 first = 0; first == 0 || rounds.at(first / P::kPieces) < P::kRounds; first += kTurns) {
      const u32 turn = first + lane / kServed;
      const u32 served = fetcher + lane % kServed * kFetchers;
      const Piece<P> piece(block.p, {u32(rounds.at(turn / P::kPieces)), served}, turn % P::kPieces);
      u32 waiting = __ballot_sync(kAllLanes, lane < kTurns * kServed && piece.exists());
      if (first == 0) await_start();
      const u8* start = piece.matrix_start(block);
#pragma unroll 1
      for (; waiting; waiting &= waiting - 1) {
        const int next = __ffs(waiting) - 1;
        const u32 entry = __shfl_sync(kAllLanes, 2 * (served * kRingPieces + cursor.place()) + cursor.parity(), next);
        piece.copy(next, start, shared.rings[entry / 2], shared.full[entry / 2], [&] {
          shared.empty[entry / 2].wait(entry % 2 ^ 1);
          if constexpr (kDepth<P> > 0) {
            if (first == 0 && next < kServed * kRingPieces) pace<kDepth<P>>(shared);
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
