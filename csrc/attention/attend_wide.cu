// As attend_pages.cu, for heads so wide that one warp cannot hold them, for latent attention, and for scores with a
// bias by distance.
//
// Grid (blocks of tokens times blocks of a key head's query heads, key heads, splits of the keys). A team of four warps
// takes 16 rows, and all teams share each stage of 16 keys. A warp multiplies every fourth step of 16 columns, and its
// team adds the scores up in shared memory. Then the warp takes every fourth step of the values' columns.
#include "attention/cache.cuh"
#include "settings.cuh"

using H = Half<settings::kDtype>;
constexpr int kWidth = settings::kWidth, kValueWidth = settings::kValueWidth, kPageTokens = settings::kPageTokens;
constexpr bool kLatent = settings::kLatent;  // the values are the keys' first columns, and a page holds only keys
constexpr bool kBiased = settings::kBiased;
constexpr int kRowTiles = settings::kRowTiles, kStages = settings::kStages;
constexpr int kWarps = 4, kThreads = 32 * kWarps * kRowTiles;  // warps of a team
constexpr int kKeySteps = ceil_div(kWidth / 16, kWarps), kValueSteps = ceil_div(kValueWidth / 16, kWarps);
constexpr int kPlanes = kLatent ? 1 : 2;

struct Queries {
  const Pair* data;
  i64 token_stride, head_stride;  // in pairs
};

struct Params {
  Queries queries, rotated;  // the columns below kValueWidth, and the others
  Pages pages;
  const i64* requests;
  const i64* positions;
  Results results;
  int tokens, group;
  int block_tokens, block_heads;
  int window;
  float scale;
  const u16* bias;  // [tokens, heads, distances]
  int distances;
};

struct Shared {
  HeadTile<kWidth> ring[kStages][kPlanes];
  float4 scores[kRowTiles][kWarps][2][32];
};
static_assert(sizeof(Shared) <= settings::kSharedBytes, "the launcher provides this much");

TM_DEVICE int warp() { return threadIdx.x / 32 % kWarps; }
TM_DEVICE int team() { return threadIdx.x / (32 * kWarps); }

// This split's share of the keys that some consecutive positions of one request see.
struct Keys {
  const Params& p;
  Shared& shared;
  i64 request;
  int oldest, begin, end;
  bool lacks_page = false;

  TM_DEVICE Keys(const Params& p, Shared& shared, i64 request, int position, int tokens)
      : p(p), shared(shared), request(request), oldest(max(0, position - p.window + 1)) {
    const int last = position < 0 ? 0 : position + tokens, start = oldest / kTile * kTile;
    lacks_page = last > p.pages.columns * kPageTokens;
    const int length = lacks_page ? 0 : ceil_div(last - start, kTile * gridDim.z) * kTile;
    begin = min(start + int(blockIdx.z) * length, last);
    end = min(begin + length, last);
  }

  TM_DEVICE int start_of(int stage) const { return begin + stage * kTile; }

  TM_DEVICE int page_of(int stage) const {
    const bool is_listed = u64(request) < p.pages.requests && start_of(stage) < end;
    return is_listed ? __ldcg(p.pages.table + request * p.pages.table_stride + start_of(stage) / kPageTokens) : -1;
  }

  // Keys that no row sees become zeros.
  TM_DEVICE void copy(int stage, int page) {
    constexpr int kChunks = kWidth / 8;
    if (const int start = start_of(stage); start < end) {
      const bool is_held = u32(page) < p.pages.pages;
      lacks_page |= !is_held;
      const i64 row = is_held ? (i64(page) * gridDim.y + blockIdx.y) * kPlanes * kPageTokens + start % kPageTokens : 0;
      const uint4* source = reinterpret_cast<const uint4*>(p.pages.data) + row * kChunks;
#pragma unroll 4
      for (u32 index = threadIdx.x; index < kTile * kChunks; index += kThreads) {
        const int key = index / kChunks;
        const bool is_zero = !is_held || start + key < oldest || start + key >= end;
#pragma unroll
        for (int plane = 0; plane < kPlanes; ++plane) {
          uint4* target = &shared.ring[stage % kStages][plane].at(key, index % kChunks);
          copy_16_or_zero(target, source + plane * kPageTokens * kChunks + index, is_zero);
        }
      }
    }
    commit_copies();
  }
};

// A lane holds rows lane / 4 and lane / 4 + 8 of its team's: its halves. The team's warps have the same `top` and
// `total`.
struct Rows {
  const Params& p;
  Shared& shared;
  int places[2];     // among all tokens' heads, or -1 for a row outside the run
  int positions[2];  // likewise
  Pair queries[kKeySteps][4];
  float sums[2 * kValueSteps][4] = {};
  float top[2] = {kNoScore, kNoScore}, total[2] = {};

  TM_DEVICE Rows(const Params& p, Shared& shared, int first_head, int token, int tokens, int position)
      : p(p), shared(shared) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = kTile * team() + 8 * half + lane_id() / 4;
      const int offset = row / p.block_heads, member = first_head + row % p.block_heads;
      const int head = blockIdx.y * p.group + member;
      const bool exists = offset < tokens && member < p.group;
      places[half] = exists ? (token + offset) * int(gridDim.y) * p.group + head : -1;
      positions[half] = exists ? position + offset : -1;
#pragma unroll
      for (int i = 0; i < 2 * kKeySteps; ++i) {
        const int column = 16 * (i / 2 * kWarps + warp()) + 8 * (i % 2) + lane_id() % 4 * 2;
        const Queries& from = column < kValueWidth ? p.queries : p.rotated;
        const Pair* pairs = from.data + (token + offset) * from.token_stride + head * from.head_stride;
        const int pair = (column < kValueWidth ? column : column - kValueWidth) / 2;
        queries[i / 2][i % 2 * 2 + half] = exists && column < kWidth ? __ldca(pairs + pair) : 0;
      }
    }
  }

  TM_DEVICE void write_scores(HeadTile<kWidth>& tile) const {
    const int lane = lane_id();
    float products[2][4] = {};
#pragma unroll
    for (int i = 0; i < kKeySteps; ++i) {
      const int step = i * kWarps + warp();
      if (kWidth % (16 * kWarps) && 16 * step >= kWidth) break;
      Pair keys[4];
      load_matrices(keys, &tile.at(lane % 8 + lane / 16 * 8, 2 * step + lane / 8 % 2));
      H::mma(products[0], queries[i], keys[0], keys[1]);
      H::mma(products[1], queries[i], keys[2], keys[3]);
    }
#pragma unroll
    for (int j = 0; j < 2; ++j)
      shared.scores[team()][warp()][j][lane] = {products[j][0], products[j][1], products[j][2], products[j][3]};
  }

  // For a key that the row sees.
  TM_DEVICE float bias_of(int half, int key) const {
    const int distance = positions[half] - key;
    if (distance >= p.distances) return 0.0f;
    return kLog2E * H::to_float(__ldca(p.bias + i64(places[half]) * p.distances + distance), 0);
  }

  // Takes the stage's scores into the softmax, and shrinks the sums to the new top.
  TM_DEVICE void weigh(Pair (&weights)[4], int start, int end) {
    float products[2][4] = {};
#pragma unroll
    for (int i = 0; i < 2 * kWarps; ++i) {
      const float4 part = shared.scores[team()][i / 2][i % 2][lane_id()];
#pragma unroll
      for (int j = 0; j < 4; ++j) products[i % 2][j] += (&part.x)[j];
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float scores[4], best = top[half];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int key = start + i / 2 * 8 + lane_id() % 4 * 2 + i % 2;
        const bool is_seen = key > positions[half] - p.window && key <= positions[half] && key < end;
        scores[i] = is_seen ? products[i / 2][2 * half + i % 2] * (p.scale * kLog2E) : -infinity();
        if constexpr (kBiased) {
          if (is_seen) scores[i] += bias_of(half, key);
        }
        best = fmaxf(best, scores[i]);
      }
      best = fmaxf(best, __shfl_xor_sync(kAllLanes, best, 1));
      best = fmaxf(best, __shfl_xor_sync(kAllLanes, best, 2));
      const float shrink = fast_exp2(top[half] - best);
#pragma unroll
      for (int i = 0; i < 4; ++i) scores[i] = fast_exp2(scores[i] - best);
      top[half] = best;
      total[half] = fmaf(total[half], shrink, (scores[0] + scores[1]) + (scores[2] + scores[3]));
      weights[half] = H::to_pair(scores[0], scores[1]);
      weights[2 + half] = H::to_pair(scores[2], scores[3]);
#pragma unroll
      for (int i = 0; i < 4 * kValueSteps; ++i) sums[i / 2][2 * half + i % 2] *= shrink;
    }
  }

  TM_DEVICE void add_values(HeadTile<kWidth>& tile, int start, int end) {
    Pair weights[4];
    weigh(weights, start, end);
#pragma unroll
    for (int i = 0; i < kValueSteps; ++i) {
      const int step = i * kWarps + warp();
      if (kValueWidth % (16 * kWarps) && 16 * step >= kValueWidth) break;
      Pair values[4];
      load_matrices_transposed(values, &tile.at(lane_id() % 16, 2 * step + lane_id() / 16));
      H::mma(sums[2 * i], weights, values[0], values[1]);
      H::mma(sums[2 * i + 1], weights, values[2], values[3]);
    }
  }

  TM_DEVICE void store(bool is_padding, bool is_lost) const {
    const Results& results = p.results;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float sum = warp_sum<4>(total[half]);
      if (places[half] < 0) continue;
      if (is_padding) sum = 1.0f;  // which gives zeros
      if (is_lost) sum = __uint_as_float(kNanBits);
      const i64 place = i64(places[half]) * results.splits + blockIdx.z;
      if (results.splits > 1 && threadIdx.x % 4 + warp() == 0) results.split_stats[place] = {top[half], sum};
      const float sink = results.load_sink(places[half] % (gridDim.y * p.group)), best = fmaxf(top[half], sink);
      const float shrink = fast_exp2(top[half] - best);
      const float factor = shrink * fast_reciprocal(fmaf(sum, shrink, fast_exp2(sink - best)));
#pragma unroll
      for (int i = 0; i < 2 * kValueSteps; ++i) {
        const int column = 16 * (i / 2 * kWarps + warp()) + 8 * (i % 2) + lane_id() % 4 * 2;
        const i64 pair = (place * kValueWidth + column) / 2;
        const float* own = sums[i] + 2 * half;
        if (column >= kValueWidth) break;
        if (results.splits > 1) reinterpret_cast<float2*>(results.split_sums)[pair] = {own[0], own[1]};
        else reinterpret_cast<Pair*>(results.out)[pair] = H::to_pair(own[0] * factor, own[1] * factor);
      }
    }
  }
};

TM_DEVICE int position_of(const Params& p, int token) { return max(-1ll, min(__ldca(p.positions + token), 1ll << 30)); }

TM_DEVICE void attend(const Params& p, Shared& shared, int first_head, int token, int tokens) {
  const int position = position_of(p, token);
  Keys keys(p, shared, __ldca(p.requests + token), position, tokens);
  int pages[kStages];
#pragma unroll
  for (int stage = 0; stage < kStages; ++stage) pages[stage] = keys.page_of(stage);
#pragma unroll
  for (int stage = 0; stage < kStages - 1; ++stage) keys.copy(stage, pages[stage]);
  Rows rows(p, shared, first_head, token, tokens, position);
  for (int stage = 0, page = pages[kStages - 1]; keys.start_of(stage) < keys.end; ++stage) {
    wait_for_copies<kStages - 2>();
    __syncthreads();  // every thread's copies of this stage have landed, and all have read the last stage and scores
    keys.copy(stage + kStages - 1, page);
    page = keys.page_of(stage + kStages);
    rows.write_scores(shared.ring[stage % kStages][0]);
    __syncthreads();  // every warp's part of the scores is written
    rows.add_values(shared.ring[stage % kStages][kPlanes - 1], keys.start_of(stage), keys.end);
  }
  __syncthreads();  // the ring is free for the next run
  rows.store(position < 0, keys.lacks_page);
}

extern "C" __global__ void __launch_bounds__(kThreads, 1) attend_wide(const __grid_constant__ Params p) {
  extern __shared__ __align__(16) u8 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const int head_blocks = ceil_div(p.group, p.block_heads);
  const int block = gridDim.x - 1 - blockIdx.x;  // the last tokens have the most keys, so go first
  const int first = block / head_blocks * p.block_tokens, last = min(p.tokens, first + p.block_tokens);
  follow_previous_kernel();
#pragma unroll 1
  for (int start = first, end; start < last; start = end) {
    const auto continues = [&](int token) {
      const int position = position_of(p, start);
      if (position < 0) return position_of(p, token) < 0;
      const bool is_next = position_of(p, token) == position + token - start;
      return is_next && __ldca(p.requests + token) == __ldca(p.requests + start);
    };
    for (end = start + 1; end < last && continues(end);) ++end;
    attend(p, shared, block % head_blocks * p.block_heads, start, end - start);
  }
}
