// Adds scale * (x a^T) b to the outputs of up to three products of the same tokens. See few.cuh.
// Grid (blocks of columns of all the outputs, blocks of 8 tokens). A thread takes two columns.
#include "low_rank/few.cuh"
#include "settings.cuh"

using namespace few_low_rank;
using Product = floats::Product<settings::Floats>;
using H = Product::H;

constexpr int kColumns = 2 * kThreads;

struct Part {
  const u16* a;  // [rank, K]
  const u16* b;  // [rank, width]
  Pair* output;
  int rank, width;
  int first_block;
};

struct Params {
  Part first, second, third;
  floats::Input x;
  float scale;
};

extern "C" __global__ void __maxnreg__(settings::kRegisters) add_low_rank(const __grid_constant__ Params p) {
  extern __shared__ __align__(16) u8 memory[];
  static_assert(sizeof(Terms<Product>) <= settings::kSharedBytes, "the launcher provides this much, and room for b");
  Terms<Product>& terms = *reinterpret_cast<Terms<Product>*>(memory);
  u16* b = reinterpret_cast<u16*>(&terms + 1);  // [rank][kColumns]
  const int block = blockIdx.x;
  const Part& part = block >= p.third.first_block ? p.third : block >= p.second.first_block ? p.second : p.first;
  const int own_block = block - part.first_block, column = own_block * kColumns + 2 * threadIdx.x;
  const int first_token = blockIdx.y * kMaxTokens, count = min(kMaxTokens, p.x.tokens - first_token);
  Pair* output = part.output + (i64(first_token) * part.width + column) / 2;
  if (p.x.early) release_next_kernel();
  prefetch_share(part.a, 2 * part.rank * p.x.columns, own_block, ceil_div(part.width, kColumns));
  if (!p.x.early) wait_for_previous_kernel();
  copy_columns(b, part.b, part.rank, part.width, own_block * kColumns, kColumns, part.width);

  Pair old = 0;
  terms.find(p.x, blockIdx.y, part.a, part.rank, true, [&] { old = column < part.width ? __ldcg(output) : 0; });
  for (int token = 0; token < count && column < part.width; ++token, output += part.width / 2) {
    const Pair next = token + 1 < count ? __ldcg(output + part.width / 2) : 0;
    const float2 sums = terms.times(token, reinterpret_cast<const Pair*>(b) + threadIdx.x, part.rank, kColumns / 2);
    *output = H::to_pair(fmaf(sums.x, p.scale, H::to_float(old, 0)), fmaf(sums.y, p.scale, H::to_float(old, 1)));
    old = next;
  }
}
