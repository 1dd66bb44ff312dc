// What a decoder layer needs around its products, for a few tokens.
#include "attention.h"
#include "float_product.h"
#include "router.h"

extern "C" {

void rms_norm(const NormCall* call, int) {
  for (i64 token = 0; token < call->tokens; ++token) normalize_token(*call, token);
}

void float_product(const FloatsCall* call, int threads) { multiply_floats(*call, threads); }

void route(const RouterCall* call, int) {
  for (i64 token = 0; token < call->tokens; ++token) route_token(*call, token);
}

void decode_attention(const AttentionCall* call, int threads) {
#pragma omp parallel for num_threads(threads) schedule(static, 1)
  for (i64 i = 0; i < call->requests * call->key_heads; ++i) {
    const HeadGroup group(*call, i / call->key_heads, i % call->key_heads);
    group.store_new_tokens();
    group.attend();
  }
}
}
