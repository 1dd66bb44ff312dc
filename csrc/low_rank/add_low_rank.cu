// Adds scale * (x a^T) b to the outputs of up to three products of the same tokens. See few.cuh.
// Grid (blocks of columns of all the outputs, blocks of 8 tokens). A thread takes two columns of every other token.
#include "low_rank/terms.cuh"
#include "settings.cuh"

using namespace few_low_rank;
using H = Half<settings::kDtype>;
using OwnTerms = Terms<H, settings::kNormed>;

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
  int span;
  float scale;
};

extern "C" __global__ void __maxnreg__(settings::kRegisters) add_low_rank(const __grid_constant__ Params p) {
  extern __shared__ __align__(16) u8 memory[];
  static_assert(sizeof(OwnTerms) <= settings::kSharedBytes, "the launcher provides this much, then b and the stage");
  OwnTerms& terms = *reinterpret_cast<OwnTerms*>(memory);
  u16* b = reinterpret_cast<u16*>(&terms + 1);
  const int block = blockIdx.x;
  const Part& part = block >= p.third.first_block ? p.third : block >= p.second.first_block ? p.second : p.first;
  const int own_block = block - part.first_block;
  const int pair = threadIdx.x % (kColumns / 2), column = own_block * kColumns + 2 * pair;
  const int first_token = blockIdx.y * kMaxTokens;
  floats::Input x = p.x;
  x.data += first_token * x.row_stride;
  x.tokens = min(kMaxTokens, x.tokens - first_token);
  int token = column < part.width ? threadIdx.x / (kColumns / 2) : kMaxTokens;
  Pair* output = part.output + (i64(first_token + token) * part.width + column) / 2;

  if (x.early) release_next_kernel();
  prefetch_share(part.a, 2 * part.rank * x.columns, own_block, ceil_div(part.width, kColumns));
  if (!x.early) follow_previous_kernel();
  copy_rows(b, kColumns, part.b, part.width, part.rank, own_block * kColumns, kColumns, part.width);
  Pair old = 0;
  terms.find(x, part.a, part.rank, {b + part.rank * kColumns, p.span}, [&] {
    wait_for_previous_kernel();
    if (token < x.tokens) old = __ldcg(output);
  });

  for (; token < x.tokens; token += 2, output += part.width) {
    const Pair next = token + 2 < x.tokens ? __ldcg(output + part.width) : 0;
    const float2 sums = expand<H>(terms.values[token], reinterpret_cast<const Pair*>(b) + pair, part.rank);
    *output = H::to_pair(fmaf(sums.x, p.scale, H::to_float(old, 0)), fmaf(sums.y, p.scale, H::to_float(old, 1)));
    old = next;
  }
}
