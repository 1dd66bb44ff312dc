// Between the experts' two products: adds the first one's low-rank term and bias, activates, and starts on the second
// one's terms. See few.cuh.
//
// Grid (blocks of columns, routes). A block leaves the part of the second terms that comes from its own columns, and
// the second product adds the parts up.
#include "formats/layout.cuh"
#include "gemm/epilogue.cuh"
#include "low_rank/factor.cuh"
#include "low_rank/few.cuh"
#include "routing/routing.cuh"
#include "settings.cuh"

using namespace few_low_rank;
using E = Epilogue<settings::Epilogue>;
using H = E::H;

constexpr int kInner = kColumns / (1 + E::kGated);

struct Params {
  Routing routing;
  Weights weights;       // for the bias
  const Pair* products;  // [routes, rows]
  const float* terms;    // [routes, the first rank]
  Factor<const u16> up_b, down_a, down_b;
  Output inner;
  float* term_parts;  // [routes, blocks, the second rank]
};

struct alignas(16) Shared {
  float terms[kMaxRank];
  Pair inner[kInner / 2];
};

extern "C" __global__ void __maxnreg__(settings::kRegisters) activate_low_rank(const __grid_constant__ Params p) {
  extern __shared__ __align__(16) u8 memory[];
  static_assert(sizeof(Shared) <= settings::kSharedBytes, "the first b and the second a come after this much");
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  Pair* inner = shared.inner;
  u16* factors = reinterpret_cast<u16*>(&shared + 1);
  release_next_kernel();
  const int route = blockIdx.y, expert = p.routing.expert_of(route);
  if (expert < 0) return wait_for_previous_kernel();
  const int rows = p.weights.rows, row = blockIdx.x * kColumns + 2 * threadIdx.x;
  const bool has_row = 2 * threadIdx.x < kColumns && row < rows;
  u16* down_a = factors + p.up_b.rank * kColumns;
  copy_rows(factors, kColumns, p.up_b.row(expert, 0), rows, p.up_b.rank, blockIdx.x * kColumns, kColumns, rows);
  copy_rows(down_a, kInner, p.down_a.row(expert, 0), p.inner.width, p.down_a.rank, blockIdx.x * kInner, kInner,
            p.inner.width);
  prefetch_share(p.down_b.row(expert, 0), 2 * p.down_b.rank * p.down_b.width, blockIdx.x, gridDim.x);
  float biases[2] = {};
  if (has_row) p.weights.load_bias(biases, expert, row, E::kGated);

  wait_for_previous_kernel();
  const Pair products = has_row ? __ldcg(p.products + (i64(route) * rows + row) / 2) : 0;
  if (threadIdx.x < p.up_b.rank) shared.terms[threadIdx.x] = __ldcg(p.terms + route * p.up_b.rank + threadIdx.x);
  await_copies();  // and the terms are written

  if (2 * threadIdx.x < kColumns) {
    Pair results = 0;
    if (has_row) {
      const float2 sums = expand<H>(shared.terms, reinterpret_cast<const Pair*>(factors) + threadIdx.x, p.up_b.rank);
      results = E::results_2(p.inner, H::to_float(products, 0) + sums.x + biases[0],
                             H::to_float(products, 1) + sums.y + biases[1]);
      u16* target = p.inner.data + i64(route) * p.inner.width + E::column(row);
      if (E::kGated) *target = results;
      else *reinterpret_cast<Pair*>(target) = results;
    }
    if (E::kGated) reinterpret_cast<u16*>(inner)[threadIdx.x] = results;
    else inner[threadIdx.x] = results;
  }
  __syncthreads();  // the block's activations are written

  for (int rank = threadIdx.x / 32; rank < p.down_a.rank; rank += kThreads / 32) {
    float sum = 0.0f;
#pragma unroll
    for (int i = lane_id(); i < kInner / 2; i += 32) {
      const Pair pair = reinterpret_cast<const Pair*>(down_a + rank * kInner)[i];
      sum += H::to_float(pair, 0) * H::to_float(inner[i], 0) + H::to_float(pair, 1) * H::to_float(inner[i], 1);
    }
    sum = warp_sum(sum);
    if (lane_id() == 0) p.term_parts[(i64(route) * gridDim.x + blockIdx.x) * p.down_a.rank + rank] = sum;
  }
}
