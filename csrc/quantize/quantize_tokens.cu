// Brings activations into the form that the grouped FP8 product reads: E4M3 codes in fragment order, rows
// padded with zeros to whole groups, and row-major float32 scales. A thread takes 16 columns.
#include "quantize/raw_tokens.cuh"
#include "settings.cuh"

struct Params {
  RawTokens x;
  uint4* codes;
  float* scales;
  u32 rows, groups;
};

extern "C" __global__ void __launch_bounds__(128) quantize_tokens(const __grid_constant__ Params p) {
  release_next_kernel();
  const u32 thread = blockIdx.x * blockDim.x + threadIdx.x, index = thread / 8;
  const u32 row = index / p.groups, column = index % p.groups * kTokenGroup + thread % 8 * 16;
  if (row < p.rows && column < p.x.columns && thread % 4 == 0) prefetch_line(p.x.at(row, column));
  wait_for_previous_kernel();

  const SixteenCodes own = p.x.read<Half<settings::kDtype>>(row, column, row < p.rows);
  if (row < p.rows) {
    p.codes[thread] = own.codes;
    if (thread % 8 == 0) p.scales[index] = own.scale;
  }
}
