// The norm, the router's product and the choice of experts, for a handful of tokens. Grid (cluster, blocks of 8
// tokens).
//
// A cluster's blocks share out the tiles of 16 experts, and send their logits to the first block. There a
// warp takes each token. Meanwhile the other blocks write the normalized tokens.
#include "common/cluster.cuh"
#include "gemm/floats/product.cuh"
#include "routing/choose_narrow.cuh"
#include "settings.cuh"

using Product = floats::Product<settings::Floats, settings::kSteps, true>;
using H = Product::H;
using S = settings::Rule;

constexpr int kCluster = settings::kBlocks;
constexpr int kTokens = settings::Floats::kMaxTokens;
constexpr Rule kRule = {S::kExperts, S::kTopK, S::kSigmoid, S::kRenormalize, S::kGroups, S::kKeptGroups};

struct Params {
  floats::Matrix matrix;
  floats::Input x;
  const void* correction_bias;  // or null
  uint4* normalized;
  void* logits;
  Choices choices;
  FloatType correction_type, logits_type;
};

struct Shared {
  Product::Shared product;
  float logits[kTokens][S::kExperts];
  float corrections[S::kExperts];
  u32 scratch[kTokens][kRule.warp_words()];
  Barrier arrived;
};

// Stores a logit, and returns it as it was rounded.
TM_DEVICE float store_logit(const Params& p, i64 place, float logit) {
  if (p.logits_type == FloatType::float32) return static_cast<float*>(p.logits)[place] = logit;
  return H::to_float(static_cast<u16*>(p.logits)[place] = H::to_pair(logit, 0.0f), 0);
}

TM_DEVICE void write_normalized(const Params& p, const Product& product) {
  const int chunks = p.x.columns / 8;
  for (int token = kCluster - 1 - blockIdx.x; token < product.count; token += kCluster) {
    const float factor = product.norm_factor(token);
    for (int chunk = threadIdx.x; chunk < chunks; chunk += blockDim.x) {
      const Eight<H> values(__ldca(reinterpret_cast<const uint4*>(product.token_row(token)) + chunk));
      const uint4 gains = __ldca(reinterpret_cast<const uint4*>(p.x.norm.weight) + chunk);
      p.normalized[i64(product.first_token + token) * chunks + chunk] = values.scaled(factor, gains);
    }
  }
}

TM_DEVICE void load_corrections(const Params& p, Shared& shared) {
  for (int expert = threadIdx.x; S::kSigmoid && blockIdx.x == 0 && expert < S::kExperts; expert += blockDim.x)
    shared.corrections[expert] = load_float(p.correction_bias, expert, p.correction_type);
}

// Asks L2 for the block's tiles, while the previous kernel runs.
TM_DEVICE void prefetch_tiles(const Params& p) {
  const int row_bytes = p.x.columns * Product::kElementBytes;
#pragma unroll 1
  for (int row = floats::kRows * blockIdx.x; row < S::kExperts; row += floats::kRows * kCluster) {
    const int bytes = min(floats::kRows, S::kExperts - row) * row_bytes;
#pragma unroll 1
    for (int offset = 128 * threadIdx.x; offset < bytes; offset += 128 * blockDim.x)
      prefetch_line(p.matrix.data + i64(row) * row_bytes + offset);
  }
}

extern "C" __global__ void __maxnreg__(settings::kRegisters) fused_router(const __grid_constant__ Params p) {
  extern __shared__ __align__(16) u8 memory[];
  static_assert(sizeof(Shared) <= settings::kSharedBytes, "the launcher provides this much");
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  Product product(p.x, shared.product, blockIdx.y);
  prefetch_tiles(p);
  if constexpr (kCluster > 1) {
    if (threadIdx.x + blockIdx.x == 0) shared.arrived.init(1);
    enter_cluster();
  }
  if (p.x.early) load_corrections(p, shared);

  for (int tile = blockIdx.x; floats::kRows * tile < S::kExperts; tile += kCluster) {
    const bool is_first = tile == blockIdx.x;
    product.begin(p.matrix, tile, is_first);
    if (is_first && !p.x.early) load_corrections(p, shared);
    if (!is_first) __syncthreads();  // the last tile's sums have been read
    product.multiply();
    if constexpr (kCluster > 1) {
      if (is_first) wait_for_cluster();
      if (threadIdx.x + tile == 0) shared.arrived.arrive_expecting(4 * S::kExperts * product.count);
    }
    product.each_value([&](int token, float logit) {
      const int expert = floats::kRows * tile + threadIdx.x % floats::kRows;
      if (expert >= S::kExperts) return;
      logit = store_logit(p, i64(product.first_token + token) * S::kExperts + expert, logit);
      if constexpr (kCluster > 1)
        send_to_first_block(&shared.logits[token][expert], __float_as_uint(logit), shared.arrived);
      else shared.logits[token][expert] = logit;
    });
  }
  if (Product::kNormed) write_normalized(p, product);
  if (blockIdx.x) return;

  if constexpr (kCluster > 1) shared.arrived.wait(0);
  else __syncthreads();  // all logits are written
  constexpr Rule rule = kRule;
  for (int token = threadIdx.x / 32; token < product.count; token += blockDim.x / 32) {
    if (is_usual(rule) && p.logits_type != FloatType::float32) {
      choose_from_narrow_logits<is_usual(rule) ? S::kExperts : 1, S::kTopK>(p.choices, product.first_token + token,
                                                                            shared.logits[token]);
      continue;
    }
    choose_experts(rule, p.choices, product.first_token + token, shared.scratch[token], [&](int expert) {
      return float2{shared.logits[token][expert], S::kSigmoid ? shared.corrections[expert] : 0.0f};
    });
  }
}
