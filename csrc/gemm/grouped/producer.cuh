// The warps that copy a team's work into the ring. See grouped_gemm.cu.
#pragma once

#include "gemm/grouped/low_rank.cuh"
#include "gemm/grouped/schedule.cuh"
#include "gemm/grouped/split.cuh"
#include "gemm/grouped/transposed.cuh"

namespace grouped {

// A producer warp has a whole stage's time for a few dozen instructions, each of which waits for the
// one before. So an item's addresses are worked out once, and only advanced from stage to stage.

// One warp's copies of one slab.
template <typename C>
struct SlabCopier {
  const u8 *codes, *scales, *zeros;
  const float* row_scales;
  u64 policy;
  int slab;
  bool exists;

  TM_DEVICE SlabCopier(const Params& p, const Item& item, int slab, bool read_once)
      : codes(p.weights.codes<typename C::F>(item.expert, item.slab + slab)),
        scales(p.weights.scales<typename C::F>(item.expert, item.slab + slab)),
        zeros(p.weights.zeros<typename C::F>(item.expert, item.slab + slab)),
        row_scales(p.weights.row_scales(item.expert) + (item.slab + slab) * kSlabRows),
        policy(cache_policy(read_once)),
        slab(slab),
        exists(slab < C::kSlabs && (item.slab + slab) * kSlabRows < p.weights.rows) {
    const int first = C::first_k_tile(p), spans = first / C::F::kSpanTiles;
    codes += first * kSlabTiles * C::F::kTileCodeBytes;
    scales += spans * kSlabTiles * C::F::kTileScaleBytes, zeros += spans * kSlabTiles * C::F::kTileZeroBytes;
  }

  // Returns the bytes on their way.
  TM_DEVICE u32 copy(StageWeights<C>& stage, Barrier& full, bool last) const {
    if (!exists) return 0;
    copy_run<C::kSlabCodeBytes>(stage.codes[slab], codes, full, policy);
    copy_run<C::kSlabScaleBytes>(stage.scales(slab), scales, full, policy);
    copy_run<C::kSlabZeroBytes>(stage.zeros(slab), zeros, full, policy);
    if (last) copy_run<4 * kSlabRows>(stage.row_scales + slab * kSlabRows, row_scales, full, policy);
    return C::kSlabCodeBytes + C::kSlabScaleBytes + C::kSlabZeroBytes + (last ? 4 * kSlabRows : 0);
  }

  TM_DEVICE void advance_to(int k_tile) {
    codes += C::kSlabCodeBytes;
    if (C::kDepth >= C::F::kSpanTiles || k_tile % C::F::kSpanTiles == 0)
      scales += C::kSlabScaleBytes, zeros += C::kSlabZeroBytes;
  }
};

// One thread's copies of an item's tokens: the same 16-byte chunk of every kPassTokens-th one.
template <typename C>
struct TokenCopier {
  static constexpr int kPassTokens = C::kProducers / 8;
  static constexpr int kPasses = C::kMaxTokens / kPassTokens;
  static_assert(C::kMaxTokens % kPassTokens == 0, "every pass is whole");
  static constexpr int kColumnPasses = ceil_div(C::kMaxTokens, C::kProducers);

  const u8* sources[kPasses];
  const float* scales[kColumnPasses];
  u32 place;  // of the first chunk in a stage
  int tokens_left, bytes_left;

  TM_DEVICE TokenCopier(const Params& p, const Item& item, int thread) {
    const int chunk = thread % 8, first = thread / 8;
    const int offset = C::first_k_tile(p) * kTileK * C::F::kElementBytes + 16 * chunk;
    const auto row_of = [&](int token) -> u32 {
      return p.sources && token < item.count ? __ldcg(p.sources + item.first + token) : item.first + token;
    };
    u32 rows[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) rows[pass] = row_of(first + pass * kPassTokens);
#pragma unroll
    for (int pass = 0; pass < kColumnPasses; ++pass) {
      if (!C::F::kFp8) break;
      const u32 row = row_of(thread + pass * C::kProducers);
      scales[pass] = C::F::kFolded ? p.x.scales + row : p.x.scales_of(row);
    }
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) sources[pass] = p.x.row(rows[pass]) + offset;
    place = 128 * first + 16 * (chunk ^ first % 8);
    tokens_left = item.count - first;
    bytes_left = p.x.valid_bytes - offset;
  }

  // Tokens past the item's are zeroed, which reads nothing and needs no branch.
  TM_DEVICE void copy(StageTokens<C>& stage) const {
#pragma unroll
    for (int i = 0; i < kPasses * C::kLines; ++i) {
      const int token = i / C::kLines * kPassTokens, line = i % C::kLines;
      copy_16_or_zero(reinterpret_cast<u8*>(stage.chunks[line][token]) + (place ^ 16 * (token % 8)),
                      sources[i / C::kLines] + 128 * line, token >= tokens_left || 128 * line >= bytes_left);
    }
  }

  TM_DEVICE void advance() {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) sources[pass] += 128 * C::kLines;
    bytes_left -= 128 * C::kLines;
  }
};

template <typename C>
struct Producer {
  const Params& p;
  Ring<C>& ring;
  const int team;
  const int thread;  // among the team's producers
  const int warp;
  Cursor<C> cursor;
  int unused_stages = Ring<C>::kStages;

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

  TM_DEVICE StageWeights<C>& claim_stage() {
    if (unused_stages) --unused_stages;
    else sync_threads(Ring<C>::empty_barrier(team, cursor.stage), C::kTeamThreads);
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
    TokenCopier<C> tokens(p, item, thread);
    Either<C::kTransposed, ColumnCopier<C>, SlabCopier<C>> weights(p, item, warp, read_once);
    const auto fill = [&](StageWeights<C>& stage, bool last) {
      tokens.copy(ring.tokens[cursor.stage]);
#pragma unroll
      for (int pass = 0; pass < TokenCopier<C>::kColumnPasses; ++pass) {
        const int token = thread + pass * C::kProducers;
        if ((C::kScalesGroups || (C::F::kFolded && last)) && token < item.count)
          copy_4(stage.token_scales + token, tokens.scales[pass]++);
        if (last && token < C::kMaxTokens) copy_column(stage.columns[token], item, token);
      }
      hand_over([&](Barrier& full) { return weights.copy(stage, full, last); });
    };
    StageWeights<C>* stage = &claim_stage();
    if (thread == 0) stage->item = item;
    if (C::kTransposed && warp == 0) {
      const float unit = find_unit<C>(p.weights, item.expert);
      if (thread == 0) stage->unit = unit;
    }
#pragma unroll 1
    for (int k_tile = C::kDepth; k_tile < C::k_tiles(p); k_tile += C::kDepth) {
      fill(*stage, false);
      stage = &claim_stage();
      tokens.advance();
      weights.advance_to(k_tile);
    }
    fill(*stage, true);
  }

  TM_DEVICE void produce_low_rank(const Item& item) {
#pragma unroll 1
    for (int rank = 0; rank == 0 || rank < p.factor.rank; rank += kRankStep) {
      StageWeights<C>& stage = claim_stage();
      copy_terms(ring.tokens[cursor.stage], p, item, rank, thread);
      copy_factor(stage, p, item, rank, thread);
#pragma unroll 1
      for (int token = thread; token < C::kMaxTokens; token += C::kProducers)
        copy_column(stage.columns[token], item, token);
      hand_over([](Barrier&) { return 0u; });
    }
  }

  // Brings this team's first weights into L2 while the previous kernel drains, or the tokens' rows are looked up.
  TM_DEVICE void prefetch(const Item& item) const {
    const int k_tiles = min(C::k_tiles(p), Ring<C>::kStages * C::kDepth);
    if (item.count > 0 && thread < C::kSlabs && (item.slab + thread) * kSlabRows < p.weights.rows) {
      prefetch_bulk(SlabCopier<C>(p, item, thread, false).codes, k_tiles * kSlabTiles * C::F::kTileCodeBytes);
    }
  }

  // The number of items that all teams have taken beyond their first.
  TM_DEVICE int claim_item(int round) const {
    const int claimed = thread == 0 ? atomicAdd(p.next_item, 1) : 0;
    if (C::kProducerWarps == 1) return warp_uniform(claimed);
    if (thread == 0) ring.claimed[round % 2] = claimed;
    sync_threads(Ring<C>::team_barrier(team, kClaimBarrier),
                 C::kProducers);  // for the team's other producers to read it
    return warp_uniform(ring.claimed[round % 2]);
  }

  TM_DEVICE void run_split() {
    const Item item = split_item<C>(p);
    prefetch(item);
    follow_previous_kernel();
    produce(item, gridDim.y == 1);
  }

  TM_DEVICE void run_items() {
    if (!p.tiles_are_settled) follow_previous_kernel();
    int index = team * gridDim.x + blockIdx.x;
    TokenTile tile = load_tile<C>(p, index);
    const Schedule<C> schedule(p);
    if (index >= schedule.working) index = schedule.items;
    if (!C::kTransposed && index < schedule.items) prefetch(find_item<C>(p, index, tile));
    if (p.tiles_are_settled) follow_previous_kernel();
    for (int round = 0; index < schedule.items; ++round) {
      const Item item = find_item<C>(p, index, tile);
      const bool read_once = tile.band_count <= C::kMaxTokens;
      if (!schedule.claiming) {  // the next tile is known, and loads while this item is copied
        index += schedule.working;
        tile = load_tile<C>(p, index);
      }
      if (item.count > 0) produce(item, read_once);
      if (C::kAdapted && item.count > 0) produce_low_rank(item);
      if (schedule.claiming) {
        index = schedule.teams + claim_item(round);
        tile = load_tile<C>(p, index);
      }
    }
    StageWeights<C>& stage = claim_stage();
    if (thread == 0) stage.item.count = -1;
    hand_over([](Barrier&) { return 0u; });
  }

  TM_DEVICE void run() {
    if constexpr (C::kSplit) run_split();
    else run_items();
    commit_copies();
    wait_for_copies<0>();
  }
};

}  // namespace grouped
