// A lower bound on a group's best result: that of the row with its best estimate, less all that rounding can take.
// Grid (kGroups, tokens).
#include "gemm/floats/screening.cuh"
#include "sampling/choosing.cuh"
#include "settings.cuh"

using H = Half<settings::kDtype>;

struct Params {
  const uint4* matrix;
  floats::Input x;
  Estimates estimates;
  float rounding;  // of a product, over the sum of its terms' sizes
  Bounds* bounds;
};

extern "C" __global__ void __launch_bounds__(kThreads) bound_groups(const __grid_constant__ Params p) {
  follow_previous_kernel();
  const int group = blockIdx.x, token = blockIdx.y;
  u64 best = 0;
  for (int row = group + threadIdx.x * kGroups; row < p.estimates.valid_rows; row += kThreads * kGroups)
    best = max(best, make_entry(p.estimates.at<H>(token, row), row));
  best = block_max(best);

  const int chunks = p.x.columns / 8;
  const uint4* row = p.matrix + i64(best ? column_of(best) : 0) * chunks;
  const uint4* x = reinterpret_cast<const uint4*>(p.x.data + token * p.x.row_stride);
  const uint4* gains = reinterpret_cast<const uint4*>(p.x.norm.weight);
  constexpr Pair kOnes = H::powers_of_two(0, 0);
  float sum = 0.0f, sizes = 0.0f, squares = 0.0f, weighed_squares = 0.0f;
  for (int chunk = threadIdx.x; chunk < chunks; chunk += kThreads) {
    const Eight<H> weights(__ldcg(row + chunk)), values(__ldcg(x + chunk));
    const Eight<H> own_gains(gains ? __ldcg(gains + chunk) : uint4{kOnes, kOnes, kOnes, kOnes});
    squares += values.sum_of_squares();
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float weighed = values.values[i] * own_gains.values[i];
      sum = fmaf(weights.values[i], weighed, sum);
      sizes += fabsf(weights.values[i] * weighed);
      weighed_squares = fmaf(weighed, weighed, weighed_squares);
    }
  }
  const float factor = gains ? p.x.norm.factor(block_sum(squares)) : 1.0f;
  const float reached = factor * block_sum(sum - p.rounding * sizes);
  const float vanished = p.x.columns * 0x1p-126f;  // in squares that are too small for a float
  const float length = factor * sqrtf(block_sum(weighed_squares) + vanished);
  if (threadIdx.x) return;
  p.bounds[token].reached[group] = best && reached == reached ? reached : -infinity();
  if (group == 0) p.bounds[token].length = length;
}
