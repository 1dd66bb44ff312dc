// Attention of a few new tokens over a cache, to which it adds them.
//
// Grid (requests * key heads, splits of the live keys, blocks of rows). The rows are the queries that share a
// key head: token * kGroup + head. A stage holds a tile of 16 old keys for each of a block's warps.
// With one tile of rows, each warp takes its own tile of keys. With more, as many warps form a team that
// shares its keys.
//
// The new keys never come from the cache: the last split keeps them in shared memory. So the old ones can be
// on their way while the previous kernel still computes the new.
//
// `Keys` knows the cache. decode_attention.cu has it for a ring, and paged_attention.cu for pages.
#pragma once

#include "attention/cache.cuh"
#include "attention/heads.cuh"
#include "attention/narrow_tiles.cuh"
#include "settings.cuh"

using OneHead = Head<settings::Heads>;
using H = OneHead::H;

constexpr int kWidth = OneHead::kWidth;
constexpr int kGroup = settings::kGroup;
constexpr int kRowTiles = settings::kRowTiles;
constexpr int kStages = settings::kStages;
constexpr int kWarps = settings::kWarps, kThreads = 32 * kWarps, kStageKeys = kWarps * kTile;
constexpr int kTeams = kWarps / kRowTiles;
constexpr int kQuads = kWidth / 4;
constexpr int kNewTiles = kRowTiles == 1 ? 1 : 2;

using Attention = Either<settings::kNarrow, NarrowAttention<H, kWidth>, WarpAttention<H, kWidth>>;
using Result = Either<settings::kNarrow, NarrowResult<kWidth>, WarpResult<kWidth>>;

template <typename Cache>
struct DecodeParams {
  NewTokens fresh;
  Cache cache;
  Results results;
  int window;
  int causal;
  int early;  // all but the queries, keys and values may be read while the previous kernel runs
  float scale;
};

struct Shared {
  union {
    KeyTile<kWidth> ring[kStages][kWarps];
    Result results[kWarps];
  };
  KeyTile<kWidth> new_keys[kNewTiles];
  HeadTile<kWidth> queries[kRowTiles];
};
static_assert(sizeof(Shared) <= settings::kSharedBytes, "the launcher provides this much");

// One split's share of a request's old keys.
struct Share {
  int position;    // of the first new token
  int begin, end;  // of the keys

  // Divides the keys from `start` on into whole tiles.
  TM_DEVICE void cut(int start) {
    const int length = ceil_div(position - start, kTile * gridDim.y) * kTile;
    begin = min(start + int(blockIdx.y) * length, position), end = min(begin + length, position);
  }

  // Of this warp's tile.
  TM_DEVICE int tile_start(int stage) const { return begin + stage * kStageKeys + threadIdx.x / 32 * kTile; }
};

template <typename Keys>
struct Block {
  const typename Keys::Params& p;
  Shared& shared;
  int request, key_head;
  int first_row, rows;
  Keys keys;

  TM_DEVICE Block(const typename Keys::Params& p, Shared& shared)
      : p(p),
        shared(shared),
        request(blockIdx.x / p.fresh.keys.heads),
        key_head(blockIdx.x % p.fresh.keys.heads),
        keys(p, request, key_head) {
    first_row = blockIdx.z * kRowTiles * kTile, rows = min(kRowTiles * kTile, p.fresh.tokens * kGroup - first_row);
  }

  TM_DEVICE static bool takes_new_keys() { return blockIdx.y == gridDim.y - 1; }

  TM_DEVICE void prefetch_small_tensors() const {
    const int line = threadIdx.x % 2;
    if (OneHead::kNorm == HeadNorm::head && threadIdx.x < 4 && 64 * line < kWidth) {
      const u16* norm = threadIdx.x < 2 ? p.fresh.queries.norm : p.fresh.keys.norm;
      if (norm) prefetch_line(norm + 64 * line);
    }
    if (threadIdx.x == 4) p.results.prefetch_sink(key_head * kGroup);
  }

  TM_DEVICE void clear_unused_new_values() const {
    for (int index = p.fresh.tokens * OneHead::kChunks + threadIdx.x; index < kNewTiles * kTile * OneHead::kChunks;
         index += kThreads) {
      const int row = index / OneHead::kChunks;
      shared.new_keys[row / kTile].values.at(row % kTile, index % OneHead::kChunks) = {};
    }
  }

  // The heads that this block prepares are numbered: its rows, then the new keys, then the new values.

  TM_DEVICE int heads_to_prepare() const { return rows + takes_new_keys() * 2 * p.fresh.tokens; }

  // Where a lane's chunk of a head comes from and goes to.
  struct Move {
    OneHead::Source source;
    i64 in_cache;
    int in_shared;  // in bytes, or -1
  };

  // The whole warp calls this. It needs the positions, but nothing that the previous kernel writes.
  TM_DEVICE Move plan_move(int first_item) const {
    const int item = first_item + threadIdx.x / OneHead::kLanes, chunk = OneHead::chunk();
    const bool exists = item < heads_to_prepare() && OneHead::has_chunk();
    const bool is_query = item < rows, is_value = item >= rows + p.fresh.tokens;
    const int row = first_row + item, token = is_query ? row / kGroup : item - rows - is_value * p.fresh.tokens;
    const Projected& from = is_query ? p.fresh.queries : is_value ? p.fresh.values : p.fresh.keys;
    const int head = is_query ? key_head * kGroup + row % kGroup : key_head;
    Move move = {{}, keys.place_of(exists && !is_query && !blockIdx.z, is_value, token), -1};
    if (exists) {
      move.source = OneHead::source_of(p.fresh, from, !is_value, request, token, head, keys.angles_row(token));
      KeyTile<kWidth>& fresh = shared.new_keys[is_query ? 0 : token / kTile];
      HeadTile<kWidth>& tile = is_query ? shared.queries[item / kTile] : is_value ? fresh.values : fresh.keys;
      move.in_shared = shared_address(&tile.at((is_query ? item : token) % kTile, chunk)) - shared_address(&shared);
    }
    work_out_now(move.source.words);
    work_out_now(move.source.gains);
    work_out_now(move.source.angles);
    work_out_now(move.in_cache);
    work_out_now(move.in_shared);
    return move;
  }

  // `move` is the first. Each round's loads start before the last one's are used.
  TM_DEVICE void prepare_heads(Move move) const {
    constexpr int kAtOnce = kThreads / OneHead::kLanes;
    OneHead head;
    head.load(p.fresh, move.source);
#pragma unroll 1
    for (int next = kAtOnce;; next += kAtOnce) {
      Move next_move;
      OneHead next_head;
      if (next < heads_to_prepare()) {
        next_move = plan_move(next);
        next_head.load(p.fresh, next_move.source);
      }
      const uint4 words = head.finish(p.fresh.eps), stored = keys.store(move.in_cache, words);
      const bool is_query = next - kAtOnce + threadIdx.x / OneHead::kLanes < rows;
      if (move.in_shared >= 0)
        *reinterpret_cast<uint4*>(reinterpret_cast<u8*>(&shared) + move.in_shared) = is_query ? words : stored;
      if (next >= heads_to_prepare()) return;
      move = next_move;
      head = next_head;
    }
  }

  TM_DEVICE Span span_of(int row) const {
    const int own = keys.position + (first_row + row) / kGroup;
    return {own - p.window + 1, p.causal ? own : keys.position + p.fresh.tokens - 1};
  }

  // Adds up the teams' results.
  TM_DEVICE void store() const {
    const Results& results = p.results;
#pragma unroll 1
    for (int index = threadIdx.x; index < rows * kQuads; index += kThreads) {
      const int row = index / kQuads, quad = index % kQuads, head = key_head * kGroup + (first_row + row) % kGroup;
      const float sink = results.splits == 1 ? results.load_sink(head) : 0.0f;
      Partial parts[kTeams];
#pragma unroll
      for (int team = 0; team < kTeams; ++team)
        parts[team] = shared.results[team * kRowTiles + row / kTile].read(row % kTile, quad);
      const Partial whole = Partial::sum_of(parts);
      const i64 out_row = (i64(request) * p.fresh.tokens + (first_row + row) / kGroup) * p.fresh.queries.heads + head;
      if (results.splits == 1) {
        results.finish<H>(out_row * kQuads + quad, whole, sink);
      } else {
        const i64 place = out_row * results.splits + blockIdx.y;
        results.split_sums[place * kQuads + quad] = whole.sums;
        if (quad == 0) results.split_stats[place] = {whole.top, whole.total};
      }
    }
  }
};

TM_DEVICE void sync_team() {
  if (kRowTiles == 1) __syncwarp();
  else __syncthreads();
}

template <typename Keys>
TM_DEVICE void decode(const typename Keys::Params& p) {
  extern __shared__ __align__(16) u8 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const int warp = warp_uniform(threadIdx.x / 32), team = warp / kRowTiles, row_tile = warp % kRowTiles;
  Block<Keys> block(p, shared);
  Keys& keys = block.keys;
  block.prefetch_small_tensors();
  block.clear_unused_new_values();
  if (!p.early) follow_previous_kernel();
  keys.find();
#pragma unroll 1
  for (int stage = 0; stage < kStages; ++stage) keys.copy(stage, shared.ring[stage][warp]);
  const auto first_move = block.plan_move(0);
  Attention attention;
  attention.scale = p.scale * kLog2E;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    attention.spans[half] = block.span_of(row_tile * kTile + Attention::row(half));
    work_out_now(attention.spans[half].first);
    work_out_now(attention.spans[half].last);
  }
  if (p.early) follow_previous_kernel();
  block.prepare_heads(first_move);
  __syncthreads();  // the queries and the new keys are written
  attention.load_queries(shared.queries[row_tile]);

  // The new keys are one more stage, the last team's. It shares the loop, whose code is then fetched only once.
  const int stages = ceil_div(keys.end - keys.begin, kStageKeys);
  const bool attends_to_new = block.takes_new_keys() && team == kTeams - 1 && !keys.is_padding;
  for (int stage = 0, place = 0; stage < stages + attends_to_new;
       ++stage, place = place + 1 == kStages ? 0 : place + 1) {
    const bool is_old = stage < stages;
    if (is_old) {
      wait_for_copies<kStages - 1>();
      keys.landed(shared.ring[place][warp]);
      sync_team();  // the team's other copies have landed too
    }
    KeyTile<kWidth>* tiles = is_old ? shared.ring[place] + team * kRowTiles : shared.new_keys;
    const int first = is_old ? keys.begin + stage * kStageKeys + team * kRowTiles * kTile : keys.position;
    const int end = is_old ? keys.end : keys.position + p.fresh.tokens;
#pragma unroll 1
    for (int i = 0; i < kRowTiles && first + i * kTile < end; ++i) attention.attend(tiles + i, first + i * kTile, end);
    if (is_old) sync_team(), keys.copy(stage + kStages, shared.ring[place][warp]);  // the team has read the stage
  }
  if (keys.is_padding) attention.total[0] = attention.total[1] = 1.0f;  // which gives zeros
  if (__syncthreads_or(keys.are_lost)) attention.total[0] = attention.total[1] = __uint_as_float(kNanBits);
  // No warp needs the ring any more.
  shared.results[warp].write(attention, block.rows - row_tile * kTile);
  __syncthreads();  // every warp's results are written
  block.store();
}
