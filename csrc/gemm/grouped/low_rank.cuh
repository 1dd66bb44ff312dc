// LoRA in the grouped product. After its weights, an item has a stage for each kRankStep of the rank, with the terms in
// the tokens' place and the factor, [slab][rank][128], in that of the codes. See low_rank/factor.cuh.
#pragma once

#include "gemm/grouped/store.cuh"

namespace grouped {

template <typename C>
TM_DEVICE u16* staged_factor(StageWeights<C>& stage, int slab, int rank) {
  return reinterpret_cast<u16*>(stage.codes[slab]) + rank * kSlabRows;
}

// `thread` is one of the team's producers.
template <typename C>
TM_DEVICE void copy_factor(StageWeights<C>& stage, const Params& p, const Item& item, int first_rank, int thread) {
  constexpr int kRowChunks = kSlabRows / 8;
#pragma unroll 1
  for (int i = thread; i < C::kSlabs * kRankStep * kRowChunks; i += C::kProducers) {
    const int offset = i % kRowChunks * 8, rank = i / kRowChunks % kRankStep, slab = i / (kRowChunks * kRankStep);
    const int row = (item.slab + slab) * kSlabRows + offset;
    copy_16_or_zero(staged_factor(stage, slab, rank) + offset, p.factor.row(item.expert, first_rank + rank) + row,
                    first_rank + rank >= p.factor.rank || row >= p.factor.width);
  }
}

// Only the first two chunks of each line are multiplied.
template <typename C>
TM_DEVICE void copy_terms(StageTokens<C>& stage, const Params& p, const Item& item, int first_rank, int thread) {
#pragma unroll 1
  for (int token = thread / 2; token < C::kMaxTokens; token += C::kProducers / 2) {
    const u16* source = p.terms + i64(item.first + token) * p.factor.padded_rank() + first_rank + thread % 2 * 8;
    copy_16_or_zero(&stage.chunks[0][token][thread % 2 ^ token % 8], source, token >= item.count || !p.factor.rank);
  }
}

template <typename C, int kTokens>
TM_DEVICE void add_low_rank(const Consumer<C>& consumer, Sums<kTokens>& sums) {
  const u16* first = staged_factor(consumer.stage(), consumer.slab, 2 * (lane_id() % 4));
  const int row = first_row_in_item(consumer) % kSlabRows;
  Pair fragments[2][4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const Pair* pairs = reinterpret_cast<const Pair*>(first + i % 2 * 8 * kSlabRows + row + i / 2 * kPairDistance<C>);
    transpose_pairs(fragments[i / 2] + i % 2 * 2, pairs[0], pairs[kSlabRows / 2]);
  }
  if constexpr (C::kUsesWgmma) {
    pin(fragments[0]), pin(fragments[1]), pin(sums[0]), pin(sums[1]);
    wgmma_fence();
#pragma unroll
    for (int which = 0; which < 2; ++which)
      wgmma<C::kOperand, kTokens>(sums[which], fragments[which], describe_tokens(&consumer.tokens()), true);
    wgmma_commit();
    wgmma_wait<0>();
    pin(sums[0]), pin(sums[1]);
  } else {
#pragma unroll
    for (int block = 0; block < kTokens / 8; ++block) {
      u32 terms[4];
      consumer.load_tokens(terms, 0, block, 0);
#pragma unroll
      for (int which = 0; which < 2; ++which)
        C::F::H::mma(sums[which] + 4 * block, fragments[which], terms[0], terms[1]);
    }
  }
}

}  // namespace grouped
