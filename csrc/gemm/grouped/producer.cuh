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

// The rows of x for every kStride-th token of an item, from `first` on.
template <int kStride, int kCount>
TM_DEVICE void find_rows(u32 (&rows)[kCount], const Params& p, const Item& item, int first) {
  const int position = item.first + first, left = item.count - first;
#pragma unroll
  for (int i = 0; i < kCount; ++i) rows[i] = position + i * kStride;
  if (!p.sources) return;
  const int* const sources = p.sources + position;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (i * kStride < left) rows[i] = __ldcg(sources + i * kStride);
  }
}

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
    tokens_left = item.count - first;
    u32 rows[kPasses], scale_rows[kColumnPasses];
    find_rows<kPassTokens>(rows, p, item, first);
    if (C::F::kFp8) find_rows<C::kProducers>(scale_rows, p, item, thread);
    const u8* const first_row = p.x.data + offset;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) sources[pass] = first_row + u64(rows[pass]) * p.x.row_bytes;
#pragma unroll
    for (int pass = 0; pass < kColumnPasses && C::F::kFp8; ++pass)
      scales[pass] = C::F::kFolded ? p.x.scales + scale_rows[pass] : p.x.scales_of(scale_rows[pass]);
    place = 128 * first + 16 * (chunk ^ first % 8);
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
  Report unreported = {};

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

  TM_DEVICE void copy_column(Column& column, const Job& job, int token) const {
    const Item& item = job.item;
    const int position = item.first + token;
    // Consumers count columns from the first section's, which moves them down a row for each section.
    const int row = position + job.section * (p.section_rows - 1);
    if (p.targets && token < item.count) copy_4(&column.target, p.targets + position);
    else column.target = token < item.count ? row : -1;
    if (p.gains && token < item.count) copy_4(&column.gain, p.gains + position);
    else column.gain = 1.0f;
  }

  TM_DEVICE void produce(const Job& job, Report report) {
    const Item& item = job.item;
    TokenCopier<C> tokens(p, item, thread);
    Either<C::kTransposed, ColumnCopier<C>, SlabCopier<C>> weights(p, item, warp, job.band_tiles == 1);
    const auto fill = [&](StageWeights<C>& stage, bool last) {
      tokens.copy(ring.tokens[cursor.stage]);
#pragma unroll
      for (int pass = 0; pass < TokenCopier<C>::kColumnPasses; ++pass) {
        const int token = thread + pass * C::kProducers;
        if ((C::kScalesGroups || (C::F::kFolded && last)) && token < item.count)
          copy_4(stage.token_scales + token, tokens.scales[pass]++);
        if (last && token < C::kMaxTokens) copy_column(stage.columns[token], job, token);
      }
      hand_over([&](Barrier& full) { return weights.copy(stage, full, last); });
    };
    StageWeights<C>* stage = &claim_stage();
    if (thread == 0) stage->item = item, stage->report = report;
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

  TM_DEVICE void produce_low_rank(const Job& job) {
    const Item& item = job.item;
#pragma unroll 1
    for (int rank = 0; rank == 0 || rank < p.factor.rank; rank += kRankStep) {
      StageWeights<C>& stage = claim_stage();
      copy_terms(ring.tokens[cursor.stage], p, item, rank, thread);
      copy_factor(stage, p, item, rank, thread);
#pragma unroll 1
      for (int token = thread; token < C::kMaxTokens; token += C::kProducers)
        copy_column(stage.columns[token], job, token);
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
    produce({item, 0, 0, int(gridDim.y)}, {});
  }

  // Asking costs a trip to L2, so after some rounds it waits once for all of the previous product.
  TM_DEVICE void await_tokens(int round, const Job& job) const {
    constexpr int kEarlyRounds = 16;
    if (round == kEarlyRounds) wait_for_previous_kernel();
    if (round <= kEarlyRounds)  // the last time, to drop what L1 holds of unfinished bands
      await_reports(p.overlap.awaited + job.band, job.band_tiles * p.overlap.awaited_per_tile);
  }

  // A report costs the consumers a fence, so it waits until the counter changes. Returns the one that is due.
  TM_DEVICE Report add_unreported(const Job& job) {
    if (!C::kOverlaps || !p.overlap.reports) return {};
    const int counter = p.overlap.reports_by_band ? job.band : job.section;
    const Report due = counter == unreported.counter ? Report{} : unreported;
    unreported = {counter, unreported.items - due.items + 1};
    return due;
  }

  // Finding a job takes microseconds, so the lanes find those of several rounds at once.
  TM_DEVICE Job find_job(const Schedule<C>& schedule, int own, int round) const {
    const bool is_fixed = round < schedule.fixed_rounds;
    if (!is_fixed || round % kPlannedJobs == 0) {
      const u32 index =
          is_fixed ? schedule.fixed_index(own, round + lane_id()) : schedule.claimed_index(claim_item(round));
      __syncwarp();  // the last jobs are read
      if (lane_id() < kPlannedJobs) ring.jobs[warp][lane_id()] = schedule.job(p, index);
      __syncwarp();
    }
    return ring.jobs[warp][round % kPlannedJobs];
  }

  TM_DEVICE void run_items() {
    const bool starts_early = C::kOverlaps && p.overlap.awaited;
    const int own = team * gridDim.x + blockIdx.x, first_tile = u32(own) / p.row_blocks;
    if (C::kOverlaps && first_tile < p.overlap.guessed_experts)  // as if each expert had one tile
      prefetch({first_tile, (own - first_tile * p.row_blocks) * C::kSlabs, 0, 1});
    if (!p.tiles_are_settled) follow_previous_kernel();
    if (p.tiles && first_tile < p.tile_capacity) prefetch_line_to_l1(p.tiles + first_tile);
    const Schedule<C> schedule(p, starts_early);
    for (int round = 0;; ++round) {
      const Job job = find_job(schedule, own, round);
      if (round == 0) {
        if (!C::kTransposed) prefetch(job.item);
        if (starts_early) release_next_kernel();
        else if (p.tiles_are_settled) follow_previous_kernel();
      }
      if (job.item.count < 0) break;
      if (job.item.count == 0) continue;
      if (starts_early) await_tokens(round, job);
      produce(job, add_unreported(job));
      if (C::kAdapted) produce_low_rank(job);
    }
    StageWeights<C>& stage = claim_stage();
    if (thread == 0) stage.item.count = -1, stage.report = unreported;
    hand_over([](Barrier&) { return 0u; });
    if (starts_early) wait_for_previous_kernel();  // so that its end follows from this kernel's
  }

  TM_DEVICE void run() {
    if constexpr (C::kSplit) run_split();
    else run_items();
    commit_copies();
    wait_for_copies<0>();
  }
};

}  // namespace grouped
