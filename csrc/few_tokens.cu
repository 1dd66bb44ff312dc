// Quantized products for a handful of tokens, with no sorting and no atomics.
//
// A block computes kTiles tiles of 16 weight rows. Its warps split K (threadIdx.y) and, in the down
// projection, the token's slots (threadIdx.z). Each warp streams its share through a ring of its
// own, so nothing waits on another warp until the partial sums meet, in a fixed order, at the end.
//
//   up     grid (tiles, routes). The first route of an expert takes the next ones along, so the
//          expert is read once. Writes a row for each route.
//   down   grid (tokens, tiles). Sums a token's slots times their routing weights. Tokens that
//          share an expert run side by side, and meet its weights in L2.
//   dense  grid (token blocks, tiles). One matrix, no routing.
#include "activation.cuh"
#include "routing.cuh"
#include "tokens.cuh"
#if TM_FP8
#include "weights_fp8.cuh"
#endif
#if TM_CLUSTER > 1
#include "few_store_fp8.cuh"
#define TM_CLUSTER_DIMS __cluster_dims__(TM_CLUSTER)
#else
#define TM_CLUSTER_DIMS
#endif

enum class Role { up, down, dense };

constexpr Role kRole = Role::TM_ROLE;
constexpr int kMaxTokens = TM_MAX_TOKENS;
constexpr int kTiles = TM_TILES;
constexpr int kStages = TM_STAGES;
constexpr bool kEarly = TM_EARLY;  // follows a kernel of ours that writes only x, and fetches weights while it runs
constexpr bool kScatters = TM_SCATTERS;  // up: writes its columns in the activation order of the next weights

constexpr int kTokenBlocks = ceil_div(kMaxTokens, 8);
constexpr int kTokenPasses = ceil_div(kMaxTokens, 4);  // eight lanes copy a token
constexpr int kLineBytes = kTileK * kElementBytes;
constexpr int kTokenBytes = kLineBytes + 16;  // padded against bank conflicts; an FP8 token's scale lies there

struct Params {
  Weights weights;
  Routing routing;
  Output output;
  float* output_scales;  // if the output is FP8
  Tokens x;
  const u8* places;  // if kScatters: for each expert, the place of each output column as 16 bits
  i64 places_expert_bytes;
  int tokens;
  int warp_k_tiles;   // holds whole groups
  int row_per_route;  // up: 2^16 / (routes that share a row of x), rounded up
};
static_assert(sizeof(Params) == TM_PARAMS_BYTES, "the launcher packs this struct");

// A stage: the tiles' codes, their scales and zeros, then kMaxTokens rows of x.
constexpr int kCodeBytes = kTiles * kTileCodeBytes;
constexpr int kScaleChunks = kTiles * kTileScaleBytes / 16;
constexpr int kZeroChunks = kTiles * kTileZeroBytes / 16;
constexpr int kWeightBytes = kCodeBytes + 16 * (kScaleChunks + kZeroChunks);
constexpr int kStageBytes = kWeightBytes + kMaxTokens * kTokenBytes;
constexpr int kRingBytes = kStages * kStageBytes;
static_assert(kStages % 2 == 0, "a ring holds whole groups");
static_assert(kScaleChunks + kZeroChunks <= 64, "a warp copies them in two passes");

// Which expert a warp multiplies, and by which tokens.
struct Job {
  int expert;  // -1: nothing to do
  int count;
  int first;
  u64 routes;  // up: a bit for each route

  // The route (or, if dense, the token) in a column of the product.
  TM_DEVICE int member(int column) const {
    if (kRole != Role::up || kMaxTokens == 1) return first + column;
    u64 rest = routes;
#pragma unroll
    for (int i = 1; i < kMaxTokens; ++i) {
      if (i <= column) rest &= rest - 1;
    }
    return __ffsll(rest) - 1;
  }
};

TM_DEVICE Job find_job(const Params& p) {
  if (kRole == Role::dense) {
    const int first = blockIdx.x * kMaxTokens;
    return {0, min(kMaxTokens, p.tokens - first), first, 0};
  }
  if (kRole == Role::down) {
    const int route = blockIdx.x * p.routing.top_k + threadIdx.z;
    return {p.routing.expert_of(route), 1, route, 0};
  }
  const int route = blockIdx.y;
  if (kMaxTokens == 1) return {p.routing.expert_of(route), 1, route, 0};
  const uint2 low_id = p.routing.load_id(int(threadIdx.x)), high_id = p.routing.load_id(32 + int(threadIdx.x));
  const int low = p.routing.local_expert(low_id), high = p.routing.local_expert(high_id);
  const int expert = __shfl_sync(kAllLanes, route < 32 ? low : high, route);
  const u64 same = __ballot_sync(kAllLanes, low == expert) | u64(__ballot_sync(kAllLanes, high == expert)) << 32;
  const u64 later = same >> route << route;
  const bool leads = __popcll(same ^ later) % u32(kMaxTokens) == 0;
  return {leads ? expert : -1, min(kMaxTokens, __popcll(later)), route, later};
}

// A lane's part in filling a warp's ring. It points at the k tile that goes to stage 0, so the
// other stages' addresses are constants away.
struct Copier {
  u8* ring;
  int k_tile;
  const u8* codes;
  const u8* side[2];          // scales and zeros
  const u8* x[kTokenPasses];  // FP8: the lane after a token's chunks points at its scale
  int bytes_left;             // of x, from this lane's chunk on
  int count;

  TM_DEVICE static bool copies_scale() { return kFp8 && threadIdx.x % 8 == 4; }

  TM_DEVICE static u32 span_bytes(int pass) {
    return kSlabTiles * (!kHasZeros || 32 * pass + int(threadIdx.x) < kScaleChunks ? kTileScaleBytes : kTileZeroBytes);
  }

  // All that can be worked out before the routing is known, while the previous kernel still runs.
  TM_DEVICE Copier(const Params& p, u32 tile, u32 k_tile, u8* ring) : ring(ring), k_tile(k_tile) {
    const u32 lane = threadIdx.x, slab = tile / kSlabTiles, place = tile % kSlabTiles;
    const u32 in_slab = k_tile * kSlabTiles + place, in_side = k_tile / kSpanTiles * kSlabTiles + place;
    codes = p.weights.codes(0, slab) + (in_slab * kTileCodeBytes + 16 * lane);
#pragma unroll
    for (int pass = 0; pass < 2; ++pass) {
      const int chunk = 32 * pass + lane;
      side[pass] = !kHasZeros || chunk < kScaleChunks
                       ? p.weights.scales(0, slab) + (in_side * kTileScaleBytes + 16 * chunk)
                       : p.weights.zeros(0, slab) + (in_side * kTileZeroBytes + 16 * (chunk - kScaleChunks));
    }
    bytes_left = p.x.valid_bytes - (k_tile * kLineBytes + 16 * (lane % 8));
    asm volatile("" : "+l"(codes), "+l"(side[0]), "+r"(bytes_left));  // or the compiler moves them past the wait
  }

  TM_DEVICE void aim_at(const Params& p, const Job& job) {
    const u64 expert_offset = u32(job.expert) * u64(p.weights.expert_bytes);
    codes += expert_offset, side[0] += expert_offset, side[1] += expert_offset;
    count = job.count;
#pragma unroll
    for (int pass = 0; pass < kTokenPasses; ++pass) {
      u32 row = job.member(kMaxTokens == 1 ? 0 : 4 * pass + threadIdx.x / 8);
      if (kRole == Role::up) row = row * p.row_per_route >> 16;
      x[pass] = p.x.data + (u64(row) * p.x.row_bytes + u32(p.x.valid_bytes - bytes_left));
      if (copies_scale()) x[pass] = reinterpret_cast<const u8*>(p.x.scales_of(row) + k_tile / 2);
    }
  }

  TM_DEVICE void next_round() {
    codes += kStages * kSlabTiles * kTileCodeBytes;
    side[0] += kStages / kSpanTiles * span_bytes(0);
    side[1] += kStages / kSpanTiles * span_bytes(1);
#pragma unroll
    for (int pass = 0; pass < kTokenPasses; ++pass) x[pass] += copies_scale() ? kStages / 2 * 4 : kStages * kLineBytes;
    bytes_left -= kStages * kLineBytes;
  }

  TM_DEVICE void copy_weights(int stage) const {
    u8* target = ring + stage * kStageBytes + 16 * threadIdx.x;
#pragma unroll
    for (int offset = 0; offset < kCodeBytes; offset += 512) {
      copy_16_once(target + offset, codes + stage * kSlabTiles * kTileCodeBytes + offset);
    }
#pragma unroll
    for (int pass = 0; 32 * pass < kScaleChunks + kZeroChunks; ++pass) {
      if (stage % kSpanTiles == 0 && 32 * pass + int(threadIdx.x) < kScaleChunks + kZeroChunks) {
        copy_16(target + kCodeBytes + 512 * pass, side[pass] + stage / kSpanTiles * span_bytes(pass));
      }
    }
  }

  TM_DEVICE void copy_tokens(int stage) const {
    u8* target = ring + stage * kStageBytes + kWeightBytes + threadIdx.x / 8 * kTokenBytes + 16 * (threadIdx.x % 8);
#pragma unroll
    for (int pass = 0; pass < kTokenPasses; ++pass) {
      if (4 * pass + threadIdx.x / 8 < count) {
        u8* chunk = target + 4 * pass * kTokenBytes;
        if (16 * (threadIdx.x % 8) < kLineBytes) {
          copy_16_cached(chunk, x[pass] + stage * kLineBytes, stage * kLineBytes >= bytes_left);
        }
        if (copies_scale()) copy_4(chunk, x[pass] + stage / 2 * 4);
      }
    }
  }
};

using Sums = float[kTiles][kTokenBlocks][4];

#if TM_FP8
using Lane = LaneWeightsFp8;

TM_DEVICE void multiply_tile(float (&sums)[kTokenBlocks][4], const Lane& weights,
                             const u32 (&tokens)[kTokenBlocks][1][4], const u8* x, int count) {
  static_assert(kTokenBlocks == 1, "the routed roles take at most eight tokens");
  const auto scale_of = [&](int token) {
    return *reinterpret_cast<const float*>(x + min(token, count - 1) * kTokenBytes + kLineBytes);
  };
  const float2 token_scales = {scale_of(2 * (threadIdx.x % 4)), scale_of(2 * (threadIdx.x % 4) + 1)};
#pragma unroll
  for (int group = 0; group < kTileGroups; ++group) {
    float products[4] = {};
#pragma unroll
    for (int step = group; step < group + 2 / kTileGroups; ++step) {
      u32 fragment[4];
      weights.decode(fragment, step);
      mma_fp8(products, fragment, tokens[0][0][2 * step], tokens[0][0][2 * step + 1]);
    }
    add_group(sums[0], products, weights.scales[group], token_scales);
  }
}
#else
using Lane = LaneWeights;

TM_DEVICE void multiply_tile(float (&sums)[kTokenBlocks][4], const Lane& weights,
                             const u32 (&tokens)[kTokenBlocks][2][4], const u8*, int) {
#pragma unroll
  for (int step = 0; step < 4; ++step) {
    Pair fragment[4];
    weights.decode(fragment, step);
#pragma unroll
    for (int block = 0; block < kTokenBlocks; ++block) {
      const u32* pairs = tokens[block][step / 2] + step % 2 * 2;
      mma(sums[block], fragment, pairs[0], pairs[1]);
    }
  }
}
#endif

// A group's scales come with its first stage, and stay in `weights`.
TM_DEVICE void multiply(Sums& sums, Lane (&weights)[kTiles], const u8* stage, bool starts_group, int count) {
  const int lane = threadIdx.x;
  const u8 *side = stage + kCodeBytes, *x = stage + kWeightBytes;
  u32 tokens[kTokenBlocks][kElementBytes][4];
#pragma unroll
  for (int block = 0; block < kTokenBlocks; ++block) {
    const u8* row = x + min(8 * block + lane % 8, count - 1) * kTokenBytes + 16 * (lane / 8);
#pragma unroll
    for (int i = 0; i < kElementBytes; ++i) load_matrices(tokens[block][i], row + 64 * i);
  }
#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile) {
    weights[tile].load_codes(stage + tile * kTileCodeBytes);
    if (starts_group)
      weights[tile].load_scales(side + tile * kTileScaleBytes, side + 16 * kScaleChunks + tile * kTileZeroBytes);
    multiply_tile(sums[tile], weights[tile], tokens, x, count);
  }
}

// The row that half 0 of a lane's quad holds in a tile.
TM_DEVICE int first_row(u32 tile, u32 quad) { return tile / 2 * 32 + 4 * quad + tile % 2 * 2; }

// Multiplies this warp's share of K. Leaves float2 [tile][token][quad] at the start of its ring.
TM_DEVICE void run_warp(const Params& p, const Job& job, int tile, Copier copier) {
  const int lane = threadIdx.x;
  u8* ring = copier.ring;
  int left = min(p.warp_k_tiles, p.weights.k_tiles - copier.k_tile);
  copier.aim_at(p, job);
#pragma unroll
  for (int stage = 0; stage < kStages; ++stage) {
    if (stage < left) copier.copy_weights(stage);
    if (stage < left && !kEarly) copier.copy_tokens(stage);
    if (!kEarly) commit_copies();
  }
  float2 scales[kTiles];
  float biases[kTiles][2] = {};
#pragma unroll
  for (int i = 0; i < kTiles; ++i) {
    const int row = first_row(tile + i, lane / 4);
    scales[i] = __ldca(reinterpret_cast<const float2*>(p.weights.row_scales(job.expert) + row));
    if (threadIdx.y == 0 && row < p.weights.rows) p.weights.load_bias(biases[i], job.expert, row, kGated);
  }
  const float gain = kRole == Role::down ? p.routing.gain_of(job.first) : 1.0f;
  if (kEarly) {
    follow_previous_kernel();
#pragma unroll
    for (int stage = 0; stage < kStages; ++stage) {
      if (stage < left) copier.copy_tokens(stage);
      commit_copies();
    }
  }

  Sums sums = {};
  Lane weights[kTiles];
  for (; left > 0; left -= kStages) {
    copier.next_round();
#pragma unroll
    for (int stage = 0; stage < kStages; ++stage) {
      if (stage >= left) break;
      wait_for_copies<kStages - 1>();
      __syncwarp();  // the other lanes' copies have landed too
      multiply(sums, weights, ring + stage * kStageBytes, stage % kSpanTiles == 0, job.count);
      __syncwarp();  // every lane has read the stage
      if (stage + kStages < left) {
        copier.copy_weights(stage);
        copier.copy_tokens(stage);
      }
      commit_copies();
    }
  }

#pragma unroll
  for (int i = 0; i < kTiles; ++i) {
#pragma unroll
    for (int j = 0; j < 2 * kTokenBlocks; ++j) {
      const int token = j / 2 * 8 + 2 * (lane % 4) + j % 2;
      const float* sum = sums[i][j / 2] + j % 2;
      if (token < job.count) {
        reinterpret_cast<float2*>(ring)[(token * kTiles + i) * 8 + lane / 4] = {
            (sum[0] * sum_factor(scales[i].x) + biases[i][0]) * gain,
            (sum[2] * sum_factor(scales[i].y) + biases[i][1]) * gain};
      }
    }
  }
}

// Asks L2 for the start of this warp's weights. Unlike a copy, this is safe while an earlier kernel may write them.
TM_DEVICE void prefetch_dense(const Params& p, int tile) {
  constexpr int kLines = kCodeBytes / 128, kAhead = 2 * kStages;
  const u8* codes = p.weights.codes(0, tile / kSlabTiles) + tile % kSlabTiles * kTileCodeBytes;
  for (int line = int(threadIdx.x); line < min(kAhead, p.warp_k_tiles) * kLines; line += 32) {
    const int k_tile = threadIdx.y * p.warp_k_tiles + line / kLines;
    if (k_tile < p.weights.k_tiles)
      prefetch_line(codes + i64(k_tile) * (kSlabTiles * kTileCodeBytes) + line % kLines * 128);
  }
}

// Adds up the warps' partial sums, and calls store(token, first row's sum, second row's sum).
template <typename Store>
TM_DEVICE void add_warps(const u8* rings, int tokens, Store store) {
  const int warp = threadIdx.z * blockDim.y + threadIdx.y, warps = blockDim.y * blockDim.z;
  for (u32 index = 32 * warp + threadIdx.x; index < tokens * kTiles * 8; index += 32 * warps) {
    float2 total = {};
#pragma unroll 4
    for (int other = 0; other < warps; ++other) {
      const float2 part = reinterpret_cast<const float2*>(rings + other * kRingBytes)[index];
      total = {total.x + part.x, total.y + part.y};
    }
    store(index / (8 * kTiles), total.x, total.y);
  }
}

#if TM_CLUSTER > 1
TM_DEVICE void store_quantized(const Params& p, const Job& job, const u8* rings, int row, GatheredGroup& gathered) {
  static_assert(TM_CLUSTER * kTiles * 16 == kTokenGroup * (1 + kGated), "a cluster covers a group");
  static_assert(sizeof(GatheredGroup) == 512 * kMaxTokens + 16, "the launcher provides this much");
  add_warps(rings, row < p.weights.rows ? job.count : 0,
            [&](int token, float a, float b) { gathered.send(p.output, token, row, a, b); });
  if (blockIdx.x % TM_CLUSTER || threadIdx.y >= job.count) return;
  const u32 group = blockIdx.x / TM_CLUSTER, groups = gridDim.x / TM_CLUSTER;
  const int columns = min(kTokenGroup, (p.weights.rows >> kGated) - int(group) * kTokenGroup);
  if (threadIdx.x + threadIdx.y == 0) gathered.arrived.arrive_expecting(4 * columns * job.count);
  gathered.arrived.wait(0);
  for (int token = threadIdx.y; token < job.count; token += blockDim.y) {
    const u32 place = job.member(token) * groups + group;
    gathered.store(token, columns, reinterpret_cast<u32*>(p.output.data) + 32 * place, p.output_scales + place);
  }
}
#endif

extern "C" __global__ void TM_CLUSTER_DIMS __maxnreg__(TM_REGISTERS) few_tokens(const __grid_constant__ Params p) {
  extern __shared__ __align__(16) u8 rings[];
  const int tile = kTiles * (kRole == Role::up ? blockIdx.x : blockIdx.y);
  const int warp = threadIdx.z * blockDim.y + threadIdx.y;
  u8* ring = rings + warp * kRingBytes;
#if TM_CLUSTER > 1
  auto& gathered = *reinterpret_cast<GatheredGroup*>(rings + blockDim.y * kRingBytes);
  if (threadIdx.x + threadIdx.y == 0) gathered.arrived.init(1);
  enter_cluster();
  if (16 * tile >= p.weights.rows) return follow_previous_kernel();  // only here to complete the last cluster
#endif

  const Copier copier(p, tile, warp_uniform(threadIdx.y) * p.warp_k_tiles, ring);
  if (kRole == Role::dense && !kEarly) prefetch_dense(p, tile);
  if (kRole == Role::up && !kEarly && blockIdx.x + blockIdx.y == 0) p.routing.prefetch(32 * warp + threadIdx.x);
  if (!kEarly) follow_previous_kernel();
  const Job job = find_job(p);
  static_assert(4 % kTiles == 0, "a thread adds up the same rows of every token");
  const int row = first_row(tile + threadIdx.x / 8 % kTiles, threadIdx.x % 8);
  [[maybe_unused]] u32 places = 0;
  if (kScatters && job.expert >= 0 && row < p.weights.rows) {
    const u8* table = p.places + job.expert * p.places_expert_bytes;
    places = kGated ? __ldca(reinterpret_cast<const u16*>(table + row))
                    : __ldca(reinterpret_cast<const u32*>(table + 2 * row));
  }
  if (warp_uniform(job.expert) >= 0) {
    run_warp(p, job, tile, copier);
  } else {
    follow_previous_kernel();
    if (kRole == Role::up) return;
    if (int(threadIdx.x) < 8 * kTiles) reinterpret_cast<float2*>(ring)[int(threadIdx.x)] = {};
  }
#if TM_CLUSTER > 1
  wait_for_cluster();
#endif
  __syncthreads();  // every warp's partial sums are in its ring

#if TM_CLUSTER > 1
  store_quantized(p, job, rings, row, gathered);
#else
  add_warps(rings, job.count, [&](int token, float a, float b) {
    if (row >= p.weights.rows) return;
    const i64 start = i64(kRole == Role::down ? blockIdx.x : job.member(token)) * p.output.width;
    if (kScatters) p.output.scatter_2(p.output.data + start, places, a, b);
    else p.output.store_2(p.output.column(row) + start, a, b);
  });
#endif
}
