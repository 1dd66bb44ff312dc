// For each expert, the sum over its positions of terms^T times the tokens. See factor.cuh.
//
// Grid (runs of 64 columns, experts, steps of the rank). A block's warps split the positions, and their parts are added
// in a fixed order. A lane loads eight columns of four tokens, and pairs the tokens up for the tensor cores.
#include "gemm/operands.cuh"
#include "low_rank/factor.cuh"
#include "settings.cuh"

using H = Half<settings::kDtype>;

struct Params {
  Factor<float> out;
  Tokens x;
  const int2* extents;  // by expert: its first position, and their number
  const int* sources;   // by position: the row of x; null for the position itself
  const u16* terms;
  const float* gains;  // by position, for its terms; or null
  int adds;            // to what `out` holds
};

constexpr int kWarps = 4, kColumns = 64;
constexpr int kBatch = 2;  // products of 16 tokens whose loads are in flight

extern "C" __global__ void __launch_bounds__(32 * kWarps) factor_gradient(const __grid_constant__ Params p) {
  __shared__ __align__(16) float parts[kWarps][kRankStep][kColumns + 4];  // padded against bank conflicts
  follow_previous_kernel();
  const int lane = lane_id(), warp = threadIdx.x / 32, expert = blockIdx.y;
  const auto [first, count] = __ldcg(p.extents + expert);
  const int column = blockIdx.x * kColumns + 8 * (lane / 4);
  const u16* own_terms = p.terms + blockIdx.z * kRankStep + 2 * (lane / 4);

  float sums[8][4] = {};
  for (int start = 16 * kBatch * warp; start < count; start += 16 * kBatch * kWarps) {
    u32 rows[4 * kBatch];
    Pair terms[4 * kBatch];
    float gains[4 * kBatch];
    Bytes<16> tokens[4 * kBatch] = {};
#pragma unroll
    for (int i = 0; i < 4 * kBatch; ++i) {
      const int token = start + 4 * i + lane % 4, position = first + min(token, count - 1);
      rows[i] = p.sources ? __ldcg(p.sources + position) : position;
      gains[i] = p.gains ? __ldcg(p.gains + position) : 1.0f;
      terms[i] =
          token < count ? __ldcg(reinterpret_cast<const Pair*>(own_terms + i64(position) * p.out.padded_rank())) : 0;
    }
#pragma unroll
    for (int i = 0; i < 4 * kBatch; ++i) {
      if (start + 4 * i + lane % 4 < count && column < p.out.width)
        reinterpret_cast<uint4&>(tokens[i]) = __ldcg(reinterpret_cast<const uint4*>(p.x.row(rows[i]) + 2 * column));
    }
#pragma unroll
    for (int i = 0; i < 4 * kBatch && p.gains; ++i)
      terms[i] = H::to_pair(H::to_float(terms[i], 0) * gains[i], H::to_float(terms[i], 1) * gains[i]);
#pragma unroll
    for (int i = 0; i < 4 * kBatch; i += 4) {
      Pair fragment[4];
      transpose_pairs(fragment, terms[i], terms[i + 1]);
      transpose_pairs(fragment + 2, terms[i + 2], terms[i + 3]);
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        Pair low[2], high[2];
        transpose_pairs(low, tokens[i].words[word], tokens[i + 1].words[word]);
        transpose_pairs(high, tokens[i + 2].words[word], tokens[i + 3].words[word]);
        H::mma(sums[2 * word], fragment, low[0], high[0]);
        H::mma(sums[2 * word + 1], fragment, low[1], high[1]);
      }
    }
  }

#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int which = i / 2, j = i % 2 * 4;
    float* place = &parts[warp][2 * (lane / 4) + which / 2][8 * (2 * (lane % 4) + which % 2) + j];
    *reinterpret_cast<float4*>(place) = {sums[j][which], sums[j + 1][which], sums[j + 2][which], sums[j + 3][which]};
  }
  __syncthreads();  // every warp's part is written
  for (int index = threadIdx.x / 16; index < kRankStep; index += 2 * kWarps) {
    const int offset = threadIdx.x % 16 * 4, at = blockIdx.x * kColumns + offset, rank = blockIdx.z * kRankStep + index;
    if (rank >= p.out.rank || at >= p.out.width) return;
    float4* target = reinterpret_cast<float4*>(p.out.row(expert, rank) + at);
    const float4 before = p.adds ? __ldcg(target) : float4{};
    float totals[4] = {before.x, before.y, before.z, before.w};
#pragma unroll
    for (int i = 0; i < 4 * kWarps; ++i) totals[i % 4] += parts[i / 4][index][offset + i % 4];
    *target = {totals[0], totals[1], totals[2], totals[3]};
  }
}
