// The parts of LoRA that the experts' few-token products take along. low_rank/activate_low_rank.cu runs between them.
#pragma once

#include "gemm/few/job.cuh"

namespace few {

// The up product's first blocks find the terms x a^T of their route, a rank a warp.
template <typename C>
TM_DEVICE void find_terms(const Params& p) {
  using H = typename C::F::H;
  constexpr int kBatch = 4;  // loads in flight
  const auto& [data, a, blocks] = p.up_terms;
  const int route = blockIdx.y, rank = blockIdx.x * blockDim.y + threadIdx.y, chunks = a.width / 8;
  follow_previous_kernel();
  const int expert = p.routing.expert_of(route);
  if (expert < 0 || rank >= a.rank) return;
  const uint4* row = reinterpret_cast<const uint4*>(a.row(expert, rank));
  const uint4* token = reinterpret_cast<const uint4*>(p.x.data + u64(route * p.row_per_route >> 16) * p.x.row_bytes);
  for (int chunk = 8 * threadIdx.x + 32 * kBatch; chunk < chunks; chunk += 8 * 32) prefetch_line(row + chunk);
  float sum = 0.0f;
#pragma unroll 1
  for (int first = threadIdx.x; first < chunks; first += 32 * kBatch) {
    uint4 words[kBatch][2];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int chunk = first + 32 * i;
      words[i][0] = chunk < chunks ? __ldcg(row + chunk) : uint4{};
      words[i][1] = chunk < chunks ? __ldca(token + chunk) : uint4{};
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const Eight<H> factors(words[i][0]), values(words[i][1]);
#pragma unroll
      for (int j = 0; j < 8; ++j) sum = fmaf(factors.values[j], values.values[j], sum);
    }
  }
  sum = warp_sum(sum);
  if (threadIdx.x == 0) data[route * a.rank + rank] = sum;
}

// The down product adds its terms times b to the biases of rows `row` and `row + 1`, which a quad shares.
// Each half of a warp takes its share of the terms' parts, a rank a lane.
template <typename C>
TM_DEVICE void add_terms(float (&biases)[2], const Params& p, const Job<C>& job, int row) {
  static_assert(C::kTiles == 1 && C::kMaxTokens == 1, "a quad has two rows of one route");
  const auto& [data, b, parts] = p.down_terms;
  const int lane = threadIdx.x;
  float sums[2] = {};
  for (int first_rank = 0; first_rank < b.rank; first_rank += 16) {
    Pair pairs[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int rank = first_rank + 4 * i + lane % 4;
      const bool exists = rank < b.rank && row < b.width;
      pairs[i] = exists ? __ldca(reinterpret_cast<const Pair*>(b.row(job.expert, rank) + row)) : 0;
    }
    float term = 0.0f;
    if (const int rank = first_rank + lane % 16; rank < b.rank) {
#pragma unroll 4
      for (int part = 2 * threadIdx.y + lane / 16; part < parts; part += 2 * blockDim.y)
        term += __ldcg(data + (job.first * parts + part) * b.rank + rank);
    }
    term += __shfl_xor_sync(kAllLanes, term, 16);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float own = __shfl_sync(kAllLanes, term, 4 * i + lane % 4);
#pragma unroll
      for (int half = 0; half < 2; ++half) sums[half] = fmaf(own, C::F::H::to_float(pairs[i], half), sums[half]);
    }
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) biases[half] += warp_sum<4>(sums[half]);
}

}  // namespace few
