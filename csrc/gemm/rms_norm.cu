// The RMS norm on its own: for many tokens, for float16, and after a branch, where it also adds the residual.
// A block takes a row, and a thread eight columns at a time.
#include "gemm/fusion.cuh"
#include "settings.cuh"

using H = Half<settings::kDtype>;

struct Params {
  const uint4* x;
  uint4* out;
  Norm norm;
  int x_row_chunks;
  int row_chunks;
  const uint4* residual;  // shaped as the output
  const void* scale;      // of the sum: one float, or null
  FloatType scale_type;
};

TM_DEVICE uint4 result(uint4 x, float factor, uint4 gains, uint4 residual, float scale) {
  if (!settings::kAdds) return Eight<H>(x).scaled(factor, gains);
  const Eight<H> values(x), weights(gains);
  Eight<H> sums(residual);
#pragma unroll
  for (int i = 0; i < 8; ++i)
    sums.values[i] = fmaf(values.values[i] * factor, weights.values[i], sums.values[i]) * scale;
  return Eight<H>::pack(sums.values);
}

extern "C" __global__ void __launch_bounds__(1024) rms_norm(const __grid_constant__ Params p) {
  constexpr int kHeld = 2;  // chunks that a thread keeps between its passes; any others are read again
  __shared__ float warp_squares[32];
  const uint4* x = p.x + i64(blockIdx.x) * p.x_row_chunks;
  const uint4* gains = reinterpret_cast<const uint4*>(p.norm.weight);
  uint4* out = p.out + i64(blockIdx.x) * p.row_chunks;
  const int first_other = threadIdx.x + kHeld * blockDim.x;
  if (blockIdx.x == 0 && 8 * threadIdx.x < p.row_chunks) prefetch_line(gains + 8 * threadIdx.x);
  follow_previous_kernel();

  const auto residual = [&](int chunk) {
    return settings::kAdds ? __ldcg(p.residual + i64(blockIdx.x) * p.row_chunks + chunk) : uint4{};
  };
  uint4 held[kHeld] = {}, held_gains[kHeld] = {}, held_residuals[kHeld] = {};
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    const int chunk = threadIdx.x + i * blockDim.x;
    if (chunk >= p.row_chunks) continue;
    held[i] = __ldcg(x + chunk);
    held_gains[i] = __ldca(gains + chunk);
    held_residuals[i] = residual(chunk);
  }
  const float scale = settings::kAdds && p.scale ? load_float(p.scale, 0, p.scale_type) : 1.0f;
  float squares = 0.0f;
#pragma unroll
  for (int i = 0; i < kHeld; ++i) squares += Eight<H>(held[i]).sum_of_squares();
  for (int chunk = first_other; chunk < p.row_chunks; chunk += blockDim.x)
    squares += Eight<H>(__ldcg(x + chunk)).sum_of_squares();
  warp_squares[threadIdx.x / 32] = warp_sum(squares);
  __syncthreads();  // every warp's sum is written
  const float factor = p.norm.factor(warp_sum(lane_id() < blockDim.x / 32 ? warp_squares[lane_id()] : 0.0f));

#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    const int chunk = threadIdx.x + i * blockDim.x;
    if (chunk < p.row_chunks) out[chunk] = result(held[i], factor, held_gains[i], held_residuals[i], scale);
  }
  for (int chunk = first_other; chunk < p.row_chunks; chunk += blockDim.x)
    out[chunk] = result(__ldcg(x + chunk), factor, __ldca(gains + chunk), residual(chunk), scale);
}
