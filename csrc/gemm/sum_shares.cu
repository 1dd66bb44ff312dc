// Ends a product whose K was split: adds up the shares in their order, then the bias and the residual.
// Grid (pieces of a row, tokens); a thread takes four columns.
#include "common/half.cuh"
#include "gemm/fusion.cuh"
#include "settings.cuh"

using H = Half<settings::kDtype>;

struct Params {
  const float4* shares;  // [share][token][row]
  uint2* out;
  const void* bias;  // or null
  Residual residual;
  FloatType bias_type;
  int share_count;
  int row_chunks;
};

extern "C" __global__ void __launch_bounds__(256) sum_shares(const __grid_constant__ Params p) {
  constexpr int kBatch = 8;  // loads in flight
  const int chunk = blockIdx.x * blockDim.x + threadIdx.x;
  const u32 place = blockIdx.y * p.row_chunks + chunk, share_chunks = gridDim.y * p.row_chunks;
  follow_previous_kernel();
  if (chunk >= p.row_chunks) return;
  const uint2 residual = p.residual.data ? __ldcg(reinterpret_cast<const uint2*>(p.residual.data) + place) : uint2{};
  float sums[4];
  load_floats(sums, p.bias, p.bias_type, [&](int i) { return 4 * chunk + i; });
  for (int first = 0; first < p.share_count; first += kBatch) {
    float4 parts[kBatch] = {};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i < p.share_count) parts[i] = __ldcg(p.shares + (first + i) * share_chunks + place);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      sums[0] += parts[i].x, sums[1] += parts[i].y, sums[2] += parts[i].z, sums[3] += parts[i].w;
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (p.residual.data) sums[i] = fmaf(sums[i], p.residual.scale, H::to_float(i < 2 ? residual.x : residual.y, i % 2));
  }
  p.out[place] = {H::to_pair(sums[0], sums[1]), H::to_pair(sums[2], sums[3])};
}
