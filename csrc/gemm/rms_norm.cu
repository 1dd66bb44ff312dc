// The RMS norm on its own, for many tokens and for float16. A block takes a row, and a thread eight columns at a time.
#include "gemm/fusion.cuh"
#include "settings.cuh"

using H = Half<settings::kDtype>;

struct Params {
  const uint4* x;
  uint4* out;
  Norm norm;
  int x_row_chunks;
  int row_chunks;
};

extern "C" __global__ void __launch_bounds__(1024) rms_norm(const __grid_constant__ Params p) {
  constexpr int kHeld = 2;  // chunks that a thread keeps between its passes; any others are read again
  __shared__ float warp_squares[32];
  const uint4* x = p.x + i64(blockIdx.x) * p.x_row_chunks;
  const uint4* gains = reinterpret_cast<const uint4*>(p.norm.weight);
  uint4* out = p.out + i64(blockIdx.x) * p.row_chunks;
  const int first_other = threadIdx.x + kHeld * blockDim.x;
  if (blockIdx.x == 0 && 8 * threadIdx.x < p.row_chunks) prefetch_line(gains + 8 * threadIdx.x);
  follow_previous_kernel();

  uint4 held[kHeld] = {}, held_gains[kHeld] = {};
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    const int chunk = threadIdx.x + i * blockDim.x;
    if (chunk < p.row_chunks) held[i] = __ldcg(x + chunk), held_gains[i] = __ldca(gains + chunk);
  }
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
    if (chunk < p.row_chunks) out[chunk] = Eight<H>(held[i]).scaled(factor, held_gains[i]);
  }
  for (int chunk = first_other; chunk < p.row_chunks; chunk += blockDim.x)
    out[chunk] = Eight<H>(__ldcg(x + chunk)).scaled(factor, __ldca(gains + chunk));
}
