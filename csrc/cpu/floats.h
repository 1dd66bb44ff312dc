// A tensor of floats whose type is known only at run time.
#pragma once

#include <cmath>

#include "vectors.h"

// As _cpu/calls.py packs one. It is contiguous, and null if the call has none.
struct Tensor {
  enum Type : i64 { float32, float16, bfloat16, int32, int64, float64, boolean, uint8 };

  void* data;
  Type type;

  TM_INLINE float operator[](i64 index) const {
    if (type == float32) return static_cast<const float*>(data)[index];
    const u32 bits = static_cast<const u16*>(data)[index], wide = bits << 16;
    return type == bfloat16 ? load<float>(&wide) : from_float16(bits);
  }

  float or_zero(i64 index) const { return data ? (*this)[index] : 0.0f; }

  i64 integer(i64 index) const {
    return type == int64 ? static_cast<const i64*>(data)[index] : static_cast<const int*>(data)[index];
  }

  void set_integer(i64 index, i64 value) const {
    if (type == int64) static_cast<i64*>(data)[index] = value;
    else static_cast<int*>(data)[index] = value;
  }

  void read(i64 first, i64 count, float* __restrict__ out) const {
    if (type == float32) {
      std::memcpy(out, static_cast<const float*>(data) + first, count * sizeof(float));
    } else if (type == bfloat16) {
      for (i64 i = 0; i < count; ++i) out[i] = float_of(static_cast<const u16*>(data)[first + i]);
    } else {
      for (i64 i = 0; i < count; ++i) out[i] = from_float16(static_cast<const u16*>(data)[first + i]);
    }
  }

  // Nothing, if it is null.
  void add_to(i64 first, i64 count, float* __restrict__ sums) const {
    const Tensor own = *this;
    for (i64 i = 0; i < count && own.data; ++i) sums[i] += own[first + i];
  }

  float dot(i64 first, i64 count, const float* values) const {
    if (type == float32) return ::dot(static_cast<const float*>(data) + first, values, count);
    if (type == bfloat16) return ::dot(static_cast<const u16*>(data) + first, values, count);
    float sum = 0.0f;
    for (i64 i = 0; i < count; ++i) sum += (*this)[first + i] * values[i];
    return sum;
  }

  void write(i64 first, i64 count, const float* __restrict__ values) const {
    const Tensor own = *this;
    for (i64 i = 0; i < count; ++i) own.set(first + i, values[i]);
  }

  // Results are float32 or bfloat16.
  TM_INLINE void set(i64 index, float value) const {
    if (type == float32) static_cast<float*>(data)[index] = value;
    else static_cast<u16*>(data)[index] = bfloat16_bits(value);
  }

  TM_INLINE float rounded(float value) const {
    const u32 bits = bfloat16_bits(value) << 16;
    return type == float32 ? value : load<float>(&bits);
  }

 private:
  TM_INLINE static u32 bfloat16_bits(float value) {
    const u32 bits = load<u32>(&value);
    return value != value ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  }

  static float from_float16(u32 bits) {
    const int exponent = bits >> 10 & 31, fraction = bits & 1023;
    const float size = exponent == 31 ? (fraction ? NAN : INFINITY)
                       : exponent     ? std::ldexp(float(1024 + fraction), exponent - 25)
                                      : std::ldexp(float(fraction), -24);
    return bits >> 15 ? -size : size;
  }
};
