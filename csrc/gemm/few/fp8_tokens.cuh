// The few-token product on FP8 tokens. Each warp quantizes its own share of K, which costs less than a launch would.
//
// The codes lie after the rings, as [slot][group][token], each group followed by its scale.
#pragma once

#include "gemm/few/job.cuh"

namespace few {

template <typename C>
constexpr int kGroupBytes = C::kMaxTokens * C::kTokenBytes;

// Returns the first of this warp's groups.
template <typename C>
TM_DEVICE const u8* quantize_share(const Params& p, const Job<C>& job, int first_k_tile, int k_tiles, u8* rings) {
  const int first_group = threadIdx.z * ceil_div(p.weights.k_tiles, 2) + first_k_tile / 2;
  u8* groups = rings + blockDim.y * blockDim.z * C::kRingBytes + first_group * kGroupBytes<C>;
#pragma unroll 1
  for (int token = 0; token < job.count; ++token) {
    const u32 row = job.row_of_x(p, token);
#pragma unroll 1
    for (int first = 0; 2 * first < k_tiles; first += 4) {
      const int group = first + threadIdx.x / 8, chunk = threadIdx.x % 8;
      const bool exists = 2 * group < k_tiles;
      const u32 column = kTileK * first_k_tile + kTokenGroup * group + 16 * chunk;
      SixteenCodes own = p.raw.template read<typename C::F::H>(row, column, exists);
#pragma unroll
      for (int i = 0; C::kWidens && i < 4; ++i)  // so that each pair widens to neighbouring columns
        (&own.codes.x)[i] = __byte_perm((&own.codes.x)[i], 0, 0x3120);
      u8* line = groups + group * kGroupBytes<C> + token * C::kTokenBytes;
      if (exists) reinterpret_cast<uint4*>(line)[chunk] = own.codes;
      if (exists && chunk == 0) *reinterpret_cast<float*>(line + kTokenGroup) = own.scale;
    }
  }
  return groups;
}

template <typename C>
TM_DEVICE void multiply_tile_fp8(float (&sums)[4], const typename C::Lane& weights, const u32 (&tokens)[4],
                                 float2 token_scales) {
  constexpr int kGroupSteps = 4 / C::F::kTileGroups;  // of 16 columns
#pragma unroll
  for (int first = 0; first < 4; first += kGroupSteps) {
    float products[4] = {};
#pragma unroll
    for (int step = first; step < first + kGroupSteps; step += C::kWidens ? 1 : 2) {
      u32 fragment[4], pairs[2];
      if constexpr (C::kWidens) {
        weights.decode(fragment, step);
        e4m3_to_fp16(pairs, tokens[step]);
        Half<FloatType::float16>::mma(products, fragment, pairs[0], pairs[1]);
      } else {
        weights.decode(fragment, step / 2);
        mma_fp8(products, fragment, tokens[step], tokens[step + 1]);
      }
    }
    if constexpr (C::kWidens) add_group(sums, products, weights.groups.scales[first / kGroupSteps], token_scales);
    else add_group(sums, products, weights.scales[first / kGroupSteps], token_scales);
  }
}

// A stage takes one half of a group.
template <typename C>
TM_DEVICE void multiply_stage_fp8(Sums<C>& sums, const typename C::Lane (&weights)[C::kTiles], const u8* group,
                                  int half, int count) {
  static_assert(C::kTokenBlocks == 1, "the routed roles take at most eight tokens");
  const int lane = threadIdx.x;
  const auto line = [&](int token) { return group + min(token, count - 1) * C::kTokenBytes; };
  const auto scale_of = [&](int token) { return *reinterpret_cast<const float*>(line(token) + kTokenGroup); };
  const float2 token_scales = {scale_of(2 * (lane % 4)), scale_of(2 * (lane % 4) + 1)};
  u32 tokens[4];
  load_matrices(tokens, line(lane % 8) + kTileK * half + 16 * (lane / 8));
#pragma unroll
  for (int tile = 0; tile < C::kTiles; ++tile) multiply_tile_fp8<C>(sums[tile][0], weights[tile], tokens, token_scales);
}

}  // namespace few
