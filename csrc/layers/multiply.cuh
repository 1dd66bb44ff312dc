// A multiplier's part in a product. It adds in the order of few_tokens.cu, and so gives that kernel's bits.
#pragma once

#include "common/wgmma.cuh"
#include "gemm/fusion.cuh"
#include "layers/mail.cuh"

TM_DEVICE void sync_multipliers() { sync_threads(kAmongMultipliers, kMultiplierThreads); }

TM_DEVICE float norm_factor(const Params& p, float squares) {
  return Norm{nullptr, p.eps, 1.0f / kHidden}.factor(squares);
}

TM_DEVICE uint4 weighed(uint4 words, uint4 gains) {
  return {H::mul(words.x, gains.x), H::mul(words.y, gains.y), H::mul(words.z, gains.z), H::mul(words.w, gains.w)};
}

// A warp's item of the product `P`.
template <typename P>
struct ItemWork {
  using F = typename P::F;
  using Lane = typename P::Lane;
  static constexpr int kRunPieces = kRunTiles / P::kPieceTiles;

  const Block& block;
  typename P::Item item;
  int warp;
  float sums[4] = {};
  Squares squares;

  // The first tile's warps do so for all.
  TM_DEVICE bool adds_squares() const { return P::kStage == Stage::qkv && warp < P::kShares; }

  // Brings the token's columns for a run of k tiles to shared memory.
  TM_DEVICE void receive_columns(int piece) const {
    const u16* token = P::kStage == Stage::qkv   ? block.input()
                       : P::kStage == Stage::out ? block.mail().attended
                                                 : block.mail().inner + item.slot * kInner;
    const int lane = lane_id();
    const int chunk = item.first_k_tile(piece) * (kTileK / 8) + lane;
    uint4 words = {};
    uint4 gains = {};
    if (P::kIsRegular || (lane < 8 * item.k_tiles(piece, kRunTiles) && chunk < P::kColumns / 8)) {
      if (P::kStage == Stage::qkv) gains = __ldcg(reinterpret_cast<const uint4*>(block.layer().attention_norm) + chunk);
      words = receive(reinterpret_cast<const uint4*>(token) + chunk, P::kStage != Stage::qkv || block.index);
    }
    if (adds_squares()) block.shared.unweighed[warp][lane] = words;
    block.shared.columns[warp][lane] = P::kStage == Stage::qkv ? weighed(words, gains) : words;
    __syncwarp();  // the other lanes' columns are written
  }

  // As `Squares` does. Loading a step's second half again puts both operands in place.
  TM_DEVICE void add_squares(const uint4* columns, int k_tiles) {
    columns += lane_id() >= 8;
#pragma unroll
    for (int step = 0; step < 4 * P::kPieceTiles; ++step) {
      if (step % 4 == 0 && step / 4 >= k_tiles) break;
      Pair pairs[4];
      load_matrices(pairs, columns + 2 * step);
      H::mma(squares.products, pairs, pairs[0], pairs[1]);
    }
  }

  TM_DEVICE const uint4* await_columns(int piece) {
    if constexpr (P::kStage == Stage::up) return block.shared.normalized + item.first_k_tile(piece) * (kTileK / 8);
    const int first = piece % kRunPieces * P::kPieceTiles * (kTileK / 8);
    if (first == 0) receive_columns(piece);
    if (adds_squares()) add_squares(block.shared.unweighed[warp] + first, item.k_tiles(piece));
    return block.shared.columns[warp] + first;
  }

  TM_DEVICE static void load_tile(Lane& weights, const u8* bytes, int tile) {
    const int span = tile / F::kSpanTiles;
    weights.codes.load(bytes + tile * F::kTileCodeBytes);
    if (tile % F::kSpanTiles) return;
    weights.load_scales(bytes + P::kScalesStart + span * F::kTileScaleBytes,
                        bytes + P::kZerosStart + span * F::kTileZeroBytes);
  }

  TM_DEVICE void multiply_piece(int piece, const u8* bytes) {
    const int k_tiles = item.k_tiles(piece);
    Lane weights;
    Pair early[P::kEarlySteps ? P::kEarlySteps : 1][4];
#pragma unroll
    for (int step = 0; step < P::kEarlySteps; ++step) {
      if (step % 4 == 0) load_tile(weights, bytes, step / 4);
      weights.decode(early[step], step % 4);
      pin(early[step]);
    }
    const uint4* columns = await_columns(piece) + lane_id() / 8;
    Pair pairs[4];
#pragma unroll
    for (int step = 0; step < 4 * P::kPieceTiles; ++step) {
      if (step % 4 == 0 && step / 4 >= k_tiles) break;
      if (step % 4 == 0 && step >= P::kEarlySteps) load_tile(weights, bytes, step / 4);
      if (step % 2 == 0) load_matrices(pairs, columns + 2 * step);
      Pair fragment[4];
      if (step >= P::kEarlySteps) weights.decode(fragment, step % 4);
      H::mma(sums, step < P::kEarlySteps ? early[step] : fragment, pairs[step % 2 * 2], pairs[step % 2 * 2 + 1]);
    }
  }

  // Leaves the partial sums in the shared memory of this `turn`.
  TM_DEVICE void run(Cursor& cursor, int turn) {
    Shared& shared = block.shared;
    const int quad = lane_id() / 4;
    float2 scales;
#pragma unroll 1
    for (int piece = 0; piece < P::kPieces && item.k_tiles(piece) > 0; ++piece) {
      const int place = warp * kRingPieces + cursor.place();
      shared.full[place].wait(cursor.parity());
      multiply_piece(piece, shared.rings[place]);
      scales = reinterpret_cast<const float2*>(shared.rings[place] + P::kRowScalesStart)[2 * quad + item.tile % 2];
      __syncwarp();  // every lane has read the piece and the columns
      shared.empty[place].arrive();
      cursor.advance();
    }
    float2 rows = {fmaf(sums[0], Lane::sum_factor(scales.x), 0.0f), fmaf(sums[2], Lane::sum_factor(scales.y), 0.0f)};
    if (P::kStage == Stage::down) rows = {rows.x * shared.gains[item.slot], rows.y * shared.gains[item.slot]};
    if (lane_id() % 4 == 0) shared.sums[turn][warp][quad] = rows;
    if (adds_squares() && lane_id() == 0) shared.squares[turn][warp] = squares.products[0];
  }
};

// A warp's finishing of one of a round's tiles. A lane has two rows.
template <typename P>
struct TileWork {
  static constexpr bool kAddsResidual = P::kStage == Stage::out || P::kStage == Stage::down;

  const Block& block;
  int index;  // in the round
  int row;
  bool exists;
  Pair residuals = 0;

  TM_DEVICE const u32* residual() const {
    return reinterpret_cast<const u32*>((P::kStage == Stage::out ? block.input() : block.mail().mixed) + row);
  }

  TM_DEVICE TileWork(const Block& block, int round, int index) : block(block), index(index) {
    const int tile = round * P::kRoundTiles + index;
    row = first_row(tile, lane_id() % 8);
    exists = index < P::kRoundTiles && tile < P::kTiles;
    if (kAddsResidual && exists) residuals = load_relaxed(residual());
  }

  // They have nearly always been written by the first try.
  TM_DEVICE void await_residuals() {
    if (kAddsResidual && is_unwritten(residuals))
      residuals = receive(residual(), P::kStage == Stage::down || block.index);
  }

  TM_DEVICE void post(float2 sums, float squares) const {
    Mail& mail = block.mail();
    if constexpr (P::kStage == Stage::qkv) {
      const float factor = norm_factor(block.p, squares);
      post_pair(mail.qkv + row, H::to_pair(fmaf(sums.x, factor, 0.0f), fmaf(sums.y, factor, 0.0f)));
    } else if constexpr (P::kStage == Stage::up) {
      store_relaxed(mail.inner + row / 2, Epilogue<settings::Epilogue>::results_2({}, sums.x, sums.y));
    } else {
      const Residual branch = {nullptr, P::kStage == Stage::out ? block.p.branch_scale : 1.0f};
      const Pair results = H::to_pair(branch.add<H>(sums.x, residuals, 0), branch.add<H>(sums.y, residuals, 1));
      post_pair((P::kStage == Stage::out ? mail.mixed : block.output()) + row, results);
    }
  }

  TM_DEVICE void finish(int turn) const {
    const int quad = lane_id() % 8;
    const int part = lane_id() / 8;
    float2 total = {};
    float squares = 0.0f;
#pragma unroll
    for (int first = 0; first < P::kTileItems; first += 4) {
      if (first + part >= P::kTileItems) continue;
      const float2 own = block.shared.sums[turn][index * P::kTileItems + first + part][quad];
      total = {total.x + own.x, total.y + own.y};
      if (P::kStage == Stage::qkv) squares += block.shared.squares[turn][first + part];
    }
#pragma unroll
    for (int distance = 8; distance < 32; distance *= 2) {
      total.x += __shfl_xor_sync(kAllLanes, total.x, distance);
      total.y += __shfl_xor_sync(kAllLanes, total.y, distance);
      if (P::kStage == Stage::qkv) squares += __shfl_xor_sync(kAllLanes, squares, distance);
    }
    if (part == 0) post(total, squares);
  }
};

struct Multiplier {
  Cursor cursor;
  int turn = 0;  // which of two buffers takes the partial sums, so that a round needs only one barrier

  template <typename P>
  TM_DEVICE void run(const Block& block, int warp) {
#pragma unroll 1
    for (int round = block.worker; round < P::kRounds; round += block.workers, turn ^= 1) {
      TileWork<P> tile(block, round, kMultipliers - 1 - warp);  // the last warps are the first to be without an item
      ItemWork<P> work = {block, {u32(round), u32(warp)}, warp};
      if (work.item.exists) work.run(cursor, turn);
      tile.await_residuals();
      sync_multipliers();  // every item's partial sums are written
      if (tile.exists) tile.finish(turn);
    }
  }
};
