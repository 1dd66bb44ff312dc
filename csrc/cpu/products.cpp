// The quantized products on the CPU. Rows are in their stored order, and columns in that of slabs.h.
//
// A route's sums have one order, whatever the other routes and the number of threads.
#include "slabs.h"

namespace {

void arrange_row(const Matrix& matrix, i64 expert, const float* x, float* out) {
  const u8* order = matrix.data + expert * matrix.expert_bytes + matrix.order;
  for (i64 first = 0; first < matrix.k_tiles * kTileK; first += kTileK) {
    float gathered[kTileK];
    const float* tile = x + first;
    if (matrix.order || first + kTileK > matrix.columns) {
      for (i64 i = 0, column = first; i < kTileK; ++i, ++column) {
        const i64 source = matrix.order && column < matrix.stored_columns ? load<u16>(order + 2 * column) : column;
        gathered[i] = column < matrix.stored_columns && source < matrix.columns ? x[source] : 0.0f;
      }
      tile = gathered;
    }
#pragma GCC unroll 64
    for (int place = 0; place < kTileK; ++place) out[first + place] = tile[column_of(place)];
  }
}

void multiply_slab(Slab& slab, const float* __restrict__ x, float* out) {
  Floats sums[kLines][2] = {};
  slab.decode([&](i64 k_tile, int line, int half, int word, const Floats (&values)[4], Floats scales) {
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
  slab.decode([&](i64 k_tile, int line, int half, int word, const Floats (&values)[4], Floats scales) {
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

// x [.., columns] -> out [routes, k_tiles * 64]. Route r takes row sources[r], for expert experts[r].
void arrange(const Matrix* matrix, const float* x, const i64* sources, const i64* experts, i64 routes, float* out,
             i64 threads) {
#pragma omp parallel for num_threads(threads) if (routes > 16)
  for (i64 route = 0; route < routes; ++route)
    arrange_row(*matrix, experts[route], x + sources[route] * matrix->columns, out + route * matrix->k_tiles * kTileK);
}

// Arranged x -> out [routes, slabs * 128]. Routes of one expert should be neighbours, to meet its slab in the cache.
void multiply(const Matrix* matrix, const float* x, const i64* experts, i64 routes, float* out, i64 threads) {
#pragma omp parallel for num_threads(threads) schedule(static)
  for (i64 item = 0; item < routes * matrix->slabs; ++item) {
    const i64 route = item % routes, index = item / routes;
    Slab slab(*matrix, experts[route], index);
    multiply_slab(slab, x + route * matrix->k_tiles * kTileK, out + (route * matrix->slabs + index) * kSlabRows);
  }
}

// Some slabs of an expert -> out [count * 128, row_stride], in float32 or bfloat16.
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
