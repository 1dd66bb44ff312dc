// The quantized products on the CPU. Columns are in the order of slabs.h.
//
// A route's sums have one order, whatever the other routes and the number of threads.
#include <algorithm>
#include <memory>

#include "layers.h"

TM_INLINE float float_at(const void* data, bool is_bfloat16, i64 index) {
  if (!is_bfloat16) return static_cast<const float*>(data)[index];
  const u32 bits = u32(static_cast<const u16*>(data)[index]) << 16;
  return load<float>(&bits);
}

// As `_Routes` in _cpu/native.py.
struct Routes {
  const void* x;  // [.., columns]
  i64 is_bfloat16;
  const i64* experts;  // null for a dense product. A route to none of the matrix's is skipped
  const i64* numbers;  // null, or the routes to take. `experts` is then in their order
  i64 count, per_row;

  i64 expert(i64 route) const { return experts ? experts[route] : 0; }

  float value(i64 index) const { return float_at(x, is_bfloat16, index); }
};

namespace {

constexpr i64 kPieceTokens = 256;  // at a time, which bounds the scratch

Routes rows_of(const Tensor& x, i64 start, const i64* experts, i64 count, i64 per_row) {
  const bool is_bfloat16 = x.type == Tensor::bfloat16;
  return {
      static_cast<const u8*>(x.data) + start * (is_bfloat16 ? 2 : 4), is_bfloat16, experts, nullptr, count, per_row};
}

bool has(const Matrix& matrix, i64 expert) { return expert >= 0 && expert < matrix.experts; }

void arrange_route(const Matrix& matrix, const Routes routes, i64 route, float* __restrict__ out) {
  if (!has(matrix, routes.expert(route))) return;
  const u8* order = matrix.data + routes.expert(route) * matrix.expert_bytes + matrix.order;
  const i64 start = (routes.numbers ? routes.numbers[route] : route) / routes.per_row * matrix.columns;
  for (i64 first = 0; first < matrix.k_tiles * kTileK; first += kTileK) {
    float tile[kTileK];
    if (!matrix.order && first + kTileK <= matrix.columns) {
      for (int i = 0; i < kTileK; ++i) tile[i] = routes.value(start + first + i);
    } else {
      for (i64 i = 0, column = first; i < kTileK; ++i, ++column) {
        const i64 source = matrix.order && column < matrix.stored_columns ? load<u16>(order + 2 * column) : column;
        tile[i] = column < matrix.stored_columns && source < matrix.columns ? routes.value(start + source) : 0.0f;
      }
    }
#pragma GCC unroll 64
    for (int place = 0; place < kTileK; ++place) out[first + place] = tile[column_of(place)];
  }
}

// Up to `count` values of a route from the stored row `first` on, to its `out`, which has the gate's rows first.
TM_INLINE void place_rows(const Matrix& matrix, const void* values, bool is_bfloat16, i64 first, i64 count,
                          float* __restrict__ out) {
  count = std::min(count, matrix.rows - first);
  if (!matrix.is_gated) {
    for (i64 i = 0; i < count; ++i) out[first + i] = float_at(values, is_bfloat16, i);
    return;
  }
  for (i64 half = 0; half < 2; ++half) {
    float* own = out + half * (matrix.rows / 2) + first / 2;
    for (i64 i = 0; i < count / 2; ++i) own[i] = float_at(values, is_bfloat16, 2 * i + half);
  }
}

void multiply_slab(Slab& slab, const float* __restrict__ x, float* out) {
  Floats sums[kLines][2] = {};
  slab.decode([&](i64 k_tile, int line, int half, int word, const Floats(&values)[4], Floats scales) {
    const float* own = x + k_tile * kTileK + word;
    Floats sum = values[0] * load<Floats>(own);
#pragma GCC unroll 3
    for (int code = 1; code < 4; ++code) sum += values[code] * load<Floats>(own + code * kLineWords);
    sums[line][half] += sum * scales;
  });
  for (int i = 0; i < kSlabRows; ++i) out[row_of(i / 2, i % 2)] = sum_lanes(sums[i / 2][i % 2]);
}

template <typename Element>
void expand_slab(Slab& slab, i64 row_stride, Element* __restrict__ out) {
  slab.decode([&](i64 k_tile, int line, int half, int word, const Floats(&values)[4], Floats scales) {
    Element* own = out + row_of(line, half) * row_stride + k_tile * kTileK + word;
#pragma GCC unroll 4
    for (int code = 0; code < 4; ++code) {
      if constexpr (sizeof(Element) == 2) store(own + code * kLineWords, to_bfloat16(values[code] * scales));
      else store(own + code * kLineWords, values[code] * scales);
    }
  });
}

}  // namespace

extern "C" {

// The routes' rows, to out [routes, k_tiles * 64].
void arrange(const Matrix* matrix, const Routes* routes, float* out, i64 threads) {
#pragma omp parallel for num_threads(threads) if (routes->count > 16)
  for (i64 route = 0; route < routes->count; ++route)
    arrange_route(*matrix, *routes, route, out + route * matrix->k_tiles * kTileK);
}

// out [routes, rows], with the gate's rows first. Routes take a slab in turn, so those of one expert find it in the
// cache.
void multiply(const Matrix* matrix, const Routes* routes, float* out, i64 threads) {
  const i64 width = matrix->k_tiles * kTileK, count = routes->count, rows = matrix->rows;
  const std::unique_ptr<Floats[]> memory(new Floats[count * width / kLanes]);
  float* arranged = reinterpret_cast<float*>(memory.get());
  arrange(matrix, routes, arranged, threads);
#pragma omp parallel for num_threads(threads) schedule(static)
  for (i64 item = 0; item < count * matrix->slabs; ++item) {
    const i64 route = item % count, index = item / count, expert = routes->expert(route);
    float sums[kSlabRows] = {};
    if (has(*matrix, expert)) {
      Slab slab(*matrix, expert, index);
      multiply_slab(slab, arranged + route * width, sums);
    }
    place_rows(*matrix, sums, false, index * kSlabRows, kSlabRows, out + route * rows);
  }
}

void dense(const Matrix* matrix, const DenseCall* call, int threads) {
  const i64 rows = matrix->rows;
  const std::unique_ptr<float[]> y(new float[std::min(call->tokens, kPieceTokens) * rows]);
  for (i64 first = 0; first < call->tokens; first += kPieceTokens) {
    const Routes routes =
        rows_of(call->x, first * matrix->columns, nullptr, std::min(kPieceTokens, call->tokens - first), 1);
    multiply(matrix, &routes, y.get(), threads);
    for (i64 token = 0; token < routes.count; ++token) {
      for (i64 row = 0, at = (first + token) * rows; row < rows; ++row, ++at) {
        const float value = y[token * rows + row] + call->bias.or_zero(row);
        call->out.set(at, call->residual.data ? call->residual[at] + float(call->scale) * value : value);
      }
    }
  }
}

void experts(const Matrix* first, const Matrix* second, const ExpertsCall* call, int threads) {
  const std::vector<i64> owners = local_experts(*call, first->experts);
  const i64 top_k = call->top_k, width = second->columns, most = std::min(call->tokens, kPieceTokens) * top_k;
  const std::unique_ptr<float[]> products(new float[most * std::max(first->rows, second->rows)]);
  const std::unique_ptr<float[]> inner(new float[most * width]);
  for (i64 start = 0; start < call->tokens; start += kPieceTokens) {
    const i64 tokens = std::min(kPieceTokens, call->tokens - start), count = tokens * top_k;
    const i64* own = owners.data() + start * top_k;
    const Routes inputs = rows_of(call->x, start * first->columns, own, count, top_k);
    multiply(first, &inputs, products.get(), threads);
#pragma omp parallel for num_threads(threads)
    for (i64 i = 0; i < count; ++i) {
      if (own[i] >= 0)
        activate_route(*call, &products[i * first->rows], first->rows, start * top_k + i, own[i], &inner[i * width],
                       width);
    }
    const Routes activations = {inner.get(), false, own, nullptr, count, 1};
    multiply(second, &activations, products.get(), threads);
    for (i64 i = 0; i < tokens; ++i)
      sum_routes(*call, &products[i * top_k * second->rows], owners.data(), start + i, second->rows);
  }
}

// y [count, width] holds the stored rows from `first` on of the routes `numbers`. They go to out [routes, rows].
void place(const Matrix* matrix, const u8* y, i64 is_bfloat16, const i64* numbers, i64 count, i64 first, i64 width,
           float* out, i64 threads) {
#pragma omp parallel for num_threads(threads) if (count > 16)
  for (i64 i = 0; i < count; ++i)
    place_rows(*matrix, y + i * width * (is_bfloat16 ? 2 : 4), is_bfloat16, first, width,
               out + numbers[i] * matrix->rows);
}

// Some slabs of an expert -> out [count * 128, row_stride], in float32 or bfloat16, with the rows as they are stored.
void expand(const Matrix* matrix, i64 expert, i64 first, i64 count, void* out, i64 row_stride, i64 is_bfloat16,
            i64 threads) {
#pragma omp parallel for num_threads(threads) schedule(static)
  for (i64 index = 0; index < count; ++index) {
    Slab slab(*matrix, expert, first + index);
    const i64 start = index * kSlabRows * row_stride;
    if (is_bfloat16) expand_slab(slab, row_stride, static_cast<u16*>(out) + start);
    else expand_slab(slab, row_stride, static_cast<float*>(out) + start);
  }
}
}
