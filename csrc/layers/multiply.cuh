// A multiplier's part in a product.
#pragma once

#include "layers/items.cuh"

// A warp's finishing of one of a round's tiles. A lane has two rows.
template <typename P>
struct TileWork {
  static constexpr bool kAddsResidual = P::kStage == Stage::out || P::kStage == Stage::down;

  const Block& block;
  int index;  // in the round
  int row;
  bool exists;
  Pair residuals = 0;
  Pair biases = 0;  // if they come after the items' sum

  TM_DEVICE const u32* residual() const {
    return reinterpret_cast<const u32*>((P::kStage == Stage::out ? block.input() : block.mail().mixed) + row);
  }

  TM_DEVICE TileWork(const Block& block, int round, int index) : block(block), index(index) {
    const int tile = round * P::kRoundTiles + index;
    row = P::row_of(tile, lane_id() % P::kTilePairs);
    exists = index < P::kRoundTiles && tile < P::kTiles;
    if (kAddsResidual && exists) residuals = load_relaxed(residual());
    if (settings::kHasExtras && exists) load_biases();
  }

  TM_DEVICE void load_biases() {
    if constexpr (P::kStage == Stage::qkv) {
      const QkvRow own(row);
      biases = load_bias_pair((&block.extras().q_bias)[own.matrix], own.row);
    } else if constexpr (!P::kIsPacked) {
      biases = load_bias_pair(block.extras().out_bias, row);
    }
  }

  // They have nearly always been written by the first try.
  TM_DEVICE void await_residuals() {
    if (kAddsResidual && is_unwritten(residuals))
      residuals = receive(residual(), P::kStage == Stage::down || block.index);
  }

  TM_DEVICE void post(float2 sums, float squares) const {
    Mail& mail = block.mail();
    const float2 added = {H::to_float(biases, 0), H::to_float(biases, 1)};
    if constexpr (P::kStage == Stage::qkv) {
      const float factor = norm_factor(block.p, squares);
      post_pair(mail.qkv + row, H::to_pair(fmaf(sums.x, factor, added.x), fmaf(sums.y, factor, added.y)));
    } else if constexpr (P::kStage == Stage::up) {
      const Output output = {nullptr, 0, block.p.alpha, block.p.limit};
      store_relaxed(mail.inner + row / 2, Epilogue<settings::Epilogue>::results_2(output, sums.x, sums.y));
    } else {
      if (!P::kIsPacked) sums = {sums.x + added.x, sums.y + added.y};
      const Residual branch = {nullptr, P::kStage == Stage::out ? block.p.branch_scale : 1.0f};
      const Pair results = H::to_pair(branch.add<H>(sums.x, residuals, 0), branch.add<H>(sums.y, residuals, 1));
      post_pair((P::kStage == Stage::out ? mail.mixed : block.output()) + row, results);
    }
  }

  TM_DEVICE void finish(int turn) const {
    float squares = 0.0f;
    const float2 total = ItemWork<P>::add_items(block.shared, turn, index, squares);
    if (lane_id() < P::kTilePairs) post(total, squares);
  }
};

struct Multiplier {
  Cursor cursor;
  int turn = 0;  // which of two buffers takes the partial sums, so that a round needs only one barrier

  template <typename P>
  TM_DEVICE void run(const Block& block, int warp) {
    const Rounds<P> rounds(block);
#pragma unroll 1
    for (u32 nth = 0; rounds.at(nth) < P::kRounds; ++nth, turn ^= 1) {
      const int round = rounds.at(nth);
      TileWork<P> tile(block, round, kMultipliers - 1 - warp);  // the last warps are the first to be without an item
      if (nth == 0) ItemWork<P>::receive_token(block);
      ItemWork<P> work = {block, {u32(round), u32(warp)}, warp};
      if (work.item.exists) work.run(cursor, turn, nth == 0);
      tile.await_residuals();
      sync_multipliers();  // every item's partial sums are written
      if (tile.exists) tile.finish(turn);
    }
  }
};
