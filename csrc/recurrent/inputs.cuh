// What the kernels of `gated_recurrence` read.
#pragma once

#include "recurrent/runs.cuh"

struct Tokens {
  const u16* data;  // [tokens, heads, width], with contiguous tokens
  i64 stride;
};

struct Floats {
  const void* data;
  FloatType type;

  TM_DEVICE float operator[](int index) const { return load_float(data, index, type); }
};

constexpr float kNormEps = 1e-6f;  // under the root of a query's or key's length

TM_DEVICE float softplus(float value) { return value > 20.0f ? value : log1pf(__expf(value)); }
