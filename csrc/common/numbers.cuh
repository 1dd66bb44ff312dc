// Floats whose type is known only at run time, and reductions over a warp.
#pragma once

#include "common/ptx.cuh"

enum class FloatType : int { float32, float16, bfloat16 };

TM_DEVICE float from_fp16(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

TM_DEVICE float from_bf16(u16 bits) { return __uint_as_float(u32(bits) << 16); }

TM_DEVICE u16 to_fp16(float value) {
  u16 bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

TM_DEVICE u16 to_bf16(float value) {
  u16 bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

// out[i] = values[index(i)], all loads in flight together; zeros if `values` is null.
template <int kCount, typename Index>
TM_DEVICE void load_floats(float (&out)[kCount], const void* values, FloatType type, Index index) {
  if (!values) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) out[i] = 0.0f;
  } else if (type == FloatType::float32) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) out[i] = __ldca(static_cast<const float*>(values) + index(i));
  } else {
    u16 bits[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) bits[i] = __ldca(static_cast<const u16*>(values) + index(i));
#pragma unroll
    for (int i = 0; i < kCount; ++i) out[i] = type == FloatType::float16 ? from_fp16(bits[i]) : from_bf16(bits[i]);
  }
}

TM_DEVICE float load_float(const void* values, i64 index, FloatType type) {
  float value[1];
  load_floats(value, values, type, [=](int) { return index; });
  return value[0];
}

TM_DEVICE void store_float(void* values, i64 index, FloatType type, float value) {
  if (type == FloatType::float32) static_cast<float*>(values)[index] = value;
  else static_cast<u16*>(values)[index] = type == FloatType::float16 ? to_fp16(value) : to_bf16(value);
}

TM_DEVICE float fast_reciprocal(float value) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

constexpr float kLog2E = 1.44269504f;

TM_DEVICE float fast_exp2(float value) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

TM_DEVICE float sigmoid(float value) { return fast_reciprocal(1.0f + fast_exp2(value * -kLog2E)); }

TM_DEVICE float infinity() { return __uint_as_float(0x7f800000u); }

// NaN if either is.
TM_DEVICE float larger(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// Unsigned keys that sort as torch.topk does: NaN above +inf, -0 equal to +0. No key is 0.
TM_DEVICE u32 sort_key(float value) {
  if (value != value) return 0xffffffffu;
  const u32 bits = __float_as_uint(value + 0.0f);
  return bits >> 31 ? ~bits : bits | 0x80000000u;
}

TM_DEVICE float from_sort_key(u32 key) { return __uint_as_float(key >> 31 ? key & 0x7fffffffu : ~key); }

// Over each run of kLanes lanes.
template <int kLanes = 32>
TM_DEVICE float warp_sum(float value) {
#pragma unroll
  for (int distance = kLanes / 2; distance; distance /= 2) value += __shfl_xor_sync(kAllLanes, value, distance);
  return value;
}
