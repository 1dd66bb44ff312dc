// An MLP's activation, on products that other kernels made. Grid (tokens, blocks of columns), and eight columns a
// thread.
#include "gemm/epilogue.cuh"
#include "settings.cuh"

using E = Epilogue<settings::Epilogue>;
using H = E::H;

struct Params {
  const uint4 *gate, *up;  // shaped as the output
  const uint4* x;
  const uint4* weigher;  // or null. The sigmoid of its product with a token of x multiplies that token's result
  Output output;
  int x_row_chunks, weigher_chunks;
};

TM_DEVICE float weight_of_token(const Params& p) {
  __shared__ float warp_sums[32];
  float sum = 0.0f;
  for (int chunk = threadIdx.x; chunk < p.weigher_chunks; chunk += blockDim.x) {
    const Eight<H> weights(__ldca(p.weigher + chunk)), values(__ldcg(p.x + i64(blockIdx.x) * p.x_row_chunks + chunk));
#pragma unroll
    for (int i = 0; i < 8; ++i) sum = fmaf(weights.values[i], values.values[i], sum);
  }
  warp_sums[threadIdx.x / 32] = warp_sum(sum);
  __syncthreads();  // every warp's sum is written
  return sigmoid(warp_sum(lane_id() < blockDim.x / 32 ? warp_sums[lane_id()] : 0.0f));
}

extern "C" __global__ void __launch_bounds__(256) activate(const __grid_constant__ Params p) {
  const int chunks = p.output.width / 8, chunk = blockIdx.y * blockDim.x + threadIdx.x;
  const i64 place = i64(blockIdx.x) * chunks + min(chunk, chunks - 1);
  follow_previous_kernel();
  const uint4 gate_words = E::kGated ? __ldcg(p.gate + place) : uint4{}, up_words = __ldcg(p.up + place);
  const float gain = p.weigher ? weight_of_token(p) : 1.0f;
  const Eight<H> gate(gate_words), up(up_words);
  float results[8];
#pragma unroll
  for (int i = 0; i < 8; ++i)
    results[i] = gain * (E::kGated ? E::gated(p.output, gate.values[i], up.values[i]) : E::ungated(up.values[i]));
  if (chunk < chunks) reinterpret_cast<uint4*>(p.output.data)[place] = Eight<H>::pack(results);
}
