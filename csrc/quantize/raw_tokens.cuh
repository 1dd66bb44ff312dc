// Activations on their way to an FP8 product: 16-bit floats, or codes that come with their scales.
#pragma once

#include "common/fp8.cuh"
#include "common/half.cuh"

// 16 columns in fragment order, and the scale of their group.
struct SixteenCodes {
  uint4 codes;
  float scale;
};

struct RawTokens {
  const u8* data;
  i64 row_bytes;
  const u32* scales;  // null: the data are 16-bit floats
  i64 scale_row_stride, scale_group_stride;
  int scales_are_packed;  // UE8M0, four to a word
  u32 columns;

  TM_DEVICE const u8* at(u32 row, u32 column) const { return data + row * row_bytes + (scales ? column : 2 * column); }

  // The whole warp calls this, eight lanes for a group. What does not exist becomes zeros.
  template <typename H>
  TM_DEVICE SixteenCodes read(u32 row, u32 column, bool exists) const {
    exists &= column < columns;
    if (scales) return exists ? reorder(row, column) : SixteenCodes{};
    uint4 halves[2] = {};
    if (exists) {
      halves[0] = __ldca(reinterpret_cast<const uint4*>(at(row, column)));
      halves[1] = __ldca(reinterpret_cast<const uint4*>(at(row, column)) + 1);
    }
    float values[16], largest = 0.0f;
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      values[fragment_place(i)] = H::to_float(reinterpret_cast<const Pair*>(halves)[i / 2], i % 2);
      largest = larger_magnitude(largest, values[fragment_place(i)]);
    }
#pragma unroll
    for (int distance = 1; distance < 8; distance *= 2)
      largest = larger_magnitude(largest, __shfl_xor_sync(kAllLanes, largest, distance));
    const float scale = token_scale(largest), inverse = inverse_of(scale);
    const auto word = [&](int i) {
      return to_e4m3(values[i] * inverse, values[i + 1] * inverse, values[i + 2] * inverse, values[i + 3] * inverse);
    };
    return {{word(0), word(4), word(8), word(12)}, scale};
  }

 private:
  TM_DEVICE SixteenCodes reorder(u32 row, u32 column) const {
    const u32 group = column / kTokenGroup;
    const uint4 given = __ldca(reinterpret_cast<const uint4*>(at(row, column)));
    const u32 word =
        __ldca(scales + row * scale_row_stride + (scales_are_packed ? group / 4 : group) * scale_group_stride);
    const u32 byte = word >> 8 * (group % 4) & 255;
    return {{__byte_perm(given.x, given.z, 0x5140), __byte_perm(given.x, given.z, 0x7362),
             __byte_perm(given.y, given.w, 0x5140), __byte_perm(given.y, given.w, 0x7362)},
            __uint_as_float(!scales_are_packed ? word
                            : byte == 255      ? kNanBits
                            : byte             ? byte << 23
                                               : 1 << 22)};
  }
};
