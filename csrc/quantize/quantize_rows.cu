// Brings 16-bit activations into the form that formats/decode_folded.cuh asks for: E4M3 codes, and one float32 scale a
// row. A block takes blockDim.y rows, and a thread 16 columns at a time; it keeps its first ones, and reads any others
// again.
#include "common/fp8.cuh"
#include "common/half.cuh"
#include "settings.cuh"

using H = Half<settings::kDtype>;

struct Params {
  const uint4* x;
  i64 x_row_chunks;
  uint4* codes;
  float* scales;
  int code_row_chunks;
  int rows;
  int chunks;  // of 8 columns
  int runs;
  int release_first;
};

// Eight columns, and those 16 further.
struct Run {
  uint4 low, high;

  // The bits of 16-bit magnitudes order as integers, with NaN on top.
  TM_DEVICE u32 largest(u32 so_far) const {
    const Pair pairs[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
    for (int i = 0; i < 8; ++i) so_far = __vmaxu2(so_far, pairs[i] & ~kSignBits);
    return so_far;
  }

  TM_DEVICE uint4 codes(float inverse) const {
    const Eight<H> a(low), b(high);
    const auto word = [&](int i) {
      return to_e4m3(a.values[i] * inverse, a.values[i + 1] * inverse, b.values[i] * inverse,
                     b.values[i + 1] * inverse);
    };
    return {word(0), word(2), word(4), word(6)};
  }
};

extern "C" __global__ void __launch_bounds__(1024) quantize_rows(const __grid_constant__ Params p) {
  __shared__ u32 block_largest[32];
  u32* warp_largest = block_largest + threadIdx.y * blockDim.x / 32;
  if (p.release_first) release_next_kernel();
  follow_previous_kernel();
  const i64 index = min(int(blockIdx.x * blockDim.y + threadIdx.y), p.rows - 1);  // spare threads repeat the last
  const uint4* row = p.x + index * p.x_row_chunks;
  const auto load = [&](int run) {
    const int low = run / 2 * 4 + run % 2;  // a last 32 columns may be only 16
    return Run{__ldcg(row + low), low + 2 < p.chunks ? __ldcg(row + low + 2) : uint4{}};
  };
  const Run first = threadIdx.x < p.runs ? load(threadIdx.x) : Run{};
  u32 largest = first.largest(0);
  for (int run = threadIdx.x + blockDim.x; run < p.runs; run += blockDim.x) largest = load(run).largest(largest);
  largest = __reduce_max_sync(kAllLanes, max(largest & 0xffff, largest >> 16));
  if (lane_id() == 0) warp_largest[threadIdx.x / 32] = largest;
  __syncthreads();  // every warp's largest magnitude is written
  largest = __reduce_max_sync(kAllLanes, lane_id() < blockDim.x / 32 ? warp_largest[lane_id()] : 0);

  const float scale = token_scale(fabsf(H::to_float(largest, 0))), inverse = inverse_of(scale);
  uint4* codes = p.codes + index * p.code_row_chunks;
  if (threadIdx.x == 0) p.scales[index] = scale;
  if (threadIdx.x < p.runs) codes[threadIdx.x] = first.codes(inverse);
  for (int run = threadIdx.x + blockDim.x; run < p.runs; run += blockDim.x) codes[run] = load(run).codes(inverse);
}
