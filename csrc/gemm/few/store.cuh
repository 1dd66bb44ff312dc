// Adding up the warps' partial sums, and storing them as 16-bit floats. See few_tokens.cu.
#pragma once

#include "gemm/few/job.cuh"

namespace few {

TM_DEVICE int warp_in_block() { return threadIdx.z * blockDim.y + threadIdx.y; }

// Calls store(token, first row's sum, second row's sum, the token's sum of squares). A warp takes a token, and its
// lanes that have the same rows share out the warps' sums.
template <typename C, typename Visit>
TM_DEVICE void add_warps(const u8* rings, int tokens, Visit store) {
  constexpr int kPairs = 8 * C::kTiles, kShares = 32 / kPairs;
  const int warps = blockDim.y * blockDim.z, pair = threadIdx.x % kPairs, share = threadIdx.x / kPairs;
  for (int token = warp_uniform(warp_in_block()); token < tokens; token += warps) {
    float2 total = {};
    float squares = 0.0f;
#pragma unroll
    for (int first = 0; first < C::kMaxWarps; first += kShares) {
      const u8* ring = rings + (first + share) * C::kRingBytes;
      if (first + share >= warps) continue;
      const float2 part = reinterpret_cast<const float2*>(ring)[token * kPairs + pair];
      total = {total.x + part.x, total.y + part.y};
      if (C::kNormed) squares += reinterpret_cast<const float*>(ring + C::kSquaresStart)[token];
    }
#pragma unroll
    for (int distance = kPairs; distance < 32; distance *= 2) {
      total.x += __shfl_xor_sync(kAllLanes, total.x, distance);
      total.y += __shfl_xor_sync(kAllLanes, total.y, distance);
      if (C::kNormed) squares += __shfl_xor_sync(kAllLanes, squares, distance);
    }
    if (share == 0) store(token, total.x, total.y, squares);
  }
}

// A thread stores rows `row` and `row + 1`.
template <typename C>
struct Store {
  using E = typename C::E;
  static constexpr bool kScatters = E::kDestination == Destination::scattered;
  static constexpr bool kTakesResidual =
      C::kRole == Role::down ? C::kAddsResidual : C::kRole == Role::dense && !C::kJoined;

  const u8* rings;
  u32 places = 0;
  float biases[2] = {};  // here only if they come after the norm
  Pair residuals = 0;    // of this thread's first token

  TM_DEVICE explicit Store(u8* rings) : rings(rings) {}

  TM_DEVICE static i64 row_start(const Params& p, const Job<C>& job, int token) {
    return i64(C::kRole == Role::down ? blockIdx.x : job.member(token)) * p.output.width;
  }

  TM_DEVICE static Pair load_residuals(const Params& p, const Job<C>& job, int token, int row) {
    return __ldcg(reinterpret_cast<const Pair*>(p.residual.data + row_start(p, job, token) + row));
  }

  TM_DEVICE void fetch_residuals(const Params& p, const Job<C>& job, int row) {
    if (kTakesResidual && p.residual.data && warp_in_block() < job.count && row < p.weights.rows) {
      residuals = load_residuals(p, job, warp_in_block(), row);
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
        const Pair old = token == warp_in_block() ? residuals : load_residuals(p, job, token, row);
        a = p.residual.template add<typename E::H>(a, old, 0), b = p.residual.template add<typename E::H>(b, old, 1);
      }
      const i64 start = row_start(p, job, token);
      if (kScatters) E::scatter_2(p.output, p.output.data + start, places, a, b);
      else E::store_2(p.output, p.output.data + E::column(row) + start, a, b);
    });
  }
};

}  // namespace few
