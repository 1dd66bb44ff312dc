// Causal attention of any requests' tokens over pages, which already hold their own keys.
//
// Grid (blocks of rows, key heads). The rows are the queries that share a key head: token * kGroup + head. A warp takes
// 16 rows, and all warps share each stage of 64 keys. A block takes its tokens a run at a time, where a run is of one
// request's consecutive positions.
#include "attention/cache.cuh"
#include "settings.cuh"

using H = Half<settings::kDtype>;
constexpr int kWidth = settings::kWidth, kGroup = settings::kGroup;
using Cache = PagesOf<settings::Pages, H, kWidth>;

constexpr int kStageTiles = 4, kStageKeys = kStageTiles * kTile, kStages = 3;
constexpr int kWarps = 2 * kStageTiles;  // each copies one tile's keys, or its values
constexpr int kRows = kWarps * kTile;

struct Params {
  const Pair* queries;  // [tokens, heads, width]
  Pages pages;
  const i64* requests;
  const i64* positions;
  Results results;
  int tokens;
  int window;
  float scale;
};

struct Shared {
  KeyTile<kWidth> ring[kStages][kStageTiles];
  int requests[kRows];  // -1: no row of the table
  int positions[kRows];
};
static_assert(sizeof(Shared) <= settings::kSharedBytes, "the launcher provides this much");

struct Run {
  const Params& p;
  Shared& shared;
  Cache cache;
  int token, tokens;  // its first, and their number
  int position;       // of its first
  int oldest, end;    // of the keys that it sees
  bool lacks_page = false;

  TM_DEVICE Run(const Params& p, Shared& shared, int token, int tokens, int request, int position)
      : p(p),
        shared(shared),
        cache{p.pages, request, int(gridDim.y)},
        token(token),
        tokens(tokens),
        position(position) {
    oldest = max(0, position - p.window + 1);
    end = position < 0 ? 0 : position + tokens;
  }

  TM_DEVICE static int warp() { return warp_uniform(threadIdx.x / 32); }

  TM_DEVICE int stage_start(int stage) const { return oldest / kTile * kTile + stage * kStageKeys; }

  TM_DEVICE int own_start(int stage) const { return stage_start(stage) + warp() / 2 * kTile; }

  TM_DEVICE HeadTile<kWidth>& own_tile(int stage) const {
    KeyTile<kWidth>& tile = shared.ring[stage % kStages][warp() / 2];
    return warp() % 2 ? tile.values : tile.keys;
  }

  // Past the last key it fills the stage with zeros.
  TM_DEVICE void copy(int stage, int page) {
    const int start = own_start(stage);
    if (stage_start(stage) < end) {
      const bool is_held = cache.holds(page);
      lacks_page |= start < end && !is_held;
      const i64 row = is_held ? cache.row_of(page, blockIdx.y, warp() % 2, start) : 0;
      cache.copy(own_tile(stage), row, oldest - start, is_held ? end - start : 0);
    }
    commit_copies();
  }

  TM_DEVICE void attend(i64 first_row) {
    int pages[kStages];
#pragma unroll
    for (int stage = 0; stage < kStages; ++stage) pages[stage] = cache.page_at(own_start(stage));
#pragma unroll
    for (int stage = 0; stage < kStages - 1; ++stage) copy(stage, pages[stage]);

    WarpAttention<H, kWidth> attention;
    attention.scale = p.scale * kLog2E;
    i64 places[2];  // of the lane's two rows among all heads, or -1 outside the run
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const i64 row = first_row + warp() * kTile + lane_id() / 4 + 8 * half;
      const int offset = row / kGroup - token, own = position + offset;
      const bool is_in_run = u32(offset) < tokens;
      places[half] = is_in_run ? (row / kGroup * gridDim.y + blockIdx.y) * kGroup + row % kGroup : -1;
      attention.spans[half] = {own - p.window + 1, is_in_run ? own : -1};
#pragma unroll
      for (int i = 0; i < kWidth / 8; ++i) {
        const Pair* pair = p.queries + places[half] * (kWidth / 2) + 4 * i + lane_id() % 4;
        attention.queries[i / 2][i % 2 * 2 + half] = is_in_run ? __ldca(pair) : 0;
      }
    }
    const int last_seen = __reduce_max_sync(kAllLanes, max(attention.spans[0].last, attention.spans[1].last));

    for (int stage = 0, page = pages[kStages - 1]; stage_start(stage) < end; ++stage) {
      wait_for_copies<kStages - 2>();
      Cache::widen(own_tile(stage));
      __syncthreads();  // every warp's copies of this stage have landed, and all have read the stage before
      copy(stage + kStages - 1, page);
      page = cache.page_at(own_start(stage + kStages));
      if (stage_start(stage) <= last_seen)
        attention.attend<kStageTiles>(shared.ring[stage % kStages], stage_start(stage), end);
    }
    const bool is_lost = __syncthreads_or(lacks_page);  // and the ring is free for the next run
    store(attention, places, is_lost);
  }

  TM_DEVICE void store(const WarpAttention<H, kWidth>& attention, const i64 (&places)[2], bool is_lost) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float total = warp_sum<4>(attention.total[half]);
      if (places[half] < 0) continue;
      const float sink = p.results.load_sink(places[half] % (gridDim.y * kGroup));
      const float top = fmaxf(attention.top[half], sink), shrink = fast_exp2(attention.top[half] - top);
      float factor = position < 0 ? 0.0f : shrink * fast_reciprocal(fmaf(total, shrink, fast_exp2(sink - top)));
      if (is_lost) factor = __uint_as_float(kNanBits);
      Pair* out = reinterpret_cast<Pair*>(p.results.out) + places[half] * (kWidth / 2) + lane_id() % 4;
#pragma unroll
      for (int i = 0; i < kWidth / 8; ++i)
        out[4 * i] = H::to_pair(attention.sums[i][2 * half] * factor, attention.sums[i][2 * half + 1] * factor);
    }
  }
};

extern "C" __global__ void __launch_bounds__(32 * kWarps) attend_pages(const __grid_constant__ Params p) {
  extern __shared__ __align__(16) u8 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const i64 first_row = i64(gridDim.x - 1 - blockIdx.x) * kRows;  // the last tokens have the most keys, so go first
  const int first = first_row / kGroup, count = min(i64(p.tokens), (first_row + kRows - 1) / kGroup + 1) - first;
  follow_previous_kernel();
  if (threadIdx.x < count) {
    const i64 request = __ldca(p.requests + first + threadIdx.x);
    shared.requests[threadIdx.x] = u64(request) < p.pages.requests ? int(request) : -1;
    shared.positions[threadIdx.x] = max(-1ll, min(__ldca(p.positions + first + threadIdx.x), 1ll << 30));
  }
  __syncthreads();  // the tokens' places are written

  for (int start = 0, end; start < count; start = end) {
    const int request = shared.requests[start], position = shared.positions[start];
    const auto continues = [&](int index) {
      if (position < 0) return shared.positions[index] < 0;
      return shared.requests[index] == request && shared.positions[index] == position + index - start;
    };
    for (end = start + 1; end < count && continues(end);) ++end;
    Run(p, shared, first + start, end - start, request, position).attend(first_row);
  }
}
