// The warps that choose a team's work and copy it into the ring. See grouped_gemm.cu.
#pragma once

#include "grouped_ring.cuh"

constexpr int kSlabCodeBytes = kDepth * kSlabTiles * kTileCodeBytes;  // in a stage
constexpr int kSlabScaleBytes = kStageSpans * kSlabTiles * kTileScaleBytes;
constexpr int kSlabZeroBytes = kStageSpans * kSlabTiles * kTileZeroBytes;

TM_DEVICE TokenTile load_tile(const Params& p, int item_index) {
  const int index = min(u32(item_index) / p.row_blocks, p.tile_capacity - 1);
  if (!p.tiles) return make_tile(0, 0, p.dense_tokens, index, kMaxTokens);
  const int4 words = __ldcg(reinterpret_cast<const int4*>(p.tiles) + index);
  return {words.x, words.y, words.z, words.w};
}

// Within a band the token tile changes fastest, and the tiles are as equal as kTokenStep allows.
TM_DEVICE Item find_item(const Params& p, int item_index, const TokenTile& tile) {
  const u32 in_band = tile.index * p.row_blocks + u32(item_index) % p.row_blocks;
  if (tile.band_count <= kMaxTokens) return {tile.expert, int(in_band) * kSlabs, tile.band_first, tile.band_count};
  const u32 tiles = ceil_div(tile.band_count, kMaxTokens), steps = ceil_div(tile.band_count, kTokenStep);
  const u32 which = in_band % tiles;
  const int begin = steps * which / tiles * kTokenStep, end = steps * (which + 1) / tiles * kTokenStep;
  return {tile.expert, int(in_band / tiles) * kSlabs, tile.band_first + begin, min(end, tile.band_count) - begin};
}

// A producer warp has a whole stage's time for a few dozen instructions, each of which waits for the
// one before. So an item's addresses are worked out once, and only advanced from stage to stage.

// One warp's copies of one slab.
struct SlabCopier {
  const u8 *codes, *scales, *zeros;
  const float* row_scales;
  u64 policy;
  int slab;
  bool exists;

  TM_DEVICE SlabCopier(const Weights& w, const Item& item, int slab, bool read_once)
      : codes(w.codes(item.expert, item.slab + slab)),
        scales(w.scales(item.expert, item.slab + slab)),
        zeros(w.zeros(item.expert, item.slab + slab)),
        row_scales(w.row_scales(item.expert) + (item.slab + slab) * kSlabRows),
        policy(cache_policy(read_once)),
        slab(slab),
        exists(slab < kSlabs && (item.slab + slab) * kSlabRows < w.rows) {}

  // One lane calls this where there are bulk copies; elsewhere the whole warp does.
  template <int kBytes>
  TM_DEVICE void copy_run(void* shared, const void* global, Barrier& full) const {
    if (kHasBulkCopy) {
      if (kBytes) copy_bulk(shared, global, kBytes, full, policy);
    } else {
#pragma unroll
      for (int offset = 0; offset < kBytes; offset += 512) {
        const int mine = offset + 16 * lane_id();
        if (mine < kBytes) copy_16(static_cast<u8*>(shared) + mine, static_cast<const u8*>(global) + mine);
      }
    }
  }

  // Returns the bytes on their way.
  TM_DEVICE u32 copy(StageWeights& stage, Barrier& full, bool last) const {
    if (!exists) return 0;
    copy_run<kSlabCodeBytes>(stage.codes[slab], codes, full);
    copy_run<kSlabScaleBytes>(stage.scales(slab), scales, full);
    copy_run<kSlabZeroBytes>(stage.zeros(slab), zeros, full);
    if (last) copy_run<4 * kSlabRows>(stage.row_scales + slab * kSlabRows, row_scales, full);
    return kSlabCodeBytes + kSlabScaleBytes + kSlabZeroBytes + (last ? 4 * kSlabRows : 0);
  }

  TM_DEVICE void advance_to(int k_tile) {
    codes += kSlabCodeBytes;
    if (kDepth >= kSpanTiles || k_tile % kSpanTiles == 0) scales += kSlabScaleBytes, zeros += kSlabZeroBytes;
  }
};

// One thread's copies of an item's tokens: the same 16-byte chunk of every kPassTokens-th one.
struct TokenCopier {
  static constexpr int kPassTokens = kProducers / 8;
  static constexpr int kPasses = kMaxTokens / kPassTokens;
  static_assert(kMaxTokens % kPassTokens == 0, "every pass is whole");
  static constexpr int kColumnPasses = ceil_div(kMaxTokens, kProducers);

  const u8* sources[kPasses];
  const float* scales[kColumnPasses];
  u32 place;  // of the first chunk in a stage
  int tokens_left, bytes_left;

  TM_DEVICE TokenCopier(const Params& p, const Item& item, int thread) {
    const int chunk = thread % 8, first = thread / 8;
    const auto row_of = [&](int token) -> u32 {
      return p.sources && token < item.count ? __ldcg(p.sources + item.first + token) : item.first + token;
    };
    u32 rows[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) rows[pass] = row_of(first + pass * kPassTokens);
#pragma unroll
    for (int pass = 0; pass < kColumnPasses; ++pass) {
      if (kFp8) scales[pass] = p.x.scales_of(row_of(thread + pass * kProducers));
    }
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) sources[pass] = p.x.data + 16 * chunk + u64(rows[pass]) * p.x.row_bytes;
    place = 128 * first + 16 * (chunk ^ first % 8);
    tokens_left = item.count - first;
    bytes_left = p.x.valid_bytes - 16 * chunk;
  }

  // Tokens past the item's are zeroed, which reads nothing and needs no branch.
  TM_DEVICE void copy(StageTokens& stage) const {
#pragma unroll
    for (int i = 0; i < kPasses * kLines; ++i) {
      const int token = i / kLines * kPassTokens, line = i % kLines;
      copy_16_or_zero(reinterpret_cast<u8*>(stage.chunks[line][token]) + (place ^ 16 * (token % 8)),
                      sources[i / kLines] + 128 * line, token >= tokens_left || 128 * line >= bytes_left);
    }
  }

  TM_DEVICE void advance() {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) sources[pass] += 128 * kLines;
    bytes_left -= 128 * kLines;
  }
};

struct Producer {
  const Params& p;
  Ring& ring;
  const int team;
  const int thread;  // among the team's producers
  const int warp;
  Cursor cursor;
  int unused_stages = kStages;

  // Each thread arrives for its own copies, and one lane of each warp for the warp's plain stores and bulk copies.
  template <typename CopyWeights>
  TM_DEVICE void hand_over(CopyWeights copy_weights) {
    Barrier& full = ring.full[cursor.stage];
    if (!kHasBulkCopy) copy_weights(full);
    full.arrive_after_copies();
    __syncwarp();
    if (elect_one()) {
      if (kHasBulkCopy) full.arrive_expecting(copy_weights(full));
      else full.arrive();
    }
    cursor.advance();
  }

  TM_DEVICE StageWeights& claim_stage() {
    if (unused_stages) --unused_stages;
    else sync_threads(empty_barrier(team, cursor.stage), kTeamThreads);
    return ring.weights[cursor.stage];
  }

  TM_DEVICE void copy_column(Column& column, const Item& item, int token) const {
    const int position = item.first + token;
    if (p.targets && token < item.count) copy_4(&column.target, p.targets + position);
    else column.target = token < item.count ? position : -1;
    if (p.gains && token < item.count) copy_4(&column.gain, p.gains + position);
    else column.gain = 1.0f;
  }

  TM_DEVICE void produce(const Item& item, bool read_once) {
    TokenCopier tokens(p, item, thread);
    SlabCopier weights(p.weights, item, warp, read_once);
    const auto fill = [&](StageWeights& stage, bool last) {
      tokens.copy(ring.tokens[cursor.stage]);
#pragma unroll
      for (int pass = 0; pass < TokenCopier::kColumnPasses; ++pass) {
        const int token = thread + pass * kProducers;
        if (kFp8 && token < item.count) copy_4(stage.token_scales + token, tokens.scales[pass]++);
        if (last && token < kMaxTokens) copy_column(stage.columns[token], item, token);
      }
      hand_over([&](Barrier& full) { return weights.copy(stage, full, last); });
    };
    StageWeights* stage = &claim_stage();
    if (thread == 0) stage->item = item;
#pragma unroll 1
    for (int k_tile = kDepth; k_tile < p.weights.k_tiles; k_tile += kDepth) {
      fill(*stage, false);
      stage = &claim_stage();
      tokens.advance();
      weights.advance_to(k_tile);
    }
    fill(*stage, true);
  }

  // Brings this team's first weights into L2 while the previous kernel drains, or the tokens' rows are looked up.
  TM_DEVICE void prefetch(const Item& item) const {
    const int k_tiles = min(p.weights.k_tiles, kStages * kDepth);
    if (item.count > 0 && thread < kSlabs && (item.slab + thread) * kSlabRows < p.weights.rows) {
      prefetch_bulk(p.weights.codes(item.expert, item.slab + thread), k_tiles * kSlabTiles * kTileCodeBytes);
    }
  }

  // The number of items that all teams have taken beyond their first.
  TM_DEVICE int claim_item(int round) const {
    const int claimed = thread == 0 ? atomicAdd(p.tile_count + 1 + p.tiles_are_settled, 1) : 0;
    if (kProducerWarps == 1) return warp_uniform(claimed);
    if (thread == 0) ring.claimed[round % 2] = claimed;
    sync_threads(team_barrier(team, kClaimBarrier), kProducers);  // for the team's other producers to read it
    return warp_uniform(ring.claimed[round % 2]);
  }

  TM_DEVICE void run() {
    if (!p.tiles_are_settled) follow_previous_kernel();
    int index = team * gridDim.x + blockIdx.x;
    TokenTile tile = load_tile(p, index);
    const u32 items = (p.tiles ? __ldca(p.tile_count) : p.tile_capacity) * p.row_blocks, teams = kTeams * gridDim.x;
    const u32 rounds = max(1u, (items + teams - 1) / teams);
    // Over many rounds some SMs pull ahead, so teams claim their items. Over a few, they take turns, and
    // some stay idle if the last round would otherwise have too few to keep the memory busy.
    const bool claiming = p.tiles && rounds > 4;
    const int working = !claiming && 3 * items < (3 * rounds - 2) * teams ? (items + rounds - 1) / rounds : teams;
    if (index >= working) index = items;
    if (index < items) prefetch(find_item(p, index, tile));
    if (p.tiles_are_settled) follow_previous_kernel();
    for (int round = 0; index < items; ++round) {
      const Item item = find_item(p, index, tile);
      const bool read_once = tile.band_count <= kMaxTokens;
      if (!claiming) tile = load_tile(p, index += working);
      if (item.count > 0) produce(item, read_once);
      if (claiming) tile = load_tile(p, index = teams + claim_item(round));
    }
    StageWeights& stage = claim_stage();
    if (thread == 0) stage.item.count = -1;
    hand_over([](Barrier&) { return 0u; });
    commit_copies();
    wait_for_copies<0>();
  }
};
