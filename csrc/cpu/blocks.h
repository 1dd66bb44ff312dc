// Many routes times slabs that are expanded to floats or bfloat16s. A vector runs along the columns of both.
#pragma once

#include <vector>

#include "routes.h"
#include "scratch.h"

namespace {

constexpr int kBlockRows = 4, kBlockRoutes = kLanes == 16 ? 6 : 3;  // their sums fill the registers
constexpr i64 kRunRoutes = 48;                                      // stay in L2 while the slab's rows pass
constexpr i64 kTaskRoutes = 8 * kRunRoutes;                         // share one expansion of a slab

template <typename Element>
void expand_slab(Slab& slab, i64 row_stride, Element* __restrict__ out) {
  slab.decode([&](i64 k_tile, int line, int half, int word, const Piece& piece, Floats offsets, Floats scales) {
    Element* own = out + row_of(line, half) * row_stride + k_tile * kTileK + word;
#pragma GCC unroll 4
    for (int code = 0; code < 4; ++code) {
      const Floats values = piece.values(half, code);
      const Floats weights = kHasMinima ? values * scales + offsets : (kIsInteger ? values - offsets : values) * scales;
      store_floats(own + code * kLineWords, weights);
    }
  });
}

// kBlockRows rows times kBlockRoutes routes. Those from `count` on repeat the last.
template <typename Element>
TM_INLINE void multiply_block(const Element* rows, i64 row_stride, const Element* x, i64 width, i64 count,
                              float (*out)[kSlabRows], int first_row) {
  Floats sums[kBlockRoutes][kBlockRows] = {};
  for (i64 column = 0; column < width; column += sizeof(Floats) / sizeof(Element)) {
    Floats tokens[kBlockRoutes];
#pragma GCC unroll 6
    for (int route = 0; route < kBlockRoutes; ++route)
      tokens[route] = load<Floats>(x + std::min<i64>(route, count - 1) * width + column);
#pragma GCC unroll 4
    for (int row = 0; row < kBlockRows; ++row) {
      const Floats weights = load<Floats>(rows + (first_row + row) * row_stride + column);
#pragma GCC unroll 6
      for (int route = 0; route < kBlockRoutes; ++route)
        sums[route][row] = add_products<Element>(sums[route][row], weights, tokens[route]);
    }
  }
#pragma GCC unroll 6
  for (int route = 0; route < kBlockRoutes; ++route) store(out[route] + first_row, sum_lanes_of_each(sums[route]));
}

// x: [count, width], for up to kRunRoutes.
template <typename Element>
void multiply_run(const Element* rows, i64 row_stride, const Element* x, i64 width, i64 count,
                  float (&out)[kRunRoutes][kSlabRows]) {
  for (int row = 0; row < kSlabRows; row += kBlockRows) {
    for (i64 route = 0; route < count; route += kBlockRoutes)
      multiply_block(rows, row_stride, x + route * width, width, count - route, out + route, row);
  }
}

// Where each task's routes start, and the last one's end.
std::vector<i64> task_starts(const Routes& routes) {
  std::vector<i64> starts = {0};
  for (i64 route = 1; route <= routes.count; ++route) {
    const bool is_new_expert = route == routes.count || routes.expert(route) != routes.expert(route - 1);
    if (is_new_expert || route - starts.back() == kTaskRoutes) starts.push_back(route);
  }
  return starts;
}

template <typename Element>
void multiply_in_blocks(const Matrix& matrix, const Routes& routes, float* out, i64 threads) {
  const i64 width = matrix.k_tiles * kTileK;
  const i64 row_stride = width + 64 / sizeof(Element);  // at a power of two, the rows would share their places in L1
  const Aligned<Element> arranged(routes.count * width);
  arrange_routes(matrix, routes, arranged.data(), threads);
  const std::vector<i64> starts = task_starts(routes);
  const Aligned<Element> scratch(threads * kSlabRows * row_stride);
  const auto multiply_item = [&](i64 item, i64 thread) {
    const i64 task = item / matrix.slabs, index = item % matrix.slabs, expert = routes.expert(starts[task]);
    Element* expanded = scratch.data() + thread * kSlabRows * row_stride;
    float sums[kRunRoutes][kSlabRows] = {};
    if (has(matrix, expert)) {
      Slab slab(matrix, expert, index);
      expand_slab(slab, row_stride, expanded);
    }
    for (i64 first = starts[task]; first < starts[task + 1]; first += kRunRoutes) {
      const i64 count = std::min(kRunRoutes, starts[task + 1] - first);
      if (has(matrix, expert)) multiply_run(expanded, row_stride, arranged.data() + first * width, width, count, sums);
      for (i64 i = 0; i < count; ++i)
        place_rows(matrix, sums[i], false, index * kSlabRows, kSlabRows, out + routes.numbers[first + i] * matrix.rows);
    }
  };
  parallel_for(i64(starts.size() - 1) * matrix.slabs, threads, multiply_item);
}

}  // namespace
