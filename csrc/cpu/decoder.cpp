// What a decoder layer needs around its products, for a few tokens.
#include "attention.h"
#include "checksum.h"
#include "float_product.h"
#include "router.h"
#include "screening.h"
#include "sequence.h"
#include "verify.h"

extern "C" {

Status rms_norm(const NormCall* call, int) {
  return status_of([&] {
    for (i64 token = 0; token < call->tokens; ++token) normalize_token(*call, token);
  });
}

Status gated_norm(const GatedNormCall* call, int) {
  return status_of([&] { normalize_with_gate(*call); });
}

Status float_product(const FloatsCall* call, int threads) {
  return status_of([&] { multiply_floats(*call, {nullptr, call->rows}, threads); });
}

Status refine_best(const RefineCall* call, int threads) {
  return status_of([&] { Refinement(*call, threads).run(); });
}

Status route(const RouterCall* call, int) {
  return status_of([&] {
    for (i64 token = 0; token < call->tokens; ++token) route_token(*call, token);
  });
}

Status decode_attention(const AttentionCall* call, int threads) {
  const auto attend = [&](i64 i, i64) { HeadGroup(*call, i / call->key_heads, i % call->key_heads).run(); };
  return status_of([&] { parallel_for(call->requests * call->key_heads, threads, attend); });
}

Status verify_greedy(const GreedyCall* call, int threads) {
  return status_of([&] { parallel_for(call->requests, threads, [&](i64 i, i64) { verify_request(*call, i); }); });
}

Status commit_tokens(const CommitCall* call, int) {
  for (i64 request = 0; request < call->requests; ++request) commit_request(*call, request);
  return kDone;
}

Status checksum(const ChecksumCall* call, int threads) {
  return status_of([&] { call->out.set_integer(0, sum_hashes(*call, threads)); });
}

Status run_sequence(const Recorded* calls, int count, int threads) {
  for (int i = 0; i < count; ++i) {
    if (const Status status = calls[i].run(threads)) return status;
  }
  return kDone;
}
}
