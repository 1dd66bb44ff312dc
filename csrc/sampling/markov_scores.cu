// One slot of a Markov walk: z[request, v] = base[request, v] + w1[previous token] . w2[v],
// and a Summary of each 128 of them.
//
// Grid (tiles of 32 requests, tiles of 128 tokens); a warp takes 16 rows of w2. With kTensorCores
// the tables are aligned 16-bit rows whose length is a multiple of 32, and a lane feeds the product
// eight neighbouring columns of both, since their order in a sum is free. Otherwise it is a plain loop.
#include "sampling/choosing.cuh"
#include "common/half.cuh"
#include "settings.cuh"

using settings::kTensorCores;
using H = Half<settings::kDtype>;

constexpr int kRequestBlocks = 4;
constexpr int kChunk = 128;

struct Params {
  Rows base, w1, w2;
  const i64* previous;
  i64 previous_stride;
  const float* temperatures;
  float* z;
  Summary* summaries;
  int requests, columns, rank, w1_rows;
  int slot;
  int w2_is_settled;  // no running kernel writes it
};

TM_DEVICE u32 w1_row(const Params& p, int request) {
  return max(0ll, min(__ldca(p.previous + min(request, p.requests - 1) * p.previous_stride), i64(p.w1_rows - 1)));
}

TM_DEVICE void finish_chunk(const Params& p, int request, int chunk, const float* products) {
  const int first = kChunk * chunk + lane_id();
  const float inverse_temperature = 1.0f / __ldca(p.temperatures + request);
  float z[kChunk / 32], mass = 0.0f;
  p.base.load(z, request, first, 32, p.columns);
  u64 best = 0;
#pragma unroll
  for (int i = 0; i < kChunk / 32; ++i) {
    if (first + 32 * i >= p.columns) break;
    p.z[i64(request) * p.columns + first + 32 * i] = z[i] += products[lane_id() + 32 * i];
    best = max(best, make_entry(z[i], first + 32 * i));
  }
  best = warp_max(best);
#pragma unroll
  for (int i = 0; i < kChunk / 32; ++i) {
    if (first + 32 * i < p.columns) mass += weight_of(z[i], value_of(best), inverse_temperature);
  }
  mass = warp_sum(mass);
  if (lane_id() == 0) p.summaries[i64(request) * gridDim.y + chunk] = {best, mass, 0.0f};
}

// Fetches its first rows of w2 before it waits for the previous kernel.
TM_DEVICE void multiply(const Params& p, float (&sums)[kRequestBlocks][4], const int (&tokens)[2], int first_request) {
  const int lane = lane_id();
  const auto chunks = [&](const Rows& table, u32 row) {
    return reinterpret_cast<const uint4*>(static_cast<const u16*>(table.data) + row * table.outer_stride) + lane % 4;
  };
  const uint4 *low = chunks(p.w2, tokens[0]), *high = chunks(p.w2, tokens[1]);
  constexpr int kSteps = 8;  // of 32 columns, in flight
  uint4 a[kSteps][2];
  const auto load = [&](int first) {
#pragma unroll
    for (int i = 0; i < kSteps; ++i) {
      a[i][0] = a[i][1] = {};
      if (first + i < p.rank / 32) a[i][0] = __ldcg(low + 4 * (first + i)), a[i][1] = __ldcg(high + 4 * (first + i));
    }
  };
  load(0);
  wait_for_previous_kernel();
  u32 rows[kRequestBlocks];
#pragma unroll
  for (int block = 0; block < kRequestBlocks; ++block) rows[block] = w1_row(p, first_request + 8 * block + lane / 4);
#pragma unroll 1
  for (int first = 0; first < p.rank / 32; first += kSteps) {
    if (first) load(first);
#pragma unroll
    for (int block = 0; block < kRequestBlocks; ++block) {
      if (first_request + 8 * block >= p.requests) break;
#pragma unroll
      for (int i = 0; i < kSteps; ++i) {
        const uint4 b = first + i < p.rank / 32 ? chunks(p.w1, rows[block])[4 * (first + i)] : uint4{};
        H::mma(sums[block], {a[i][0].x, a[i][1].x, a[i][0].y, a[i][1].y}, b.x, b.y);
        H::mma(sums[block], {a[i][0].z, a[i][1].z, a[i][0].w, a[i][1].w}, b.z, b.w);
      }
    }
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, 2) markov_scores(const __grid_constant__ Params p) {
  // Every other slot starts where the last one ended, whose rows are still in L2.
  const int lane = lane_id(), tile = p.slot % 2 ? gridDim.y - 1 - blockIdx.y : blockIdx.y;
  const int warp = threadIdx.x / 32, token = kChunk * tile + 16 * warp + lane / 4,
            first_request = 8 * kRequestBlocks * blockIdx.x;
  const int tokens[2] = {min(token, p.columns - 1), min(token + 8, p.columns - 1)};
  float sums[kRequestBlocks][4] = {};
  if (!p.w2_is_settled) wait_for_previous_kernel();  // so later slots may read w2 while the last token is drawn
  release_next_kernel();
  if (lane < 4 && first_request + warp < p.requests)
    p.base.prefetch(first_request + warp, min(kChunk * tile + 32 * lane, p.columns - 1));
  if (kTensorCores) multiply(p, sums, tokens, first_request);
  else wait_for_previous_kernel();
  __shared__ float products[8 * kRequestBlocks][kChunk + 4];
#pragma unroll
  for (int i = 0; i < 4 * kRequestBlocks; ++i) {
    const int request = i / 4 * 8 + 2 * (lane % 4) + i % 2;
    if (first_request + request >= p.requests) continue;
    float sum = sums[i / 4][i % 4];
    if (!kTensorCores) {
      const u32 row = w1_row(p, first_request + request);
#pragma unroll 1
      for (int r = 0; r < p.rank; ++r) sum = fmaf(p.w1.at(row, r), p.w2.at(tokens[i / 2 % 2], r), sum);
    }
    products[request][token % kChunk + i / 2 % 2 * 8] = sum;
  }
  __syncthreads();  // a warp now takes all the block's tokens of a request
  for (int i = warp; i < 8 * kRequestBlocks && first_request + i < p.requests; i += kThreads / 32) {
    finish_chunk(p, first_request + i, tile, products[i]);
  }
}
