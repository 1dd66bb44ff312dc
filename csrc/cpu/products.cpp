// The quantized products on the CPU. Columns are in the order of slabs.h.
//
// A route's sums have one order, whatever the other routes and the number of threads.
#include <algorithm>

#include "blocks.h"
#include "integers.h"
#include "layers.h"

namespace {

constexpr i64 kPieceTokens = 512;  // at a time, which bounds the scratch

Routes rows_of(const Tensor& x, i64 start, const i64* experts, i64 count, i64 per_row) {
  const bool is_bfloat16 = x.type == Tensor::bfloat16;
  return {
      static_cast<const u8*>(x.data) + start * (is_bfloat16 ? 2 : 4), is_bfloat16, experts, nullptr, count, per_row};
}

void multiply_slab(Slab& slab, const float* __restrict__ x, float* out) {
  Floats sums[kLines][2] = {};
  slab.decode([&](i64 k_tile, int line, int half, int word, const Piece& piece, Floats offsets, Floats scales) {
    const auto token = [&](int code) { return load<Floats>(x + k_tile * kTileK + word + code * kLineWords); };
    const auto term = [&](int code) {
      return piece.times_place(half, code) * (token(code) / float(Piece::place_of(code)));
    };
    Floats sum = term(0);
    const Floats tokens = (token(0) + token(1)) + (token(2) + token(3));
    if constexpr (kIsInteger && !kHasMinima) sum += offsets * -tokens;
#pragma GCC unroll 3
    for (int code = 1; code < 4; ++code) sum += term(code);
    sums[line][half] += kHasMinima ? sum * scales + offsets * tokens : sum * scales;
  });
  for (int i = 0; i < kSlabRows; ++i) out[row_of(i / 2, i % 2)] = sum_lanes(sums[i / 2][i % 2]);
}

// out [routes, rows], with the gate's rows first. Routes take a slab in turn, so those of one expert find it in the
// cache.
void multiply_routes(const Matrix* matrix, const Routes* routes, float* out, i64 threads) {
  const i64 width = matrix->k_tiles * kTileK, count = routes->count, rows = matrix->rows;
  const Aligned<float> arranged(count * width);
  arrange_routes(*matrix, *routes, arranged.data(), threads);
  parallel_for(count * matrix->slabs, threads, [&](i64 item, i64) {
    const i64 route = item % count, index = item / count, expert = routes->expert(route);
    float sums[kSlabRows] = {};
    if (has(*matrix, expert)) {
      Slab slab(*matrix, expert, index);
      multiply_slab(slab, arranged.data() + route * width, sums);
    }
    place_rows(*matrix, sums, false, index * kSlabRows, kSlabRows, out + route * rows);
  });
}

// As `multiply_routes`, with errors that vanish in a result of this type.
void multiply_for(Tensor::Type result, const Matrix* matrix, const Routes* routes, float* out, i64 threads) {
  if constexpr (kTakesIntegers) {
    if (result == Tensor::bfloat16) {
      for (const i64 route : multiply_as_integers(*matrix, *routes, out, threads)) {
        Routes alone = *routes;
        alone.experts = routes->experts ? routes->experts + route : nullptr;
        alone.numbers = &route;
        alone.count = 1;
        multiply_routes(matrix, &alone, out + route * matrix->rows, threads);
      }
      return;
    }
  }
  multiply_routes(matrix, routes, out, threads);
}

void run_dense(const Matrix* matrix, const DenseCall* call, int threads) {
  const i64 rows = matrix->rows;
  const Aligned<float> scratch(std::min(call->tokens, kPieceTokens) * rows);
  float* const y = scratch.data();
  for (i64 first = 0; first < call->tokens; first += kPieceTokens) {
    const Routes routes =
        rows_of(call->x, first * matrix->columns, nullptr, std::min(kPieceTokens, call->tokens - first), 1);
    multiply_for(call->out.type, matrix, &routes, y, threads);
    parallel_for(routes.count, routes.count > 16 ? threads : 1, [&](i64 token, i64) {
      float* own = &y[token * rows];
      const i64 at = (first + token) * rows;
      call->bias.add_to(0, rows, own);
      if (call->residual.data) {
        for (i64 row = 0; row < rows; ++row) own[row] *= float(call->scale);
        call->residual.add_to(at, rows, own);
      }
      call->out.write(at, rows, own);
    });
  }
}

void run_experts(const Matrix* first, const Matrix* second, const ExpertsCall* call, int threads) {
  const std::vector<i64> owners = local_experts(*call, first->experts);
  const i64 top_k = call->top_k, width = second->columns, most = std::min(call->tokens, kPieceTokens) * top_k;
  const Aligned<float> scratch(most * (std::max(first->rows, second->rows) + width));
  float* const inner = scratch.data();
  float* const products = inner + most * width;
  for (i64 start = 0; start < call->tokens; start += kPieceTokens) {
    const i64 tokens = std::min(kPieceTokens, call->tokens - start), count = tokens * top_k;
    const i64* own = owners.data() + start * top_k;
    const Routes inputs = rows_of(call->x, start * first->columns, own, count, top_k);
    multiply_for(call->out.type, first, &inputs, products, threads);
    parallel_for(count, count > 16 ? threads : 1, [&](i64 i, i64) {
      if (own[i] >= 0)
        activate_route(*call, &products[i * first->rows], first->rows, start * top_k + i, own[i], &inner[i * width],
                       width);
    });
    const Routes activations = {inner, false, own, nullptr, count, 1};
    multiply_for(call->out.type, second, &activations, products, threads);
    parallel_for(tokens, tokens > 4 ? threads : 1, [&](i64 i, i64) {
      sum_routes(*call, &products[i * top_k * second->rows], owners.data(), start + i, second->rows);
    });
  }
}

}  // namespace

extern "C" {

Status multiply(const Matrix* matrix, const Routes* routes, float* out, i64 threads) {
  return status_of([&] { multiply_routes(matrix, routes, out, threads); });
}

Status multiply_for_bfloat16(const Matrix* matrix, const Routes* routes, float* out, i64 threads) {
  return status_of([&] { multiply_for(Tensor::bfloat16, matrix, routes, out, threads); });
}

// As `multiply`, for routes that are sorted by expert.
Status multiply_many(const Matrix* matrix, const Routes* routes, float* out, i64 in_bfloat16, i64 threads) {
#ifdef __AVX512F__
  if (in_bfloat16) return status_of([&] { multiply_in_blocks<u16>(*matrix, *routes, out, threads); });
#endif
  return status_of([&] { multiply_in_blocks<float>(*matrix, *routes, out, threads); });
}

Status dense(const Matrix* matrix, const DenseCall* call, int threads) {
  return status_of([&] { run_dense(matrix, call, threads); });
}

Status experts(const Matrix* first, const Matrix* second, const ExpertsCall* call, int threads) {
  return status_of([&] { run_experts(first, second, call, threads); });
}

// The three steps around a product by BLAS. They allocate nothing.

Status arrange(const Matrix* matrix, const Routes* routes, float* out, i64 threads) {
  arrange_routes(*matrix, *routes, out, threads);
  return kDone;
}

// y [count, width] holds the stored rows from `first` on of the routes `numbers`. They go to out [routes, rows].
Status place(const Matrix* matrix, const u8* y, i64 is_bfloat16, const i64* numbers, i64 count, i64 first, i64 width,
             float* out, i64 threads) {
  parallel_for(count, count > 16 ? threads : 1, [&](i64 i, i64) {
    place_rows(*matrix, y + i * width * (is_bfloat16 ? 2 : 4), is_bfloat16, first, width,
               out + numbers[i] * matrix->rows);
  });
  return kDone;
}

// Some slabs of an expert -> out [count * 128, row_stride], in float32 or bfloat16, with the rows as they are stored.
Status expand(const Matrix* matrix, i64 expert, i64 first, i64 count, void* out, i64 row_stride, i64 is_bfloat16,
              i64 threads) {
  parallel_for(count, threads, [&](i64 index, i64) {
    Slab slab(*matrix, expert, first + index);
    const i64 start = index * kSlabRows * row_stride;
#ifdef __AVX512F__
    if (is_bfloat16) expand_slab(slab, row_stride, static_cast<u16*>(out) + start);
#endif
    if (!is_bfloat16) expand_slab(slab, row_stride, static_cast<float*>(out) + start);
  });
  return kDone;
}
}
