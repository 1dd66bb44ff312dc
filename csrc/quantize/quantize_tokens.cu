// Brings activations into the form that the FP8 products read: E4M3 codes in fragment order, rows
// padded with zeros to whole groups, and row-major float32 scales. A thread takes 16 columns.
// The input is 16-bit floats, or codes that come with their scales.
#include "common/fp8.cuh"
#include "common/half.cuh"
#include "settings.cuh"

using H = Half<settings::kDtype>;

struct Params {
  const u8* x;
  i64 x_row_bytes;
  const u32* given_scales;  // null: x is 16-bit floats
  i64 scale_row_stride, scale_group_stride;
  uint4* codes;
  float* scales;
  int given_are_packed;  // UE8M0, four to a word
  u32 rows, columns, groups;
  int release_first;
};

extern "C" __global__ void __launch_bounds__(128) quantize_tokens(const __grid_constant__ Params p) {
  if (p.release_first) release_next_kernel();
  const u32 thread = blockIdx.x * blockDim.x + threadIdx.x, index = thread / 8;
  const u32 row = index / p.groups, group = index % p.groups, column = group * kTokenGroup + thread % 8 * 16;
  const bool real = row < p.rows && column < p.columns;
  const u8* x = p.x + row * p.x_row_bytes;
  if (real && thread % 4 == 0) prefetch_line(x + (p.given_scales ? column : 2 * column));
  follow_previous_kernel();

  uint4 codes = {};
  float scale = 0.0f;
  if (p.given_scales) {
    if (real) {
      const uint4 given = __ldcg(reinterpret_cast<const uint4*>(x + column));
      const u32 word = __ldcg(p.given_scales + row * p.scale_row_stride +
                              (p.given_are_packed ? group / 4 : group) * p.scale_group_stride);
      const u32 byte = word >> 8 * (group % 4) & 255;
      scale = __uint_as_float(!p.given_are_packed ? word : byte == 255 ? kNanBits : byte ? byte << 23 : 1 << 22);
      codes = {__byte_perm(given.x, given.z, 0x5140), __byte_perm(given.x, given.z, 0x7362),
               __byte_perm(given.y, given.w, 0x5140), __byte_perm(given.y, given.w, 0x7362)};
    }
  } else {
    uint4 halves[2] = {};
    if (real) {
      halves[0] = __ldcg(reinterpret_cast<const uint4*>(x + 2 * column));
      halves[1] = __ldcg(reinterpret_cast<const uint4*>(x + 2 * column) + 1);
    }
    float values[16], largest = 0.0f;
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      values[fragment_place(i)] = H::to_float(reinterpret_cast<const Pair*>(halves)[i / 2], i % 2);
      largest = larger_magnitude(largest, values[fragment_place(i)]);
    }
#pragma unroll
    for (int distance = 1; distance < 8; distance *= 2) {
      largest = larger_magnitude(largest, __shfl_xor_sync(kAllLanes, largest, distance));
    }
    scale = token_scale(largest);
    const float inverse = inverse_of(scale);
    const auto word = [&](int i) {
      return to_e4m3(values[i] * inverse, values[i + 1] * inverse, values[i + 2] * inverse, values[i + 3] * inverse);
    };
    codes = {word(0), word(4), word(8), word(12)};
  }
  if (row < p.rows) {
    p.codes[thread] = codes;
    if (thread % 8 == 0) p.scales[index] = scale;
  }
}
