// Low-rank terms on the experts' products. Expert e adds b[e]^T a[e] to its matrix, and that product is never formed:
//
//   terms  = scale * x a^T         factor_products.cu
//   y     += terms b               in the grouped product's epilogue
//   of b   = terms^T (of y)        factor_products.cu
//
// The backward pass is the same three with a and b exchanged, and reads the gradient of y once for two of them. Terms
// are by position, and padded with zeros to a multiple of kRankStep.
#pragma once

#include "common/half.cuh"

constexpr int kRankStep = 16;

// [experts, rank, width], with contiguous rows of a multiple of 8.
template <typename T>
struct Factor {
  T* data;
  i64 expert_stride, rank_stride;
  int rank, width;

  TM_DEVICE T* row(int expert, int index) const { return data + expert * expert_stride + index * rank_stride; }

  TM_DEVICE int padded_rank() const { return ceil_div(rank, kRankStep) * kRankStep; }
};
