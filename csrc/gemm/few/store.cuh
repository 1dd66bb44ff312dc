// Adding up the warps' partial sums, and storing them as 16-bit floats. See few_tokens.cu.
#pragma once

#include "gemm/few/job.cuh"

namespace few {

TM_DEVICE u32 thread_in_block() { return 32 * (threadIdx.z * blockDim.y + threadIdx.y) + threadIdx.x; }

// Calls store(token, first row's sum, second row's sum, the token's sum of squares).
template <typename C, typename Visit>
TM_DEVICE void add_warps(const u8* rings, int tokens, Visit store) {
  const int warps = blockDim.y * blockDim.z;
  for (u32 index = thread_in_block(); index < tokens * C::kTiles * 8; index += 32 * warps) {
    const int token = index / (8 * C::kTiles);
    float2 total = {};
    float squares = 0.0f;
#pragma unroll 4
    for (int other = 0; other < warps; ++other) {
      const float2 part = reinterpret_cast<const float2*>(rings + other * C::kRingBytes)[index];
      total = {total.x + part.x, total.y + part.y};
      if (C::kNormed)
        squares += reinterpret_cast<const float*>(rings + other * C::kRingBytes + C::kSquaresStart)[token];
    }
    store(token, total.x, total.y, squares);
  }
}

// A thread stores rows `row` and `row + 1`. store_fp8.cuh has the other destination.
template <typename C, Destination kDestination = C::E::kDestination>
struct Store {
  using E = typename C::E;
  static constexpr bool kScatters = kDestination == Destination::scattered;
  static constexpr bool kTakesResidual =
      C::kRole == Role::down ? C::kAddsResidual : C::kRole == Role::dense && !C::kJoined;
  static constexpr int kSharedBytes = 0;

  const u8* rings;
  u32 places = 0;
  float biases[2] = {};  // here only if they come after the norm
  Pair residuals = 0;    // of this thread's first token

  TM_DEVICE explicit Store(u8* rings) : rings(rings) {}

  TM_DEVICE bool takes_part(const Params&, int) const { return true; }

  TM_DEVICE static int first_token() { return thread_in_block() / (8 * C::kTiles); }

  TM_DEVICE static i64 row_start(const Params& p, const Job<C>& job, int token) {
    return i64(C::kRole == Role::down ? blockIdx.x : job.member(token)) * p.output.width;
  }

  TM_DEVICE static Pair load_residuals(const Params& p, const Job<C>& job, int token, int row) {
    return __ldcg(reinterpret_cast<const Pair*>(p.residual.data + row_start(p, job, token) + row));
  }

  TM_DEVICE void fetch_residuals(const Params& p, const Job<C>& job, int row) {
    if (kTakesResidual && p.residual.data && first_token() < job.count && row < p.weights.rows) {
      residuals = load_residuals(p, job, first_token(), row);
    }
  }

  TM_DEVICE void prepare(const Params& p, const Job<C>& job, int row) {
    if (C::kNormed && row < p.weights.rows) p.weights.load_bias(biases, 0, row, false);
    if (kScatters && job.expert >= 0 && row < p.weights.rows) {
      const u8* table = p.places + job.expert * p.places_expert_bytes;
      places = E::kGated ? __ldca(reinterpret_cast<const u16*>(table + row))
                         : __ldca(reinterpret_cast<const u32*>(table + 2 * row));
    }
  }

  TM_DEVICE void finish(const Params& p, const Job<C>& job, int row) const {
    __syncthreads();  // every warp's partial sums are in its ring
    add_warps<C>(rings, job.count, [&](int token, float a, float b, float squares) {
      if (row >= p.weights.rows) return;
      if (C::kNormed) {
        const float factor = p.norm.factor(squares);
        a = fmaf(a, factor, biases[0]), b = fmaf(b, factor, biases[1]);
      }
      if (kTakesResidual && p.residual.data) {
        const Pair old = token == first_token() ? residuals : load_residuals(p, job, token, row);
        a = p.residual.template add<typename E::H>(a, old, 0), b = p.residual.template add<typename E::H>(b, old, 1);
      }
      const i64 start = row_start(p, job, token);
      if (kScatters) E::scatter_2(p.output, p.output.data + start, places, a, b);
      else E::store_2(p.output, p.output.data + E::column(row) + start, a, b);
    });
  }
};

}  // namespace few
