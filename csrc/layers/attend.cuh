// The fetchers' attention, in the memory of the rings. A team stands for a block of paged_attention.cu, and gives its
// bits.
//
// There a warp scores every eighth or fourth tile of keys, and adds up their values. Here it scores the same tiles, two
// stages of them in a pass. But it then adds up a strip of the columns of all warps' tiles, with sums for each warp. So
// those sums meet in registers.
#pragma once

#include "attention/partial.cuh"
#include "layers/mail.cuh"

using Cache = PagesOf<settings::Pages, H, kWidth>;

constexpr int kPassTiles = kPassStages + 1;  // of a warp: the last is the new key's
constexpr int kHeadSteps = kWidth / 16;
static_assert(kHeadSteps % 2 == 0 && kGroup <= 8, "queries are loaded two steps at a time, as one operand's columns");

// In base 2. Rounding it here keeps the product out of a later sum, as in paged_attention.cu.
TM_DEVICE float load_sink(const Block& block, int head) {
  if (!settings::kHasExtras || !block.extras().sinks) return -infinity();
  return __fmul_rn(H::to_float(__ldcg(block.extras().sinks + head), 0), kLog2E);
}

// What turns a whole head's sums into its results.
TM_DEVICE float result_factor(Partial& whole, float sink) {
  whole.add({sink, 1.0f, {}});
  return fast_reciprocal(whole.total);
}

// A lane has two queries: 2 * (lane % 4) and the next.
template <bool kIsSplit>
struct Team {
  static constexpr int kTeams = kIsSplit ? 2 : 1;
  static constexpr int kTeamWarps = kFetchers / kTeams;
  static constexpr int kTeamThreads = 32 * kTeamWarps;
  static constexpr int kStageKeys = kTeamWarps * kTile;
  static constexpr int kStripSteps = ceil_div(kHeadSteps, kTeamWarps);
  static constexpr int kStrips = ceil_div(kHeadSteps, kStripSteps);
  using Memory = TeamMemory<kTeamWarps>;
  using Sums = float[kTeamWarps][kStripSteps][4];  // of this warp's strip, by the warp that scored the keys

  const Block& block;
  const Pool& pool;
  Memory& memory;
  u32 team, warp;
  int key_head, split;
  int position, oldest;
  int begin, end;  // of the split's old keys
  bool is_padding, are_lost;
  Pages pages;
  int stage_page;  // lane i has that of this warp's tile in stage i, of 32 stages
  int new_page;
  float top[2] = {kNoScore, kNoScore};
  float total[2] = {};  // of this lane's keys

  TM_DEVICE Cache cache() const { return {pages, 0, kKeyHeads}; }
  TM_DEVICE int thread() const { return 32 * warp + lane_id(); }
  TM_DEVICE int tile_start(int stage) const { return begin + stage * kStageKeys + warp * kTile; }
  TM_DEVICE bool has_stage(int stage) const { return begin + stage * kStageKeys < end; }
  TM_DEVICE bool has_split() const { return !kIsSplit || split < pool.splits; }
  TM_DEVICE bool takes_new_key() const { return !kIsSplit || split == pool.splits - 1; }
  TM_DEVICE void sync() const { sync_threads(kInFirstTeam + team, kTeamThreads); }

  TM_DEVICE HeadTile<kWidth>& tile_of(int stage, bool is_value) const {
    KeyTile<kWidth>& tile = memory.tiles[stage][warp];
    return is_value ? tile.values : tile.keys;
  }

  TM_DEVICE static Memory& memory_of(Shared& shared, u32 team) {
    if constexpr (kIsSplit) return shared.split_teams[team];
    else return shared.whole_team;
  }

  // An item is a key head and a split. A team beyond the last one finds no keys, and posts nothing.
  TM_DEVICE Team(const Block& block, u32 fetcher, u32 item, int given_position)
      : block(block),
        pool(block.pool()),
        memory(memory_of(block.shared, fetcher / kTeamWarps)),
        team(fetcher / kTeamWarps),
        warp(fetcher % kTeamWarps),
        key_head(item % kKeyHeads),
        split(item / kKeyHeads),
        position(max(0, given_position)),
        oldest(max(0, position - pool.window + 1)),
        is_padding(given_position < 0),
        pages(pool.pages) {
    const i64 earlier_rows = i64(block.place_in_pool()) * pages.pages * (kKeyHeads * 2 * Cache::kPageTokens);
    pages.data += earlier_rows * Cache::kRowBytes;
    pages.scales += earlier_rows;
    const bool is_listed = position / Cache::kPageTokens < pages.columns;
    const int start = is_listed ? oldest / kTile * kTile : position;
    const int length = ceil_div(position - start, kTile * (kIsSplit ? pool.splits : 1)) * kTile;
    begin = warp_uniform(has_split() ? min(start + split * length, position) : position);
    end = warp_uniform(min(begin + length, position));
    stage_page = cache().page_at(tile_start(lane_id()));
    new_page = is_padding ? -1 : cache().page_at(position);
  }

  // Starts to copy this warp's keys or values of a pass. What a stage lacks becomes zeros.
  TM_DEVICE void copy(int first_stage, bool is_value) {
#pragma unroll 1
    for (int stage = 0; stage < kPassStages && has_stage(first_stage + stage); ++stage) {
      const int start = tile_start(first_stage + stage);
      const int page = __shfl_sync(kAllLanes, stage_page, (first_stage + stage) % 32);
      const bool is_held = start < end && cache().holds(page);
      are_lost |= max(start, oldest) < end && !is_held;
      const i64 row = is_held ? cache().row_of(page, key_head, is_value, start) : 0;
      cache().copy(tile_of(stage, is_value), row, oldest - start, is_held ? end - start : 0);
    }
    commit_copies();
    const int next = first_stage + kPassStages;
    if (is_value && next % 32 == 0) stage_page = cache().page_at(tile_start(next + lane_id()));
  }

  TM_DEVICE void prefetch_second_pass() const {
    const int stage = lane_id();
    const int start = tile_start(stage);
    if (stage / kPassStages != 1 || start >= end || !cache().holds(stage_page)) return;
#pragma unroll
    for (int is_value = 0; is_value < 2; ++is_value) {
      const i64 row = cache().row_of(stage_page, key_head, is_value, start);
      prefetch_bulk(pages.data + row * Cache::kRowBytes, kTile * Cache::kRowBytes);
    }
  }

  // Waits for this lane's copies of them.
  TM_DEVICE void land(int first_stage, bool is_value) const {
    wait_for_copies<1>();
#pragma unroll 1
    for (int stage = 0; Cache::kFp8 && stage < kPassStages && has_stage(first_stage + stage); ++stage)
      Cache::widen(tile_of(stage, is_value));
  }

  // Normalizes and rotates one of the queries, the new key and the new value, which are numbered in that order.
  TM_DEVICE void prepare_head(int number, bool exists) const {
    const Params& p = block.p;
    const int chunk = OneHead::chunk();
    const bool is_query = number < kGroup;
    const bool is_value = number > kGroup;
    const int head = is_query ? key_head * kGroup + number : kQueryHeads + is_value * kKeyHeads + key_head;
    const u16* norm = is_query ? block.layer().q_norm : is_value ? nullptr : block.layer().k_norm;
    const NewTokens angles = {{}, {}, {}, nullptr, p.cos, p.sin, 0, 1};
    OneHead::Source source;
    if (exists) source = OneHead::source_of(angles, {nullptr, norm}, !is_value, 0, 0, 0, 0);
    source.words = nullptr;
    OneHead own;
    own.load(angles, source);
    const bool is_stored = exists && !is_query && cache().holds(new_page);
    i64 row = is_stored ? cache().row_of(new_page, key_head, is_value, position) : -1;
    work_out_now(row);
    uint4* target = is_query ? memory.queries[number] : is_value ? &memory.new_values.at(0, 0) : memory.new_key;

    if (exists) own.words = receive(reinterpret_cast<const uint4*>(block.mail().qkv + head * kWidth) + chunk);
    const uint4 words = own.finish(p.eps);
    const uint4 stored = cache().template store<OneHead::kLanes>(row, chunk, words);
    if (exists) target[chunk] = is_query ? words : stored;
  }

  TM_DEVICE void prepare_heads() const {
    for (int index = OneHead::kChunks + thread(); index < kTile * OneHead::kChunks; index += kTeamThreads)
      memory.new_values.at(index / OneHead::kChunks, index % OneHead::kChunks) = {};
    if (settings::kHasExtras && !kIsSplit && warp == kTeamWarps - 1 && lane_id() < 8)
      memory.sinks[lane_id()] = load_sink(block, key_head * kGroup + min(lane_id(), kGroup - 1));
    const int heads = has_split() ? kGroup + 2 * takes_new_key() : 0;
#pragma unroll 1
    for (int first = 32 * warp / OneHead::kLanes; first < heads; first += kTeamThreads / OneHead::kLanes) {
      const int number = first + lane_id() / OneHead::kLanes;
      prepare_head(number, number < heads && OneHead::has_chunk());
    }
  }

  // A lane gets keys lane / 4 and eight more. It has no branch, so tiles that are absent give anything.
  TM_DEVICE void multiply_keys(float (&scores)[kPassTiles][4]) const {
    const int lane = lane_id();
    float products[kPassTiles][2][4] = {};  // of the even steps and of the odd ones
#pragma unroll
    for (int step = 0; step < kHeadSteps; step += 2) {
      Pair queries[4];
      Pair keys[4];
      load_matrices(queries, &memory.queries[lane % 8][2 * step] + lane / 8);
#pragma unroll
      for (int i = 0; i < 2 * kPassStages; ++i) {
        load_matrices(keys, &tile_of(i / 2, false).at(lane % 16, 2 * (step + i % 2) + lane / 16));
        H::mma(products[i / 2][i % 2], keys, queries[i % 2 * 2], queries[i % 2 * 2 + 1]);
      }
      // The new key's even step becomes row 0, and its odd step row 8.
      load_matrices(keys, memory.new_key + 2 * step + (lane / 16 + lane / 8 % 2 * 2));
#pragma unroll
      for (int i = 0; i < 2; ++i) H::mma(products[kPassStages][i], keys, queries[2 * i], queries[2 * i + 1]);
    }
    const float scale = block.p.score_scale * kLog2E;
#pragma unroll
    for (int i = 0; i < 4 * kPassTiles; ++i) {
      const int odd = i / 4 < kPassStages ? i % 4 : 2 + i % 2;
      scores[i / 4][i % 4] = (products[i / 4][0][i % 4] + products[i / 4][1][odd]) * scale;
    }
  }

  // Scores this warp's tiles of a pass, and leaves each key's weight in shared memory.
  TM_DEVICE void score(int first_stage, bool takes_new) {
    const int lane = lane_id();
    float scores[kPassTiles][4];
    float bests[2 * kPassTiles];
    multiply_keys(scores);
#pragma unroll
    for (int tile = 0; tile < kPassTiles; ++tile) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int row = lane / 4 + i / 2 * 8;
        const int key = tile_start(first_stage + tile) + row;
        const bool is_seen = tile < kPassStages ? key >= oldest && key < end : takes_new && i < 2 && row == 0;
        if (!is_seen) scores[tile][i] = -infinity();
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) bests[2 * tile + half] = fmaxf(scores[tile][half], scores[tile][2 + half]);
    }
#pragma unroll
    for (int distance = 4; distance < 32; distance *= 2) {
#pragma unroll
      for (float& best : bests) best = fmaxf(best, __shfl_xor_sync(kAllLanes, best, distance));
    }
#pragma unroll
    for (int tile = 0; tile < kPassTiles; ++tile) {
      float* own = scores[tile];
      float shrink[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float best = fmaxf(top[half], bests[2 * tile + half]);
        own[half] = fast_exp2(own[half] - best);
        own[2 + half] = fast_exp2(own[2 + half] - best);
        shrink[half] = fast_exp2(top[half] - best);
        top[half] = best;
        total[half] = fmaf(total[half], shrink[half], own[half] + own[2 + half]);
      }
      memory.weights[tile][warp][lane] = {transpose_matrix(H::to_pair(own[0], own[1])),
                                          transpose_matrix(H::to_pair(own[2], own[3]))};
      if (lane < 4) memory.shrinks[tile][warp][lane] = {shrink[0], shrink[1]};
    }
  }

  TM_DEVICE void write_stats() {
#pragma unroll
    for (float& own : total) {
      if (is_padding) own = 1.0f;  // which gives zeros
      if (are_lost) own = __uint_as_float(kNanBits);
#pragma unroll
      for (int distance = 4; distance < 32; distance *= 2) own += __shfl_xor_sync(kAllLanes, own, distance);
    }
    if (lane_id() < 4) memory.stats[warp][lane_id()] = {top[0], total[0], top[1], total[1]};
  }

  TM_DEVICE void add_tile(Sums& sums, int tile, int scorer, int lane) const {
    HeadTile<kWidth>& rows = tile < kPassStages ? memory.tiles[tile][scorer].values : memory.new_values;
    const uint2 weights = memory.weights[tile][scorer][lane];
    const float2 shrinks = memory.shrinks[tile][scorer][lane % 4];
#pragma unroll
    for (int i = 0; i < kStripSteps; ++i) {
      const int step = min(warp * kStripSteps + i, kHeadSteps - 1);
      Pair values[4];
      load_matrices_transposed(values, &rows.at(lane % 8 + lane / 16 * 8, 2 * step + lane / 8 % 2));
#pragma unroll
      for (int j = 0; j < 4; ++j) sums[scorer][i][j] *= j % 2 ? shrinks.y : shrinks.x;
      H::mma(sums[scorer][i], values, weights.x, weights.y);
    }
  }

  TM_DEVICE void add_values(Sums& sums, int first_stage, bool has_new) const {
    const int lane = lane_id();
#pragma unroll
    for (int stage = 0; stage < kPassStages; ++stage) {
      if (!has_stage(first_stage + stage)) break;
#pragma unroll
      for (int scorer = 0; scorer < kTeamWarps; ++scorer) add_tile(sums, stage, scorer, lane);
    }
    if (has_new) add_tile(sums, kPassStages, kTeamWarps - 1, lane);
  }

  // One query's columns lane / 4 + 8 * i of the strip.
  TM_DEVICE Partial add_warps(const Sums& sums, int half, int lane) const {
    Partial parts[kTeamWarps];
#pragma unroll
    for (int i = 0; i < kTeamWarps; ++i) {
      const float4 stats = memory.stats[i][lane % 4];
      const float* first = sums[i][0] + half;
      const float* second = sums[i][kStripSteps - 1] + half;
      parts[i] = {half ? stats.z : stats.x, half ? stats.w : stats.y, {first[0], first[2], second[0], second[2]}};
    }
    return Partial::sum_of(parts);
  }

  TM_DEVICE void post_part(const Partial& whole, int query, int lane) const {
    Part& part = block.p.parts[((key_head * kGroup + query) * kStrips + warp) * pool.splits + split];
#pragma unroll
    for (int i = 0; i < 2 * kStripSteps; ++i)
      post_tagged(part.sums + 8 * i + lane / 4, (&whole.sums.x)[i], block.index);
    if (lane < 8) post_tagged(part.stats + lane / 4, lane < 4 ? whole.top : whole.total, block.index);
  }

  TM_DEVICE void post_strip(const Sums& sums) const {
    const int lane = lane_id();
    Partial wholes[2] = {add_warps(sums, 0, lane), add_warps(sums, 1, lane)};
    if constexpr (kIsSplit) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int query = 2 * (lane % 4) + half;
        if (query < kGroup && has_split()) post_part(wholes[half], query, lane);
      }
    } else {
      const auto sink = [&](int half) {
        return settings::kHasExtras ? memory.sinks[lane % 4 * 2 + half] : -infinity();
      };
      const float factors[2] = {result_factor(wholes[0], sink(0)), result_factor(wholes[1], sink(1))};
      u16* row = block.mail().attended + (key_head * kGroup + lane / 4) * kWidth + 16 * warp + 2 * (lane % 4);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const Pair by_column = H::to_pair((&wholes[0].sums.x)[i] * factors[0], (&wholes[1].sums.x)[i] * factors[1]);
        const Pair by_query = transpose_matrix(by_column);
        if (lane / 4 < kGroup) post_pair(row + 8 * i, by_query);
      }
    }
  }

  TM_DEVICE void run() {
    are_lost = !is_padding && !cache().holds(new_page);
#pragma unroll 1
    for (int is_value = 0; is_value < 2; ++is_value) copy(0, is_value);
    if (!kIsSplit) prefetch_second_pass();
    prepare_heads();
    sync();  // the queries and the new key are written

    Sums sums = {};
#pragma unroll 1
    for (int stage = 0;; stage += kPassStages) {
      const bool is_last = !has_stage(stage + kPassStages);
      const bool has_new = is_last && takes_new_key() && !is_padding;
      land(stage, false);
      __syncwarp();  // the other lanes' keys have landed too
      score(stage, has_new && warp == kTeamWarps - 1);
      if (is_last) write_stats();
      __syncwarp();  // every lane has read the keys
      if (is_last) commit_copies();
      else copy(stage + kPassStages, false);
      land(stage, true);
      sync();  // every warp's values and weights are there
      add_values(sums, stage, has_new);
      if (is_last) break;
      sync();  // every warp has read them
      copy(stage + kPassStages, true);
    }
    if (warp < kStrips) post_strip(sums);
    __syncwarp();  // or ptxas takes the loop over the layers for divergent, and spills
  }
};

// All fetchers of a block that attends call this.
template <bool kIsSplit>
TM_DEVICE void attend(const Block& block, u32 fetcher) {
  using OwnTeam = Team<kIsSplit>;
#pragma unroll 1
  for (int first = block.from_last(); first < kKeyHeads * block.pool().splits;
       first += OwnTeam::kTeams * block.workers) {
    const int item = first + fetcher / OwnTeam::kTeamWarps * block.workers;
    OwnTeam team(block, warp_uniform(fetcher), warp_uniform(item), warp_uniform(block.shared.position));
    if (first == block.from_last()) sync_threads(kRingsAreFree, kThreads);
    else sync_threads(kAmongFetchers, kFetcherThreads);  // every warp has read the last item's memory
    team.run();
  }
  publish_barriers_to_bulk_copies();  // and this thread's writes to the rings' memory
  if (kIsSplit) sync_threads(kHasAttended, kThreads);
  else sync_threads(kAmongFetchers, kFetcherThreads);  // that memory is free again
}
