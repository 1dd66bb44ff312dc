// What the two kernels of `screened_linear` share. docs/layers.md has the method.
//
// The rows are dealt out to kGroups groups in turn. `bound_groups` finds a number that each group's best result
// reaches. So a token's k-th best result reaches the k-th largest of those, and `refine_best` computes every row that
// may reach it too.
#pragma once

#include "gemm/floats/product.cuh"

constexpr int kGroups = 256;

struct Bounds {  // of one token
  float reached[kGroups];
  float length;  // at least that of the normalized token
};

struct Estimates {
  const u16* data;  // the sketch's product
  int row_stride;
  int valid_rows;

  template <typename H>
  TM_DEVICE float at(int token, int row) const {
    return H::to_float(bits(token, row), 0);
  }

  TM_DEVICE u16 bits(int token, int row) const { return __ldcg(data + i64(token) * row_stride + row); }
};
