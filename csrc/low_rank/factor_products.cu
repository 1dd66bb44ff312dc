// Reads each expert's tokens once, for either or both of LoRA's thin products. See factor.cuh.
//
// Grid (pieces of 256 columns, slots and then experts, steps of the rank). A block takes one run of an expert's
// positions (runs.cuh), 32 in a round. For the gradient, a sum over positions, its warps split the columns. For the
// terms, a sum over columns, they split the positions, and the block leaves its columns' share for sum_shares.cu.
#include "gemm/operands.cuh"
#include "low_rank/factor.cuh"
#include "low_rank/runs.cuh"
#include "settings.cuh"

using H = Half<settings::kDtype>;

// scale * x factor^T
struct Terms {
  Factor<const u16> factor;
  float* shares;  // [piece of the columns][position][padded rank]; null if they are not wanted
  int positions;
  float scale;
};

// terms^T x
struct Gradient {
  Factor<float> out;    // of each expert's first run
  Factor<float> later;  // by slot, for add_later_runs.cu
  const u16* terms;     // null if it is not wanted
  const float* gains;   // by position, for its terms; or null
  int adds;             // to what `out` holds
};

struct Params {
  Tokens x;
  const int2* extents;  // by expert: its first position, and their number
  const int* sources;   // by position: the row of x; null for the position itself
  Terms terms;
  Gradient gradient;
  int slots;
};

constexpr int kWarps = 4, kRoundTokens = 8 * kWarps, kColumns = 64 * kWarps, kStages = 3;
constexpr int kBlocks = __CUDA_ARCH__ >= 900 ? 4 : 3;  // of an SM, whose shared memory holds no more rings

struct Stage {
  uint4 chunks[kRoundTokens][kColumns / 8];
  uint4 terms[kRoundTokens][kRankStep / 8];
  float gains[kRoundTokens];

  // Eight rows' chunks of one column lie in different banks.
  TM_DEVICE uint4* at(int row, int chunk) { return &chunks[row][chunk ^ row % 8]; }
};
static_assert(kStages * sizeof(Stage) == settings::kSharedBytes, "the launcher provides this much");

// A block's part of the work, and its copies. Whatever lies past the positions, the width or the rank is zero.
struct Part {
  const Params& p;
  const Run run;
  const int warp = threadIdx.x / 32;
  const int first_column = blockIdx.x * kColumns, first_rank = blockIdx.z * kRankStep;
  const int padded_rank = gridDim.z * kRankStep;

  TM_DEVICE int position(int round, int token) const {
    return run.first + min(round * kRoundTokens + token, run.count - 1);
  }

  TM_DEVICE bool exists(int round, int token) const { return round * kRoundTokens + token < run.count; }

  // Each lane finds one of the round's.
  TM_DEVICE u32 find_row(int round) const {
    return p.sources ? __ldcg(p.sources + position(round, lane_id())) : position(round, lane_id());
  }

  TM_DEVICE void copy_row(Stage& stage, int row, const void* source, bool is_zero) const {
    const int offset = 2 * first_column + 16 * lane_id();
    copy_16_or_zero(stage.at(row, lane_id()), static_cast<const u8*>(source) + offset,
                    is_zero || offset >= p.x.valid_bytes);
  }

  // The even ranks come first, so that a lane's two terms are neighbours.
  TM_DEVICE void copy_factor(Stage& stage) const {
#pragma unroll
    for (int i = 0; i < kRankStep / kWarps; ++i) {
      const int row = i * kWarps + warp, rank = first_rank + row % 8 * 2 + row / 8;
      copy_row(stage, row, p.terms.factor.row(run.expert, rank), rank >= p.terms.factor.rank);
    }
  }

  TM_DEVICE void copy_round(Stage& stage, int round, u32 own_row) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int token = 8 * warp + i;
      copy_row(stage, token, p.x.row(__shfl_sync(kAllLanes, own_row, token)), !exists(round, token));
    }
    const int token = lane_id(), at = position(round, token);
    if (p.gradient.terms && warp < kRankStep / 8) {
      const u16* source = p.gradient.terms + i64(at) * padded_rank + first_rank + 8 * warp;
      copy_16_or_zero(&stage.terms[token][warp], source, !exists(round, token));
    }
    if (p.gradient.gains && warp == kWarps - 1) copy_4(stage.gains + token, p.gradient.gains + at);
  }
};

// A warp's terms for eight positions of each round.
struct WarpTerms {
  Pair factor[kColumns / 16][4];

  TM_DEVICE void load_factor(Stage& stage) {
#pragma unroll
    for (int step = 0; step < kColumns / 16; ++step)
      load_matrices(factor[step], stage.at(lane_id() % 16, 2 * step + lane_id() / 16));
  }

  TM_DEVICE void store_round(const Part& part, Stage& stage, int round) const {
    const int lane = lane_id();
    float sums[2][4] = {};
#pragma unroll
    for (int step = 0; step < kColumns / 16; step += 2) {
      u32 tokens[4];
      load_matrices(tokens, stage.at(8 * part.warp + lane % 8, 2 * step + lane / 8));
      H::mma(sums[0], factor[step], tokens[0], tokens[1]);
      H::mma(sums[1], factor[step + 1], tokens[2], tokens[3]);
    }
    const Terms& terms = part.p.terms;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int token = 8 * part.warp + 2 * (lane % 4) + i;
      const i64 row = i64(blockIdx.x) * terms.positions + part.position(round, token);
      float2* target = reinterpret_cast<float2*>(terms.shares + row * part.padded_rank + part.first_rank) + lane / 4;
      if (part.exists(round, token))
        *target = {terms.scale * (sums[0][i] + sums[1][i]), terms.scale * (sums[0][2 + i] + sums[1][2 + i])};
    }
  }
};

// A warp's 64 columns of the gradient.
struct WarpGradient {
  float sums[8][4] = {};

  TM_DEVICE void add_round(const Part& part, Stage& stage) {
    const int lane = lane_id();
#pragma unroll
    for (int first = 0; first < kRoundTokens; first += 16) {
      Pair terms[4];
      load_matrices_transposed(terms, &stage.terms[first + lane / 16 * 8 + lane % 8][lane / 8 % 2]);
#pragma unroll
      for (int i = 0; i < 4 && part.p.gradient.gains; ++i) {
        const float* gains = stage.gains + first + i / 2 * 8 + 2 * (lane % 4);
        terms[i] = H::to_pair(H::to_float(terms[i], 0) * gains[0], H::to_float(terms[i], 1) * gains[1]);
      }
#pragma unroll
      for (int chunk = 0; chunk < 8; chunk += 2) {
        u32 tokens[4];
        load_matrices_transposed(tokens, stage.at(first + lane % 16, 8 * part.warp + chunk + lane / 16));
        H::mma(sums[chunk], terms, tokens[0], tokens[1]);
        H::mma(sums[chunk + 1], terms, tokens[2], tokens[3]);
      }
    }
  }

  TM_DEVICE void store(const Part& part) const {
    const bool is_later = blockIdx.y < part.p.slots, adds = !is_later && part.p.gradient.adds;
    const Factor<float> out = is_later ? part.p.gradient.later : part.p.gradient.out;
    const int index = is_later ? blockIdx.y : part.run.expert;
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int chunk = i % 8, half = i / 8, rank = part.first_rank + 8 * half + lane_id() / 4;
      const int column = part.first_column + 64 * part.warp + 8 * chunk + 2 * (lane_id() % 4);
      if (rank >= out.rank || column >= out.width) continue;
      float2* target = reinterpret_cast<float2*>(out.row(index, rank) + column);
      const float2 before = adds ? __ldcg(target) : float2{};
      *target = {before.x + sums[chunk][2 * half], before.y + sums[chunk][2 * half + 1]};
    }
  }
};

TM_DEVICE void run_rounds(const Part& part, Stage* ring, WarpGradient& gradient) {
  const bool finds_terms = part.p.terms.shares, finds_gradient = part.p.gradient.terms;
  const int rounds = ceil_div(part.run.count, kRoundTokens);
  u32 next_row = part.find_row(0);
  const auto fetch = [&](int round) {
    if (round < rounds) {
      const u32 row = next_row;
      next_row = part.find_row(round + 1);
      part.copy_round(ring[round % kStages], round, row);
    }
    commit_copies();
  };

  // The factor passes through the stage that is filled last.
  if (finds_terms) part.copy_factor(ring[kStages - 1]);
  commit_copies();
#pragma unroll
  for (int round = 0; round < kStages - 1; ++round) fetch(round);
  wait_for_copies<kStages - 1>();
  __syncthreads();  // every warp's rows of the factor have landed
  WarpTerms terms;
  if (finds_terms) terms.load_factor(ring[kStages - 1]);

#pragma unroll 1
  for (int round = 0; round < rounds; ++round) {
    wait_for_copies<kStages - 2>();
    __syncthreads();  // this round's copies have landed, and the stage before it is read
    fetch(round + kStages - 1);
    Stage& stage = ring[round % kStages];
    if (finds_terms) terms.store_round(part, stage, round);
    if (finds_gradient) gradient.add_round(part, stage);
  }
}

extern "C" __global__ void __launch_bounds__(32 * kWarps, kBlocks) factor_products(const __grid_constant__ Params p) {
  extern __shared__ Stage ring[];
  follow_previous_kernel();
  const int expert = blockIdx.y - p.slots, experts = gridDim.y - p.slots;
  const Part part = {
      p, expert < 0 ? run_in_slot(p.extents, experts, blockIdx.y) : run_of(expert, __ldcg(p.extents + expert), 0)};
  if (expert < 0 && !part.run.count) return;
  WarpGradient gradient;
  if (part.run.count) run_rounds(part, ring, gradient);
  if (p.gradient.terms) gradient.store(part);
}
