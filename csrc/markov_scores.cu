// One slot of a Markov walk: z[request, v] = base[request, v] + w1[previous token] . w2[v].
//
// Grid (tiles of 32 requests, tiles of 128 tokens); a warp takes 16 rows of w2. With TM_TENSOR_CORES
// the tables are aligned 16-bit rows whose length is a multiple of 32, and a lane feeds the product
// eight neighbouring columns of both, since their order in a sum is free. Otherwise it is a plain loop.
#include "choosing.cuh"
#include "pair.cuh"

constexpr int kRequestBlocks = 4;

struct Params {
  Rows base, w1, w2;
  const i64* previous;
  i64 previous_stride;
  float* z;
  i64 z_stride;
  int requests, columns, rank, w1_rows;
  int backwards;  // every other slot starts where the last one ended, whose rows are still in L2
};
static_assert(sizeof(Params) == TM_PARAMS_BYTES, "the launcher packs this struct");

TM_DEVICE u32 w1_row(const Params& p, int request) {
  return max(0ll, min(__ldca(p.previous + min(request, p.requests - 1) * p.previous_stride), i64(p.w1_rows - 1)));
}

extern "C" __global__ void __launch_bounds__(kThreads, 2) markov_scores(const __grid_constant__ Params p) {
  const int lane = lane_id(), tile = p.backwards ? gridDim.y - 1 - blockIdx.y : blockIdx.y;
  const int token = 128 * tile + 16 * (threadIdx.x / 32) + lane / 4, first_request = 8 * kRequestBlocks * blockIdx.x;
  const int tokens[2] = {min(token, p.columns - 1), min(token + 8, p.columns - 1)};
  float sums[kRequestBlocks][4] = {};
  release_next_kernel();
#if TM_TENSOR_CORES
  const auto chunks = [&](const Rows& table, u32 row) {
    return reinterpret_cast<const uint4*>(static_cast<const u16*>(table.data) + row * table.outer_stride) + lane % 4;
  };
  const uint4 *low = chunks(p.w2, tokens[0]), *high = chunks(p.w2, tokens[1]);
  if (64 * (lane % 4) < p.rank) {
    prefetch_line(low + 7 * (lane % 4));
    prefetch_line(high + 7 * (lane % 4));
  }
  wait_for_previous_kernel();
  u32 rows[kRequestBlocks];
#pragma unroll
  for (int block = 0; block < kRequestBlocks; ++block) rows[block] = w1_row(p, first_request + 8 * block + lane / 4);
  constexpr int kSteps = 4;  // of 32 columns, in flight
  for (int first = 0; first < p.rank / 32; first += kSteps) {
    uint4 a[kSteps][2] = {};
#pragma unroll
    for (int i = 0; i < kSteps; ++i) {
      if (first + i < p.rank / 32) a[i][0] = __ldcg(low + 4 * (first + i)), a[i][1] = __ldcg(high + 4 * (first + i));
    }
#pragma unroll
    for (int block = 0; block < kRequestBlocks; ++block) {
      if (first_request + 8 * block >= p.requests) break;
#pragma unroll
      for (int i = 0; i < kSteps; ++i) {
        const uint4 b = first + i < p.rank / 32 ? chunks(p.w1, rows[block])[4 * (first + i)] : uint4{};
        mma(sums[block], {a[i][0].x, a[i][1].x, a[i][0].y, a[i][1].y}, b.x, b.y);
        mma(sums[block], {a[i][0].z, a[i][1].z, a[i][0].w, a[i][1].w}, b.z, b.w);
      }
    }
  }
#else
  wait_for_previous_kernel();
#endif
#pragma unroll
  for (int i = 0; i < 4 * kRequestBlocks; ++i) {
    const int request = first_request + i / 4 * 8 + 2 * (lane % 4) + i % 2, column = token + i / 2 % 2 * 8;
    if (request >= p.requests || column >= p.columns) continue;
    float sum = sums[i / 4][i % 4];
#if !TM_TENSOR_CORES
    const u32 row = w1_row(p, request);
#pragma unroll 1
    for (int r = 0; r < p.rank; ++r) sum = fmaf(p.w1.at(row, r), p.w2.at(tokens[i / 2 % 2], r), sum);
#endif
    p.z[request * p.z_stride + column] = sum + p.base.at(request, column);
  }
}
