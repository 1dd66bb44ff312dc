// A product's rows: from x into the column order of slabs.h, and from the stored rows to the result.
#pragma once

#include <algorithm>

#include "parallel.h"
#include "slabs.h"

TM_INLINE float float_at(const void* data, bool is_bfloat16, i64 index) {
  return is_bfloat16 ? float_of(static_cast<const u16*>(data)[index]) : static_cast<const float*>(data)[index];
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

bool has(const Matrix& matrix, i64 expert) { return expert >= 0 && expert < matrix.experts; }

// The route's values for the 64 stored columns from `first` on.
TM_INLINE void read_tile(const Matrix& matrix, const Routes routes, i64 route, i64 first, float* __restrict__ tile) {
  const u8* order = matrix.data + routes.expert(route) * matrix.expert_bytes + matrix.order;
  const i64 start = (routes.numbers ? routes.numbers[route] : route) / routes.per_row * matrix.columns;
  if (!matrix.order && first + kTileK <= matrix.columns) {
    for (int i = 0; i < kTileK; ++i) tile[i] = routes.value(start + first + i);
    return;
  }
  for (i64 i = 0, column = first; i < kTileK; ++i, ++column) {
    const i64 source = matrix.order && column < matrix.stored_columns ? load<u16>(order + 2 * column) : column;
    tile[i] = column < matrix.stored_columns && source < matrix.columns ? routes.value(start + source) : 0.0f;
  }
}

template <typename Element>
void arrange_route(const Matrix& matrix, const Routes routes, i64 route, Element* __restrict__ out) {
  if (!has(matrix, routes.expert(route))) return;
  for (i64 first = 0; first < matrix.k_tiles * kTileK; first += kTileK) {
    float tile[kTileK];
    read_tile(matrix, routes, route, first, tile);
    float arranged[kTileK];
#pragma GCC unroll 64
    for (int place = 0; place < kTileK; ++place) arranged[place] = tile[column_of(place)];
    for (int place = 0; place < kTileK; place += kLanes) store_floats(out + first + place, floats_at(arranged + place));
  }
}

// The routes' rows, to out [routes, k_tiles * 64].
template <typename Element>
void arrange_routes(const Matrix& matrix, const Routes& routes, Element* out, i64 threads) {
  parallel_for(routes.count, routes.count > 16 ? threads : 1,
               [&](i64 route, i64) { arrange_route(matrix, routes, route, out + route * matrix.k_tiles * kTileK); });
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

}  // namespace
