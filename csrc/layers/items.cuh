// A multiplier's item of a product. See products.cuh.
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

// Eight columns of the token of q, k and v or of the output projection, or of a slot's inner activations.
template <Stage kStage>
TM_DEVICE uint4 receive_chunk(const Block& block, int chunk, int slot = 0) {
  const u16* token = kStage == Stage::qkv   ? block.input()
                     : kStage == Stage::out ? block.mail().attended
                                            : block.mail().inner + slot * kInner;
  return receive(reinterpret_cast<const uint4*>(token) + chunk, kStage != Stage::qkv || block.index);
}

TM_DEVICE uint4 load_attention_norm(const Block& block, int chunk) {
  return __ldcg(reinterpret_cast<const uint4*>(block.layer().attention_norm) + chunk);
}

// Of quantized weights. It adds in the order of few_tokens.cu, and so gives that kernel's bits.
template <typename P>
struct PackedItem {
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

  // An item takes only the columns that it needs, as it goes.
  TM_DEVICE static void receive_token(const Block&) {}

  TM_DEVICE uint4* columns_of(int piece) const {
    return block.shared.columns[P::kHeldRuns > 1 ? P::kHeldRuns * warp + piece / kRunPieces : warp];
  }

  // Brings the token's columns for a run of k tiles to shared memory.
  TM_DEVICE void receive_columns(int piece) const {
    const int lane = lane_id();
    const int chunk = item.first_k_tile(piece) * (kTileK / 8) + lane;
    uint4 words = {};
    uint4 gains = {};
    if (P::kIsRegular || (lane < 8 * item.k_tiles(piece, kRunTiles) && chunk < P::kColumns / 8)) {
      if (P::kStage == Stage::qkv) gains = load_attention_norm(block, chunk);
      words = receive_chunk<P::kStage>(block, chunk, item.slot);
    }
    if (adds_squares()) block.shared.unweighed[32 * warp + lane] = words;
    columns_of(piece)[lane] = P::kStage == Stage::qkv ? weighed(words, gains) : words;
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

  // A warp needs the same columns in each round, and asking again takes long beside the stream of weights.
  TM_DEVICE const uint4* await_columns(int piece, bool is_first_round) {
    if constexpr (P::kStage == Stage::up) return block.shared.normalized + item.first_k_tile(piece) * (kTileK / 8);
    const int first = piece % kRunPieces * P::kPieceTiles * (kTileK / 8);
    if (first == 0 && (is_first_round || P::kHeldRuns == 1)) receive_columns(piece);
    if (adds_squares()) add_squares(block.shared.unweighed + 32 * warp + first, item.k_tiles(piece));
    return columns_of(piece) + first;
  }

  TM_DEVICE static void load_tile(Lane& weights, const u8* bytes, int tile) {
    const int span = tile / F::kSpanTiles;
    weights.codes.load(bytes + tile * F::kTileCodeBytes);
    if (tile % F::kSpanTiles) return;
    weights.load_scales(bytes + P::kScalesStart + span * F::kTileScaleBytes,
                        bytes + P::kZerosStart + span * F::kTileZeroBytes);
  }

  TM_DEVICE void multiply_piece(int piece, const u8* bytes, bool is_first_round) {
    const int k_tiles = item.k_tiles(piece);
    Lane weights;
    Pair early[P::kEarlySteps ? P::kEarlySteps : 1][4];
#pragma unroll
    for (int step = 0; step < P::kEarlySteps; ++step) {
      if (step % 4 == 0) load_tile(weights, bytes, step / 4);
      weights.decode(early[step], step % 4);
      pin(early[step]);
    }
    const uint4* columns = await_columns(piece, is_first_round) + lane_id() / 8;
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

  // Those of a quad's two rows: as a pair, or the bits of the gate's and the up row's. The first share has them, unless
  // they come after the norm.
  TM_DEVICE uint2 load_biases(int quad) const {
    if (!settings::kHasExtras || P::kStage == Stage::qkv || item.share) return {};
    const Extras& extras = block.extras();
    const int row = P::row_of(item.tile, quad);
    if (P::kStage == Stage::up) {
      block.shared.chosen.wait(block.index % 2u);  // it has long passed
      const u32 gate = block.shared.fetched_experts[block.index % 2u][item.slot] * 2 * kInner + row / 2;
      return {load_bias(extras.gate_up_bias, gate), load_bias(extras.gate_up_bias, gate + kInner)};
    }
    const u16* bias = P::kStage == Stage::out ? extras.out_bias : extras.down_bias;
    const u32 first = P::kStage == Stage::out ? row : block.shared.experts[item.slot] * kHidden + row;
    return {load_bias_pair(bias, first), 0};
  }

  // Leaves the partial sums in the shared memory of this `turn`.
  TM_DEVICE void run(Cursor& cursor, int turn, bool is_first_round) {
    Shared& shared = block.shared;
    const int quad = lane_id() / 4;
    const uint2 biases = load_biases(quad);
    float2 scales;
#pragma unroll 1
    for (int piece = 0; piece < P::kPieces && item.k_tiles(piece) > 0; ++piece) {
      const int place = warp * kRingPieces + cursor.place();
      shared.full[place].wait(cursor.parity());
      multiply_piece(piece, shared.rings[place], is_first_round);
      scales = reinterpret_cast<const float2*>(shared.rings[place] + P::kRowScalesStart)[2 * quad + item.tile % 2];
      __syncwarp();  // every lane has read the piece and the columns
      shared.empty[place].arrive();
      cursor.advance();
    }
    const float second_bias = P::kStage == Stage::up ? H::to_float(biases.y, 0) : H::to_float(biases.x, 1);
    float2 rows = {fmaf(sums[0], Lane::sum_factor(scales.x), H::to_float(biases.x, 0)),
                   fmaf(sums[2], Lane::sum_factor(scales.y), second_bias)};
    if (P::kStage == Stage::down) rows = {rows.x * shared.gains[item.slot], rows.y * shared.gains[item.slot]};
    if (lane_id() % 4 == 0) shared.sums[turn][warp][quad] = rows;
    if (adds_squares() && lane_id() == 0) shared.squares[turn][warp] = squares.products[0];
  }

  // The sums of a pair of rows over a tile's items, and the token's squares. The first lanes get them.
  TM_DEVICE static float2 add_items(const Shared& shared, int turn, int tile, float& squares) {
    const int quad = lane_id() % 8;
    const int part = lane_id() / 8;
    float2 total = {};
#pragma unroll
    for (int first = 0; first < P::kTileItems; first += 4) {
      if (first + part >= P::kTileItems) continue;
      const float2 own = shared.sums[turn][tile * P::kTileItems + first + part][quad];
      total = {total.x + own.x, total.y + own.y};
      if (P::kStage == Stage::qkv) squares += shared.squares[turn][first + part];
    }
#pragma unroll
    for (int distance = 8; distance < 32; distance *= 2) {
      total.x += __shfl_xor_sync(kAllLanes, total.x, distance);
      total.y += __shfl_xor_sync(kAllLanes, total.y, distance);
      if (P::kStage == Stage::qkv) squares += __shfl_xor_sync(kAllLanes, squares, distance);
    }
    return total;
  }
};

// Of unquantized weights, in the order of few_floats.cu.
template <typename P>
struct FloatItem {
  static_assert(P::kColumns <= 8 * kMultiplierThreads, "a thread holds a chunk of the token");

  const Block& block;
  typename P::Item item;
  int warp;
  float sums[4] = {};
  Squares squares;

  // The first tile's warps do so for all.
  TM_DEVICE bool adds_squares() const { return P::kStage == Stage::qkv && warp < P::kShares; }

  // All multipliers bring all of it to shared memory, since a share's pieces lie apart.
  TM_DEVICE static void receive_token(const Block& block) {
    const int chunk = threadIdx.x;
    if (chunk < P::kColumns / 8) {
      const uint4 gains = P::kStage == Stage::qkv ? load_attention_norm(block, chunk) : uint4{};
      const uint4 words = receive_chunk<P::kStage>(block, chunk);
      if (P::kStage == Stage::qkv) block.shared.unweighed[chunk] = words;
      block.shared.columns[chunk / 32][chunk % 32] = P::kStage == Stage::qkv ? weighed(words, gains) : words;
    }
    sync_multipliers();  // the token is written
  }

  TM_DEVICE void multiply_piece(int piece, const u8* bytes) {
    const int lane = lane_id();
    const int first = item.first_column(piece) / 8 + lane % 4;
    const uint4* row = reinterpret_cast<const uint4*>(bytes + P::start_of(lane / 4)) + lane % 4;
    const uint4* columns = &block.shared.columns[first / 32][first % 32];
#pragma unroll
    for (int step = 0; step < floats::kSteps; ++step) {
      if (32 * step >= item.columns(piece)) break;
      const uint4 weights = row[4 * step];
      const uint4 token = columns[4 * step];
      H::mma(sums, {weights.x, 0, weights.y, 0}, token.x, token.y);
      H::mma(sums, {weights.z, 0, weights.w, 0}, token.z, token.w);
    }
#pragma unroll
    for (int step = 0; adds_squares() && step < floats::kSteps; ++step) {
      if (32 * step >= item.columns(piece)) break;
      const uint4 token = block.shared.unweighed[first + 4 * step];
      squares.add<H>({token.x, token.y, token.z, token.w});
    }
  }

  // Leaves the partial sums in the shared memory of this `turn`.
  TM_DEVICE void run(Cursor& cursor, int turn, bool) {
    Shared& shared = block.shared;
#pragma unroll 1
    for (int piece = 0; piece < P::kPieces && item.columns(piece) > 0; ++piece) {
      const int place = warp * kRingPieces + cursor.place();
      shared.full[place].wait(cursor.parity());
      multiply_piece(piece, shared.rings[place]);
      __syncwarp();  // every lane has read the piece
      shared.empty[place].arrive();
      cursor.advance();
    }
    if (lane_id() % 4 == 0) reinterpret_cast<float*>(shared.sums[turn][warp])[lane_id() / 4] = sums[0];
    if (adds_squares() && lane_id() == 0) shared.squares[turn][warp] = squares.products[0];
  }

  // As `PackedItem` does.
  TM_DEVICE static float2 add_items(const Shared& shared, int turn, int tile, float& squares) {
    float2 total = {};
#pragma unroll
    for (int share = 0; share < P::kShares; ++share) {
      const float2 own = shared.sums[turn][tile * P::kShares + share][lane_id() % P::kTilePairs];
      total = {total.x + own.x, total.y + own.y};
      if (P::kStage == Stage::qkv) squares += shared.squares[turn][share];
    }
    return total;
  }
};

template <typename P>
using ItemWork = Either<P::kIsPacked, PackedItem<P>, FloatItem<P>>;
