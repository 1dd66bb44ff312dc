// PEFT keeps b as [N, rank * experts], and the kernels want it as [rank * experts, N], with N in the packed weights'
// order. This goes either way, and changes the type. Grid (runs of 64 source columns, runs of 64 source rows).
#include "common/numbers.cuh"

struct Params {
  const void* source;
  void* out;
  FloatType source_type, out_type;
  int rows, columns;  // of the source
  // Whether that side has all the gate's rows first, where the other has gate and up columns in turn.
  int source_has_halves, out_has_halves;
};

constexpr int kSide = 64, kThreads = 256, kPassRows = kThreads / kSide;

TM_DEVICE i64 row_at(int index, int rows, bool has_halves) {
  return has_halves ? index / 2 + index % 2 * (rows / 2) : index;
}

extern "C" __global__ void __launch_bounds__(kThreads) transpose_factor(const __grid_constant__ Params p) {
  __shared__ float square[kSide][kSide + 1];
  follow_previous_kernel();
  const int across = threadIdx.x % kSide, down = threadIdx.x / kSide;
  const int first_column = blockIdx.x * kSide, first_row = blockIdx.y * kSide;
  float values[kSide / kPassRows];
  load_floats(values, p.source, p.source_type, [&](int pass) {
    const int row = min(first_row + down + pass * kPassRows, p.rows - 1);
    return row_at(row, p.rows, p.source_has_halves) * p.columns + min(first_column + across, p.columns - 1);
  });
#pragma unroll
  for (int pass = 0; pass < kSide / kPassRows; ++pass) square[down + pass * kPassRows][across] = values[pass];
  __syncthreads();  // the square is written
#pragma unroll
  for (int pass = 0; pass < kSide / kPassRows; ++pass) {
    const int column = first_column + down + pass * kPassRows, row = first_row + across;
    if (column < p.columns && row < p.rows) {
      store_float(p.out, row_at(column, p.columns, p.out_has_halves) * p.rows + row, p.out_type,
                  square[across][down + pass * kPassRows]);
    }
  }
}
