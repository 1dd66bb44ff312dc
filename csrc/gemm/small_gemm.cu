// A dense product of tens or hundreds of tokens with matrices so small that each SM gets one block at most.
// Grid (token tiles, blocks of rows). It takes up to three matrices, whose blocks follow each other.
//
// A block's warps form teams, which take the k tiles in turn. A team's warps share out the rows, and fill a ring of
// their own with the weights and the tokens. At the end the teams' sums meet in shared memory, in a fixed order.
#include "common/wgmma.cuh"
#include "gemm/fusion.cuh"
#include "gemm/operands.cuh"
#include "settings.cuh"

using F = Format<settings::Format>;
using H = F::H;
using Tile = settings::Tile;
using Lane = DecoderFor<F, Tile::kWgmma>;

constexpr int kTokens = Tile::kMaxTokens, kTokenBlocks = kTokens / 8;
constexpr int kWarpTiles = Tile::kWarpTiles, kBlockTiles = kWarpTiles * Tile::kTeamWarps;
constexpr int kRows = kBlockTiles * kTileRows;
constexpr int kTeams = Tile::kTeams, kTeamThreads = 32 * Tile::kTeamWarps, kThreads = kTeams * kTeamThreads;
constexpr int kStages = Tile::kStages;
constexpr bool kNormed = Tile::kNormed;
static_assert(kBlockTiles % 2 == 0 && kSlabTiles % kBlockTiles == 0, "a block takes pairs of tiles from one slab");
static_assert(!Tile::kWgmma || (Tile::kTeamWarps == 4 && !kNormed), "a warpgroup reads the tokens as they lie");

struct Params {
  Joined first, second, third;
  Tokens x;
  Residual residual;
  Norm norm;
  int tokens;
  int early;  // the weights and the norm's weight may be read while the previous kernel runs
};

// Chunk c of token t lies at c ^ (t % 8).
struct alignas(1024) StageTokens {
  uint4 chunks[kTokens][8];
};

struct alignas(16) StageWeights {
  static constexpr int kScalesStart = kBlockTiles * F::kTileCodeBytes;
  static constexpr int kZerosStart = kScalesStart + kBlockTiles * F::kTileScaleBytes;
  static constexpr int kGainsStart = kZerosStart + kBlockTiles * F::kTileZeroBytes;

  u8 bytes[kGainsStart + kNormed * 2 * kTileK];
};

union Shared {
  struct {
    StageTokens tokens[kTeams][kStages];
    StageWeights weights[kTeams][kStages];
  } rings;
  struct {
    float sums[kTeams][kTokens][kRows + 4];  // padded against bank conflicts
    float squares[kTeams][kTokens];
  } results;
};
static_assert(sizeof(Shared) <= settings::kSharedBytes, "the launcher provides this much");

// A thread's part in filling its team's ring.
struct Copier {
  static constexpr int kPassTokens = kTeamThreads / 8;

  const Params& p;
  const u8 *codes, *scales, *zeros;
  const u8* x;
  int thread, tokens_left;

  TM_DEVICE Copier(const Params& p, const Weights& weights, int first_tile, int first_token) : p(p) {
    const int slab = first_tile / kSlabTiles, place = first_tile % kSlabTiles;
    thread = threadIdx.x % kTeamThreads;
    codes = weights.codes<F>(0, slab) + (place * F::kTileCodeBytes + 16 * thread);
    scales = weights.scales<F>(0, slab) + (place * F::kTileScaleBytes + 16 * thread);
    zeros = weights.zeros<F>(0, slab) + (place * F::kTileZeroBytes + 16 * thread);
    x = p.x.row(first_token + thread / 8) + 16 * (thread % 8);
    tokens_left = p.tokens - first_token - thread / 8;
  }

  // The block's tiles from a section that has a slab's tiles for each `index`.
  template <int kTileBytes>
  TM_DEVICE void copy_section(u8* target, const u8* section, u32 index) const {
    constexpr int kBytes = kBlockTiles * kTileBytes, kPassBytes = 16 * kTeamThreads;
    const u8* source = section + u64(index) * (kSlabTiles * kTileBytes);
#pragma unroll
    for (int offset = 0; offset < kBytes; offset += kPassBytes) {
      if (offset + kPassBytes <= kBytes || offset + 16 * thread < kBytes)
        copy_16(target + offset + 16 * thread, source + offset);
    }
  }

  TM_DEVICE bool is_past_the_row(int k_tile) const {
    return 2 * kTileK * k_tile + 16 * (thread % 8) >= p.x.valid_bytes;
  }

  TM_DEVICE void copy_weights(StageWeights& stage, u32 k_tile) const {
    copy_section<F::kTileCodeBytes>(stage.bytes, codes, k_tile);
    copy_section<F::kTileScaleBytes>(stage.bytes + stage.kScalesStart, scales, k_tile / F::kSpanTiles);
    copy_section<F::kTileZeroBytes>(stage.bytes + stage.kZerosStart, zeros, k_tile / F::kSpanTiles);
    if (kNormed && thread < 8) {
      const u16* gains = p.norm.weight + (kTileK * k_tile + 8 * thread);
      copy_16_or_zero(stage.bytes + stage.kGainsStart + 16 * thread, gains, is_past_the_row(k_tile));
    }
  }

  TM_DEVICE void copy_tokens(StageTokens& stage, u32 k_tile) const {
    const u8* source = x + 2 * kTileK * k_tile;
#pragma unroll
    for (int first = 0; first < kTokens; first += kPassTokens) {
      const int token = first + thread / 8;
      if (first + kPassTokens > kTokens && token >= kTokens) break;
      copy_16_or_zero(&stage.chunks[token][(thread ^ token) % 8], source + u64(first) * p.x.row_bytes,
                      first >= tokens_left || is_past_the_row(k_tile));
    }
  }
};

// Asks L2 for the block's weights. Blocks with the same rows share that out.
TM_DEVICE void prefetch_weights(const Weights& weights, int first_tile) {
  const int slab = first_tile / kSlabTiles, place = first_tile % kSlabTiles;
  if (threadIdx.x < kRows / 32) prefetch_line(weights.row_scales(0) + kTileRows * first_tile + 32 * threadIdx.x);
  for (u32 k_tile = blockIdx.x + gridDim.x * threadIdx.x; k_tile < weights.k_tiles; k_tile += gridDim.x * kThreads) {
    const u32 tile = k_tile * kSlabTiles + place, side = k_tile / F::kSpanTiles * kSlabTiles + place;
    prefetch_bulk(weights.codes<F>(0, slab) + u64(tile) * F::kTileCodeBytes, kBlockTiles * F::kTileCodeBytes);
    if (F::kScaleBytes) prefetch_line(weights.scales<F>(0, slab) + u64(side) * F::kTileScaleBytes);
  }
}

// A warp's tiles times all of the block's tokens, over its team's k tiles.
struct Product {
  int warp;  // in its team
  float sums[kWarpTiles][kTokens / 2] = {};
  Squares squares[ceil_div(kTokenBlocks, Tile::kTeamWarps)];  // the warps take the blocks of tokens in turn
  Lane weights[kWarpTiles];

  TM_DEVICE void load_weights(const StageWeights& stage) {
#pragma unroll
    for (int i = 0; i < kWarpTiles; ++i) {
      const int tile = kWarpTiles * warp + i;
      weights[i].codes.load(stage.bytes + tile * F::kTileCodeBytes);
      weights[i].load_scales(stage.bytes + stage.kScalesStart + tile * F::kTileScaleBytes,
                             stage.bytes + stage.kZerosStart + tile * F::kTileZeroBytes);
    }
  }

  // Two steps of 16 columns.
  TM_DEVICE void multiply_half(const StageWeights& stage, const StageTokens& tokens, int half) {
    const int lane = lane_id();
    Pair fragments[kWarpTiles][2][4], gains[4];
#pragma unroll
    for (int i = 0; i < 2 * kWarpTiles; ++i) weights[i / 2].decode(fragments[i / 2][i % 2], 2 * half + i % 2);
    if (kNormed) load_matrices(gains, stage.bytes + stage.kGainsStart + 16 * (4 * half + lane / 8));
#pragma unroll
    for (int block = 0; block < kTokenBlocks; ++block) {
      Pair x[4];
      load_matrices(x, &tokens.chunks[8 * block + lane % 8][(4 * half + lane / 8) ^ lane % 8]);
      if constexpr (kNormed) {
        if (block % Tile::kTeamWarps == warp) squares[block / Tile::kTeamWarps].template add<H>(x);
        weigh<H>(x, gains);
      }
#pragma unroll
      for (int i = 0; i < 2 * kWarpTiles; ++i) {
        const int tile = i % kWarpTiles, step = i / kWarpTiles;
        H::mma(sums[tile] + 4 * block, fragments[tile][step], x[2 * step], x[2 * step + 1]);
      }
    }
  }

  template <bool kWgmma = Tile::kWgmma>
  TM_DEVICE void multiply(const StageWeights& stage, const StageTokens& tokens) {
    load_weights(stage);
    if constexpr (kWgmma) {
      constexpr Operand kOperand = H::kBf16 ? Operand::bfloat16 : Operand::float16;
      Pair fragments[4 * kWarpTiles][4];
#pragma unroll
      for (int i = 0; i < 4 * kWarpTiles; ++i)
        weights[i % kWarpTiles].decode(fragments[i], i / kWarpTiles), pin(fragments[i]);
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < 4 * kWarpTiles; ++i)
        wgmma<kOperand, kTokens>(sums[i % kWarpTiles], fragments[i], describe_tokens(&tokens) + 2 * (i / kWarpTiles),
                                 true);
      wgmma_commit();
      wgmma_wait<0>();  // the other teams fill this gap
#pragma unroll
      for (int i = 0; i < kWarpTiles; ++i) pin(sums[i]);
    } else {
      multiply_half(stage, tokens, 0);
      multiply_half(stage, tokens, 1);
    }
  }

  TM_DEVICE void write(Shared& shared, int team) const {
#pragma unroll
    for (int i = 0; i < kWarpTiles * kTokens / 4; ++i) {
      const int tile = i % kWarpTiles, block = i / kWarpTiles / 2, j = i / kWarpTiles % 2;
      float* row = shared.results.sums[team][8 * block + 2 * (lane_id() % 4) + j];
      const float* own = sums[tile] + 4 * block + j;
      *reinterpret_cast<float2*>(row + first_row(kWarpTiles * warp + tile, lane_id() / 4)) = {own[0], own[2]};
    }
#pragma unroll
    for (int block = 0; kNormed && block < kTokenBlocks; ++block) {
      if (block % Tile::kTeamWarps == warp)
        squares[block / Tile::kTeamWarps].write(shared.results.squares[team] + 8 * block);
    }
  }
};

// A thread adds up four rows, of every kPassTokens-th token.
struct Store {
  static constexpr int kQuads = kRows / 4, kPassTokens = kThreads / kQuads, kPasses = ceil_div(kTokens, kPassTokens);

  const Params& p;
  const Joined& part;
  int row, first_token;
  float4 scales = {};
  float biases[4] = {};
  uint2 residuals[kPasses];

  TM_DEVICE Store(const Params& p, const Joined& part, int first_tile, int first_token)
      : p(p), part(part), row(first_tile * kTileRows + threadIdx.x % kQuads * 4), first_token(first_token) {}

  TM_DEVICE static int token(int pass) { return pass * kPassTokens + threadIdx.x / kQuads; }

  TM_DEVICE bool exists(int pass) const {
    return row < part.weights.rows && token(pass) < min(kTokens, p.tokens - first_token);
  }

  TM_DEVICE i64 place(int pass) const { return i64(first_token + token(pass)) * part.weights.rows + row; }

  TM_DEVICE void fetch() {
    if (!exists(0)) return;
    scales = __ldca(reinterpret_cast<const float4*>(part.weights.row_scales(0) + row));
    part.weights.load_bias(biases, 0, row, false);
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      if (p.residual.data && exists(pass))
        residuals[pass] = __ldcg(reinterpret_cast<const uint2*>(p.residual.data + place(pass)));
    }
  }

  TM_DEVICE void finish(const Shared& shared) const {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      if (!exists(pass)) return;
      float values[4] = {}, squares = 0.0f;
#pragma unroll
      for (int team = 0; team < kTeams; ++team) {
        const float4 sums =
            reinterpret_cast<const float4*>(shared.results.sums[team][token(pass)])[threadIdx.x % kQuads];
#pragma unroll
        for (int i = 0; i < 4; ++i) values[i] += (&sums.x)[i];
        if (kNormed) squares += shared.results.squares[team][token(pass)];
      }
      const float factor = kNormed ? p.norm.factor(squares) : 1.0f;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        values[i] = fmaf(values[i] * Lane::sum_factor((&scales.x)[i]), factor, biases[i]);
        if (p.residual.data) values[i] = p.residual.add<H>(values[i], (&residuals[pass].x)[i / 2], i % 2);
      }
      *reinterpret_cast<uint2*>(part.output + place(pass)) = {H::to_pair(values[0], values[1]),
                                                              H::to_pair(values[2], values[3])};
    }
  }
};

TM_DEVICE void sync_team(int team) {
  if (kTeamThreads == 32) __syncwarp();
  else sync_threads(1 + team, kTeamThreads);
}

extern "C" __global__ void __launch_bounds__(kThreads, 1) small_gemm(const __grid_constant__ Params p) {
  extern __shared__ Shared memory[];
  Shared& shared = memory[0];
  const int block = blockIdx.y, first_token = blockIdx.x * kTokens;
  const Joined& part = block >= p.third.first_block ? p.third : block >= p.second.first_block ? p.second : p.first;
  const int first_tile = (block - part.first_block) * kBlockTiles, k_tiles = p.first.weights.k_tiles;
  const int warp = warp_uniform(threadIdx.x / 32), team = warp / Tile::kTeamWarps;
  StageTokens* tokens = shared.rings.tokens[team];
  StageWeights* weights = shared.rings.weights[team];
  const Copier copier(p, part.weights, first_tile, first_token);

  prefetch_weights(part.weights, first_tile);
  if (!p.early) follow_previous_kernel();
#pragma unroll
  for (int stage = 0; stage < kStages - 1; ++stage) {
    if (team + stage * kTeams < k_tiles) copier.copy_weights(weights[stage], team + stage * kTeams);
  }
  if (p.early) follow_previous_kernel();
#pragma unroll
  for (int stage = 0; stage < kStages - 1; ++stage) {
    if (team + stage * kTeams < k_tiles) copier.copy_tokens(tokens[stage], team + stage * kTeams);
    commit_copies();
  }

  Product product = {warp % Tile::kTeamWarps};
#pragma unroll 1
  for (int k_tile = team, stage = 0, spare = kStages - 1; k_tile < k_tiles; k_tile += kTeams) {
    wait_for_copies<kStages - 2>();
    sync_team(team);  // the team's other copies have landed too, and it has read the spare stage
    if (const int ahead = k_tile + (kStages - 1) * kTeams; ahead < k_tiles) {
      copier.copy_weights(weights[spare], ahead);
      copier.copy_tokens(tokens[spare], ahead);
    }
    commit_copies();
    product.multiply(weights[stage], tokens[stage]);
    spare = stage;
    stage = stage + 1 == kStages ? 0 : stage + 1;
  }
  // racecheck loses the order at the next barriers unless every team has passed equally many.
  if (kTeamThreads > 32 && k_tiles % kTeams && team >= k_tiles % kTeams) sync_team(team);
  Store store(p, part, first_tile, first_token);
  store.fetch();
  __syncthreads();  // no team needs its ring any more
  product.write(shared, team);
  __syncthreads();  // every team's sums are written
  store.finish(shared);
}
