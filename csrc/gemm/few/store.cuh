// Adding up the warps' partial sums, and storing them as 16-bit floats. See few_tokens.cu.
#pragma once

#include "gemm/few/job.cuh"

namespace few {

// Calls store(token, first row's sum, second row's sum).
template <typename C, typename Visit>
TM_DEVICE void add_warps(const u8* rings, int tokens, Visit store) {
  const int warp = threadIdx.z * blockDim.y + threadIdx.y, warps = blockDim.y * blockDim.z;
  for (u32 index = 32 * warp + threadIdx.x; index < tokens * C::kTiles * 8; index += 32 * warps) {
    float2 total = {};
#pragma unroll 4
    for (int other = 0; other < warps; ++other) {
      const float2 part = reinterpret_cast<const float2*>(rings + other * C::kRingBytes)[index];
      total = {total.x + part.x, total.y + part.y};
    }
    store(index / (8 * C::kTiles), total.x, total.y);
  }
}

// A thread stores rows `row` and `row + 1`. store_fp8.cuh has the other destination.
template <typename C, Destination kDestination = C::E::kDestination>
struct Store {
  using E = typename C::E;
  static constexpr bool kScatters = kDestination == Destination::scattered;
  static constexpr int kSharedBytes = 0;

  const u8* rings;
  u32 places = 0;

  TM_DEVICE explicit Store(u8* rings) : rings(rings) {}

  TM_DEVICE bool takes_part(const Params&, int) const { return true; }

  TM_DEVICE void prepare(const Params& p, const Job<C>& job, int row) {
    if (kScatters && job.expert >= 0 && row < p.weights.rows) {
      const u8* table = p.places + job.expert * p.places_expert_bytes;
      places = E::kGated ? __ldca(reinterpret_cast<const u16*>(table + row))
                         : __ldca(reinterpret_cast<const u32*>(table + 2 * row));
    }
  }

  TM_DEVICE void finish(const Params& p, const Job<C>& job, int row) const {
    __syncthreads();  // every warp's partial sums are in its ring
    add_warps<C>(rings, job.count, [&](int token, float a, float b) {
      if (row >= p.weights.rows) return;
      const i64 start = i64(C::kRole == Role::down ? blockIdx.x : job.member(token)) * p.output.width;
      if (kScatters) E::scatter_2(p.output, p.output.data + start, places, a, b);
      else E::store_2(p.output, p.output.data + E::column(row) + start, a, b);
    });
  }
};

}  // namespace few
