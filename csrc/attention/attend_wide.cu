// As attend_pages.cu, for heads of up to 512 columns, for latent attention, and for scores with a bias by distance.
//
// Grid (blocks of tokens times blocks of a key head's query heads, key heads, splits of the keys). The keys are the
// tensor cores' A operand and the queries their narrow B operand, so one warp holds the sums of eight rows of any
// width. A team has a warp for each eight rows of the block. The teams take turns at the tiles of 16 keys, each through
// a ring of its own, and meet only to add up what they have found.
#include "attention/cache.cuh"
#include "settings.cuh"

using H = Half<settings::kDtype>;
constexpr int kWidth = settings::kWidth, kValueWidth = settings::kValueWidth, kPageTokens = settings::kPageTokens;
constexpr bool kLatent = settings::kLatent;  // the values are the keys' first columns, and a page holds only keys
constexpr bool kBiased = settings::kBiased;
constexpr int kTeams = settings::kTeams, kTeamWarps = settings::kTeamWarps, kStages = settings::kStages;
constexpr int kThreads = 32 * kTeams * kTeamWarps;
constexpr int kWarpRows = 8;
constexpr int kKeySteps = kWidth / 16, kValueSteps = kValueWidth / 16, kChunks = kWidth / 8;
constexpr int kHeldSteps = smaller(kKeySteps, 16) / 2 * 2;  // of the queries, in registers. Others are read each time
constexpr int kPlanes = kLatent ? 1 : 2;

struct Queries {
  const uint4* data;
  i64 token_stride, head_stride;  // in chunks of eight
};

struct Params {
  Queries queries, rotated;  // the columns below kValueWidth, and the others
  Pages pages;
  const i64* requests;
  const i64* positions;
  Results results;
  int tokens, group;
  int block_tokens, block_heads;  // at most 32 tokens
  int window;
  float scale;
  const u16* bias;  // [tokens, heads, distances]
  int distances;
};

// A query, and a row of `Found`, are padded against bank conflicts. Keys are swizzled instead: a copy to a row that
// starts off a line of 128 bytes reads half as much again from L2.
using Head = uint4[kChunks + 1];
using Tile = HeadTile<kWidth>;

struct Found {
  float4 sums[kWarpRows][kValueWidth / 4 + 1];
  float2 stats[kWarpRows];
};

// So many warps of each team write their results at once.
constexpr int kWritingWarps = smaller(kTeamWarps, settings::kSharedBytes / (kTeams * sizeof(Found)));

struct Operands {
  Head queries[kTeamWarps * kWarpRows];
  Tile rings[kTeams][kStages][kPlanes];
};

union Shared {
  Operands operands;
  Found found[kWritingWarps][kTeams];
};
static_assert(sizeof(Shared) <= settings::kSharedBytes, "the launcher provides this much");

TM_DEVICE int warp_in_team() { return kTeamWarps == 1 ? 0 : warp_uniform(threadIdx.x / 32) % kTeamWarps; }
TM_DEVICE int team() { return kTeams == 1 ? 0 : warp_uniform(threadIdx.x / 32) / kTeamWarps; }

TM_DEVICE void sync_team() {
  if constexpr (kTeamWarps == 1) __syncwarp();
  else sync_threads(1 + team(), 32 * kTeamWarps);
}

// The chunk `offset` after `first`, which is a multiple of 8 and so passes through the swizzle as a constant.
TM_DEVICE uint4* chunk_at(Tile& tile, int key, int first, int offset) { return &tile.at(key, offset) + first; }

// Consecutive positions of one request. Its rows go token by token, and within a token head by head.
struct Run {
  const Params& p;
  int first_head, token, tokens, position;

  TM_DEVICE int offset_of(int row) const { return row / p.block_heads; }
  TM_DEVICE int head_of(int row) const { return blockIdx.y * p.group + first_head + row % p.block_heads; }
  TM_DEVICE bool has(int row) const { return offset_of(row) < tokens && first_head + row % p.block_heads < p.group; }
  TM_DEVICE int place_of(int row) const { return (token + offset_of(row)) * int(gridDim.y) * p.group + head_of(row); }

  // Rows that the run lacks keep what they held, which reaches no other row's result.
  TM_DEVICE void copy_queries(Head* queries) const {
#pragma unroll 1
    for (int row = threadIdx.x / 32; row < tokens * p.block_heads; row += kThreads / 32) {
      if (!has(row)) continue;
      const auto start_in = [&](const Queries& from) {
        return from.data + (token + offset_of(row)) * from.token_stride + head_of(row) * from.head_stride;
      };
      const uint4 *plain = start_in(p.queries), *rotated = start_in(p.rotated) - kValueWidth / 8;
#pragma unroll
      for (int i = 0; i < ceil_div(kChunks, 32); ++i) {
        const int chunk = 32 * i + lane_id();
        if (chunk < kChunks) copy_16(&queries[row][chunk], (chunk < kValueWidth / 8 ? plain : rotated) + chunk);
      }
    }
    commit_copies();
  }
};

// This team's share of the keys that a run sees.
struct Keys {
  const Params& p;
  const int* pages;  // the request's row of the table, or null
  int oldest, begin, end;
  bool lacks_page;

  TM_DEVICE Keys(const Run& run, i64 request) : p(run.p), oldest(max(0, run.position - p.window + 1)) {
    pages = u64(request) < p.pages.requests ? p.pages.table + request * p.pages.table_stride : nullptr;
    const int last = run.position < 0 ? 0 : run.position + run.tokens, start = oldest / kTile * kTile;
    lacks_page = last > p.pages.columns * kPageTokens;
    const int length = lacks_page ? 0 : ceil_div(last - start, kTile * gridDim.z) * kTile;
    const int first = min(start + int(blockIdx.z) * length, last);
    begin = first + kTile * team();
    end = min(first + length, last);
  }

  TM_DEVICE int start_of(int stage) const { return begin + stage * kTile * kTeams; }

  // Teams of several warps all take as many as the first, since racecheck loses the order at the block's barriers
  // unless every team has passed equally many of its own.
  TM_DEVICE bool takes_turn(int stage) const { return start_of(stage) - (kTeamWarps > 1 ? kTile * team() : 0) < end; }

  TM_DEVICE int page_of(int stage) const {
    return pages && start_of(stage) < end ? __ldca(pages + u32(start_of(stage)) / kPageTokens) : -1;
  }

  // Keys that no row sees become zeros.
  TM_DEVICE void copy(Tile (&tiles)[kPlanes], int stage, int page) {
    if (const int start = start_of(stage); start < end) {
      const bool is_held = u32(page) < p.pages.pages;
      lacks_page |= !is_held;
      const i64 head = is_held ? i64(page) * gridDim.y + blockIdx.y : 0;
      const i64 row = head * kPlanes * kPageTokens + u32(start) % kPageTokens + warp_in_team();
      const uint4* source = reinterpret_cast<const uint4*>(p.pages.data) + row * kChunks + lane_id();
#pragma unroll 2
      for (int key = warp_in_team(); key < kTile; key += kTeamWarps, source += kTeamWarps * kChunks) {
        const bool is_zero = !is_held || start + key < oldest || start + key >= end;
#pragma unroll
        for (int i = 0; i < kPlanes * ceil_div(kChunks, 32); ++i) {
          const int plane = i % kPlanes, chunk = i / kPlanes * 32;
          if (chunk + 32 <= kChunks || chunk + lane_id() < kChunks)
            copy_16_or_zero(chunk_at(tiles[plane], key, chunk, lane_id()),
                            source + plane * kPageTokens * kChunks + chunk, is_zero);
        }
      }
    }
    commit_copies();
  }
};

// A warp's eight rows. A lane's scores and sums are of rows 2 * (lane % 4) and the next, and of the keys or columns
// lane / 4 and lane / 4 + 8 in each 16.
struct Rows {
  const Run& run;
  const Head* queries;  // the block's
  const int first = kWarpRows * warp_in_team();
  int positions[2];                  // -1 for a row outside the run
  Pair held[kHeldSteps / 2 + 1][4];  // two steps each. The last is of the two at hand
  float sums[kValueSteps][4] = {};
  float top[2] = {kNoScore, kNoScore};
  float total[2] = {};  // of this lane's keys

  TM_DEVICE int own_row(int odd) const { return first + lane_id() % 4 * 2 + odd; }

  TM_DEVICE void load_queries(Pair (&two_steps)[4], int step) const {
    load_matrices(two_steps, &queries[first + lane_id() % 8][2 * step] + lane_id() / 8);
  }

  TM_DEVICE Rows(const Run& run, const Head* queries) : run(run), queries(queries) {
#pragma unroll
    for (int step = 0; step < kHeldSteps; step += 2) load_queries(held[step / 2], step);
#pragma unroll
    for (int odd = 0; odd < 2; ++odd)
      positions[odd] = run.has(own_row(odd)) ? run.position + run.offset_of(own_row(odd)) : -1;
  }

  // For a key that the row sees.
  TM_DEVICE float bias_of(int odd, int key) const {
    const Params& p = run.p;
    const int distance = positions[odd] - key;
    if (distance >= p.distances) return 0.0f;
    return kLog2E * H::to_float(__ldca(p.bias + i64(run.place_of(own_row(odd))) * p.distances + distance), 0);
  }

  TM_DEVICE void score(float (&scores)[4], Tile& tile, int start, int end) {
    float products[4][4] = {};  // four chains, so that neighbouring products are independent
#pragma unroll
    for (int step = 0; step < kKeySteps; ++step) {
      Pair keys[4];
      Pair(&two_steps)[4] = held[smaller(step, kHeldSteps) / 2];
      if (step >= kHeldSteps && step % 2 == 0) load_queries(two_steps, step);
      load_matrices(keys, chunk_at(tile, lane_id() % 16, step / 4 * 8, step % 4 * 2 + lane_id() / 16));
      H::mma(products[step % 4], keys, two_steps[step % 2 * 2], two_steps[step % 2 * 2 + 1]);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int key = start + lane_id() / 4 + i / 2 * 8, position = positions[i % 2];
      const bool is_seen = key > position - run.p.window && key <= position && key < end;
      const float product = (products[0][i] + products[1][i]) + (products[2][i] + products[3][i]);
      scores[i] = is_seen ? product * (run.p.scale * kLog2E) : -infinity();
      if constexpr (kBiased) {
        if (is_seen) scores[i] += bias_of(i % 2, key);
      }
    }
  }

  // Shrinks the sums to the new top scores.
  TM_DEVICE void raise_top(const float (&scores)[4]) {
#pragma unroll
    for (int odd = 0; odd < 2; ++odd) {
      float best = fmaxf(top[odd], fmaxf(scores[odd], scores[2 + odd]));
#pragma unroll
      for (int distance = 4; distance < 32; distance *= 2)
        best = fmaxf(best, __shfl_xor_sync(kAllLanes, best, distance));
      const float shrink = fast_exp2(top[odd] - best);
      top[odd] = best;
      total[odd] *= shrink;
#pragma unroll
      for (int i = 0; i < 2 * kValueSteps; ++i) sums[i / 2][i % 2 * 2 + odd] *= shrink;
    }
  }

  TM_DEVICE void attend(Tile (&tiles)[kPlanes], int start, int end) {
    float scores[4];
    score(scores, tiles[0], start, end);
    const bool is_below = fmaxf(scores[0], scores[2]) <= top[0] && fmaxf(scores[1], scores[3]) <= top[1];
    if (!__all_sync(kAllLanes, is_below)) raise_top(scores);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      scores[i] = fast_exp2(scores[i] - top[i % 2]);
      total[i % 2] += scores[i];
    }
    const Pair low = transpose_matrix(H::to_pair(scores[0], scores[1])),
               high = transpose_matrix(H::to_pair(scores[2], scores[3]));
    const int lane = lane_id();
#pragma unroll
    for (int step = 0; step < kValueSteps; ++step) {
      Pair values[4];
      const int key = lane % 8 + lane / 16 * 8;
      load_matrices_transposed(values, chunk_at(tiles[kPlanes - 1], key, step / 4 * 8, step % 4 * 2 + lane / 8 % 2));
      H::mma(sums[step], values, low, high);
    }
  }

  TM_DEVICE void write(Found& found, bool is_lost) const {
#pragma unroll
    for (int odd = 0; odd < 2; ++odd) {
      const int row = own_row(odd) - first;
      float sum = total[odd];
#pragma unroll
      for (int distance = 4; distance < 32; distance *= 2) sum += __shfl_xor_sync(kAllLanes, sum, distance);
      if (run.position < 0) sum = 1.0f;  // padding, which this turns into zeros
      if (is_lost) sum = __uint_as_float(kNanBits);
      if (lane_id() < 4) found.stats[row] = {top[odd], sum};
      float* columns = &found.sums[row][0].x + lane_id() / 4;
#pragma unroll
      for (int i = 0; i < 2 * kValueSteps; ++i) columns[8 * i] = sums[i / 2][i % 2 * 2 + odd];
    }
  }
};

// Adds up the teams' results for the rows from `first` on, a row a warp.
TM_DEVICE void store(const Run& run, const Shared& shared, int first) {
  constexpr int kQuads = kValueWidth / 4;
  const Results& results = run.p.results;
#pragma unroll 1
  for (int index = threadIdx.x / 32; index < kWritingWarps * kWarpRows; index += kThreads / 32) {
    if (!run.has(first + index)) continue;
    const auto& found = shared.found[index / kWarpRows];
    const int row = index % kWarpRows;
    const i64 place = i64(run.place_of(first + index)) * results.splits + blockIdx.z;
    const float sink = results.splits > 1 ? -infinity() : results.load_sink(run.head_of(first + index));
    float top = sink, weights[kTeams];
#pragma unroll
    for (int i = 0; i < kTeams; ++i) top = fmaxf(top, found[i].stats[row].x);
    float total = fast_exp2(sink - top);
#pragma unroll
    for (int i = 0; i < kTeams; ++i) {
      weights[i] = fast_exp2(found[i].stats[row].x - top);
      total = fmaf(found[i].stats[row].y, weights[i], total);
    }
    if (results.splits > 1 && lane_id() == 0) results.split_stats[place] = {top, total};
    const float inverse = fast_reciprocal(total);
#pragma unroll 2
    for (int quad = lane_id(); quad < kQuads; quad += 32) {
      float4 sums = {};
#pragma unroll
      for (int i = 0; i < 4 * kTeams; ++i)
        (&sums.x)[i % 4] = fmaf((&found[i / 4].sums[row][quad].x)[i % 4], weights[i / 4], (&sums.x)[i % 4]);
      const uint2 pairs = {H::to_pair(sums.x * inverse, sums.y * inverse),
                           H::to_pair(sums.z * inverse, sums.w * inverse)};
      if (results.splits > 1) results.split_sums[place * kQuads + quad] = sums;
      else reinterpret_cast<uint2*>(results.out)[place * kQuads + quad] = pairs;
    }
  }
}

TM_DEVICE void attend(const Run& run, i64 request, Shared& shared) {
  Keys keys(run, request);
  auto& ring = shared.operands.rings[team()];
  int page = keys.page_of(0);
  run.copy_queries(shared.operands.queries);
#pragma unroll 1
  for (int stage = 0; stage < kStages; ++stage) {
    const int next_page = keys.page_of(stage + 1);
    keys.copy(ring[stage], stage, page);
    page = next_page;
  }
  wait_for_copies<kStages>();
  __syncthreads();  // the queries have landed
  Rows rows(run, shared.operands.queries);
  const int row_count = run.tokens * run.p.block_heads;
#pragma unroll 1
  for (int stage = 0, slot = 0; keys.takes_turn(stage); ++stage, slot = slot + 1 < kStages ? slot + 1 : 0) {
    wait_for_copies<kStages - 1>();
    sync_team();  // every thread's copies of this stage have landed
    if (rows.first < row_count && keys.start_of(stage) < keys.end)
      rows.attend(ring[slot], keys.start_of(stage), keys.end);
    sync_team();  // and all have read it
    keys.copy(ring[slot], stage + kStages, page);
    page = keys.page_of(stage + kStages + 1);
  }
  __syncthreads();  // the rings are free
#pragma unroll 1
  for (int first = 0; first < row_count; first += kWritingWarps * kWarpRows) {
    const u32 writer = (rows.first - first) / kWarpRows;
    if (writer < kWritingWarps && rows.first < row_count) rows.write(shared.found[writer][team()], keys.lacks_page);
    __syncthreads();  // every team's results are written
    store(run, shared, first);
    __syncthreads();  // and read
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, 1) attend_wide(const __grid_constant__ Params p) {
  extern __shared__ __align__(128) u8 memory[];
  const int head_blocks = ceil_div(p.group, p.block_heads);
  const int block = gridDim.x - 1 - blockIdx.x;  // the last tokens have the most keys, so go first
  const int first = block / head_blocks * p.block_tokens, last = min(p.tokens, first + p.block_tokens);
  follow_previous_kernel();
#pragma unroll 1
  for (int start = first; start < last;) {
    const int token = min(start + lane_id(), last - 1);
    const int own_position = max(-1ll, min(__ldca(p.positions + token), 1ll << 30));
    const i64 own_request = __ldca(p.requests + token);
    const int position = __shfl_sync(kAllLanes, own_position, 0);
    const i64 request = __shfl_sync(kAllLanes, own_request, 0);
    const bool is_next = own_position == position + lane_id() && own_request == request;
    const bool continues = start + lane_id() < last && (position < 0 ? own_position < 0 : is_next);
    const u32 others = __ballot_sync(kAllLanes, !continues);
    const int tokens = others ? __ffs(others) - 1 : 32;
    attend({p, block % head_blocks * p.block_heads, start, tokens, position}, request,
           *reinterpret_cast<Shared*>(memory));
    start += tokens;
  }
}
