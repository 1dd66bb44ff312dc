// Copies the estimates to the output, but computes the rows that may be among a token's best as `few_floats` does.
// With as many warps as that kernel has, a row gets its very bits, since no sum depends on a row's place in its tile.
//
// A block takes every gridDim.x-th run of 16 rows, because a vocabulary's likely tokens lie together.
#include "gemm/floats/screening.cuh"
#include "settings.cuh"

using Product = floats::Product<settings::Floats>;
using H = Product::H;
constexpr int kTokens = settings::Floats::kMaxTokens, kRunRows = 16;

struct Params {
  floats::Matrix matrix;
  floats::Input x;
  Estimates estimates;
  const float* errors;
  const Bounds* bounds;
  int top_k;
  float cap, tie;  // cap is 0 if there is none
  u16* output;
};

struct Shared {
  Product::Shared product;
  float floors[kTokens], lengths[kTokens];
  int count;
  int contenders[settings::kBlockRows];  // in any order
};

TM_DEVICE int row_at(int index) { return (index / kRunRows * gridDim.x + blockIdx.x) * kRunRows + index % kRunRows; }

// A warp finds it a bit at a time, unless it is the largest.
TM_DEVICE float kth_largest(const float (&values)[kGroups], int k) {
  u32 keys[kGroups / 32];
#pragma unroll
  for (int i = 0; i < kGroups / 32; ++i) keys[i] = sort_key(__ldcg(values + 32 * i + lane_id()));
  u32 kth = 0;
  if (k == 1) {
#pragma unroll
    for (int i = 0; i < kGroups / 32; ++i) kth = max(kth, keys[i]);
    return from_sort_key(__reduce_max_sync(kAllLanes, kth));
  }
  for (u32 bit = 1u << 31; bit; bit >>= 1) {
    u32 reaching = 0;
#pragma unroll
    for (int i = 0; i < kGroups / 32; ++i) reaching += keys[i] >= (kth | bit);
    if (__reduce_add_sync(kAllLanes, reaching) >= k) kth |= bit;
  }
  return from_sort_key(kth);
}

// What is smaller than this cannot come to tie with `value`. It is NaN where nothing can be said.
TM_DEVICE float below_ties(const Params& p, float value) {
  if (!H::kBf16) value = fminf(value, 65504.0f);  // larger ones tie as infinities
  const float capped = p.cap ? tanhf(value / p.cap) : value;
  const float lower = capped - fabsf(capped) * p.tie - 0x1p-14f;
  return p.cap ? p.cap * atanhf(lower) : lower;
}

// Whether the row may reach any token's floor. A NaN anywhere rules nothing out.
TM_DEVICE bool copy_estimates(const Params& p, const Shared& shared, int row) {
  constexpr float kEps = 1.0f / (1 << H::kMantissaBits);
  const float error = __ldcg(p.errors + row);
  bool contends = false;
  for (int token = 0; token < p.x.tokens; ++token) {
    const u16 bits = p.estimates.bits(token, row);
    const float estimate = H::to_float(bits, 0);
    contends |= !(estimate + fabsf(estimate) * kEps + error * shared.lengths[token] < shared.floors[token]);
    p.output[i64(token) * p.matrix.rows + row] = bits;
  }
  return contends && row < p.estimates.valid_rows;
}

extern "C" __global__ void __maxnreg__(settings::kRegisters) refine_best(const __grid_constant__ Params p) {
  __shared__ Shared shared;
  if (threadIdx.x == 0) shared.count = 0;
  if (const int index = kRunRows * threadIdx.x; index < settings::kBlockRows && row_at(index) < p.matrix.rows)
    prefetch_line(p.errors + row_at(index));
  follow_previous_kernel();
  for (int token = threadIdx.x / 32; token < p.x.tokens; token += blockDim.x / 32) {
    const float floor = below_ties(p, kth_largest(p.bounds[token].reached, p.top_k));
    if (lane_id()) continue;
    shared.floors[token] = floor;
    shared.lengths[token] = __ldcg(&p.bounds[token].length);
  }
  __syncthreads();  // the floors and the count are written

  for (int index = threadIdx.x; index < settings::kBlockRows; index += blockDim.x) {
    const int row = row_at(index);
    if (row >= p.matrix.rows || !copy_estimates(p, shared, row)) continue;
    const int place = atomicAdd(&shared.count, 1);
    shared.contenders[place] = row;
    if (place < floats::kRows) prefetch_bulk(p.matrix.data + i64(row) * p.x.columns * 2, p.x.columns * 2);
  }
  __syncthreads();  // the contenders are listed, and their estimates lie where other threads will overwrite them

  Product product(p.x, shared.product, 0);
  product.bias = 0.0f;
  for (int first = 0; first < shared.count; first += floats::kRows) {
    const auto row = [&](int index) { return shared.contenders[min(first + index, shared.count - 1)]; };
    const auto start = [&](int index) { return p.matrix.data + i64(row(index)) * p.x.columns * 2; };
    product.begin(start(lane_id() / 4), start(8 + lane_id() / 4), false, [] {});
    product.multiply();
    const int own = threadIdx.x % floats::kRows;
    product.each_value([&](int token, float value) {
      if (first + own < shared.count) p.output[i64(token) * p.matrix.rows + row(own)] = H::to_pair(value, 0.0f);
    });
    __syncthreads();  // the sums are read before the next tile's replace them
  }
}
