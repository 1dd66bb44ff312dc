// The RMS norm before a product, and the residual after it.
//
// A product does not wait for its tokens' norms. It multiplies x * weight, adds up the squares of x on the
// way, and scales its sums at the end. Only bfloat16 has the range for that.
#pragma once

#include "common/half.cuh"

struct Norm {
  const u16* weight;
  float eps, inverse_columns;

  TM_DEVICE float factor(float squares) const { return rsqrtf(fmaf(squares, inverse_columns, eps)); }
};

struct Residual {
  const u16* data;  // shaped as the output, or null
  float scale;      // of the product

  template <typename H>
  TM_DEVICE float add(float product, Pair residuals, int half) const {
    return fmaf(product, scale, H::to_float(residuals, half));
  }
};

// Multiplies 32 columns of eight tokens by the norm's weight.
template <typename H>
TM_DEVICE void weigh(Pair (&tokens)[4], const Pair (&gains)[4]) {
  static_assert(H::kBf16, "x * weight could overflow");
#pragma unroll
  for (int i = 0; i < 4; ++i) tokens[i] = H::mul(tokens[i], gains[i]);
}

// A warp's sums of squares for eight tokens: the diagonal of their product with themselves.
struct Squares {
  float products[4] = {};

  // Takes in 32 columns of the tokens.
  template <typename H>
  TM_DEVICE void add(const Pair (&tokens)[4]) {
#pragma unroll
    for (int i = 0; i < 4; i += 2) H::mma(products, {tokens[i], 0, tokens[i + 1], 0}, tokens[i], tokens[i + 1]);
  }

  TM_DEVICE void write(float* by_token) const {
    const int token = lane_id() / 4;
    if (lane_id() % 4 == token / 2) by_token[token] = token % 2 ? products[1] : products[0];
  }
};
