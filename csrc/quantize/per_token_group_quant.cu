// Quantizes each run of kGroup elements of a row to FP8 or int8, with one scale.
//
// kLanes neighbouring lanes take a group, 16 elements each in two pieces of 8. The grid covers the
// padding of the scales too, so every byte of the outputs is written once.
#include "common/fp8.cuh"
#include "settings.cuh"

using settings::kGroup, settings::kInput, settings::kInt8, settings::kSiluMul;

constexpr int kLanes = kGroup / 16;
constexpr int kFirstBlocks = 256;
constexpr int kInputBytes = kInput == FloatType::float32 ? 4 : 2;

struct Params {
  const u8* x;
  i64 x_matrix_stride, x_row_stride;
  const void* masked_m;  // or null
  u8* codes;
  u32* scales;
  i64 scale_matrix_stride, scale_row_stride, scale_group_stride;
  u32 matrices, tokens, groups;
  u32 padded_tokens, padded_groups;
  int mask_is_64_bit;
  int packed;  // four scale bytes a word
  int ue8m0;
  float eps;
};

struct Piece {
  uint4 raw[kInputBytes / 2];

  TM_DEVICE void load(const u8* address) {
#pragma unroll
    for (int i = 0; i < kInputBytes / 2; ++i) raw[i] = __ldcg(reinterpret_cast<const uint4*>(address) + i);
  }

  TM_DEVICE float operator[](int i) const {
    const u32 word = reinterpret_cast<const u32*>(raw)[i * kInputBytes / 4];
    if (kInput == FloatType::float32) return __uint_as_float(word);
    const u16 bits = i % 2 ? word >> 16 : word;
    return kInput == FloatType::float16 ? from_fp16(bits) : from_bf16(bits);
  }
};

TM_DEVICE float round_to_input(float value) {
  return kInput == FloatType::float32   ? value
         : kInput == FloatType::float16 ? from_fp16(to_fp16(value))
                                        : from_bf16(to_bf16(value));
}

// gate / (1 + exp(-gate)), rounded as a division is. `/` would branch, and a thread's 16 could not overlap.
TM_DEVICE float silu(float gate) {
  const float top = 0.25f * gate, bottom = fmaf(0.25f, expf(-gate), 0.25f);  // keeps the inverse a normal number
  const float inverse = inverse_of(bottom), rough = __fmul_rn(top, inverse);
  return gate == 0.0f || bottom > 0x1p126f ? gate * 0.0f : fmaf(fmaf(-bottom, rough, top), inverse, rough);
}

TM_DEVICE u32 to_codes(const float* values, float inverse) {
  float y[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) y[i] = __fmul_rn(values[i], inverse);
  if (!kInt8) return to_e4m3(y[0], y[1], y[2], y[3]);
  u32 codes = 0;  // no value rounds past 127, and a NaN becomes 0
#pragma unroll
  for (int i = 0; i < 4; ++i) codes |= (__float2int_rn(y[i]) & 0xffu) << 8 * i;
  return codes;
}

extern "C" __global__ void __launch_bounds__(256) per_token_group_quant(const __grid_constant__ Params p) {
  release_next_kernel();
  const u32 index = blockIdx.x * (blockDim.x / kLanes) + threadIdx.x / kLanes, lane = threadIdx.x % kLanes;
  const u32 row = index / p.padded_groups, group = index % p.padded_groups;
  const u32 matrix = p.matrices == 1 ? row >= p.padded_tokens : row / p.padded_tokens,
            token = row - matrix * p.padded_tokens;
  const bool real = matrix < p.matrices && token < p.tokens && group < p.groups;
  const i64 width = i64(p.groups) * kGroup, column = i64(group) * kGroup + 8 * lane;
  const u8* x = p.x + (matrix * p.x_matrix_stride + token * p.x_row_stride + column) * kInputBytes;
  // Few tokens are all latency. Besides warming L2, this has the address worked out before the wait.
  if (real && blockIdx.x < kFirstBlocks) prefetch_line(x);
  wait_for_previous_kernel();

  bool live = real;
  if (p.masked_m && real) {
    live = token < (p.mask_is_64_bit ? __ldcg(static_cast<const i64*>(p.masked_m) + matrix)
                                     : i64(__ldcg(static_cast<const int*>(p.masked_m) + matrix)));
  }
  Piece gates[2] = {}, ups[2] = {};
  if (live) {
#pragma unroll
    for (int piece = 0; piece < 2; ++piece) {
      gates[piece].load(x + piece * kGroup / 2 * kInputBytes);
      if (kSiluMul) ups[piece].load(x + (width + piece * kGroup / 2) * kInputBytes);
    }
  }
  i64 code_index = (i64(matrix) * p.tokens + token) * width + column;
  i64 word_index = matrix * p.scale_matrix_stride + token * p.scale_row_stride +
                   (p.packed ? group / 4 : group) * p.scale_group_stride;
  u32 writes_scale = lane == 0 && matrix < p.matrices;
  asm volatile("" : "+l"(code_index), "+l"(word_index), "+r"(writes_scale));  // now, while the loads are in flight
  uint2* codes = reinterpret_cast<uint2*>(p.codes + code_index);
  u32* word = p.scales + word_index;

  float values[16], partial[4];
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    values[i] = gates[i / 8][i % 8];
    if (kSiluMul) values[i] = round_to_input(__fmul_rn(round_to_input(silu(values[i])), ups[i / 8][i % 8]));
    partial[i % 4] = i < 4 ? values[i] : larger_magnitude(partial[i % 4], values[i]);
  }
  float largest = larger_magnitude(larger_magnitude(partial[0], partial[1]), larger_magnitude(partial[2], partial[3]));
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) {
    largest = larger_magnitude(largest, __shfl_xor_sync(kAllLanes, largest, distance));
  }
  const float scale = group_scale(largest, p.eps, kInt8 ? 127.0f : kE4m3Max, p.ue8m0), inverse = inverse_of(scale);

  if (real) {
    codes[0] = {to_codes(values, inverse), to_codes(values + 4, inverse)};
    codes[kLanes] = {to_codes(values + 8, inverse), to_codes(values + 12, inverse)};
  }
  if (writes_scale) {
    const u32 bits = live ? __float_as_uint(scale) : 0;
    if (p.packed) reinterpret_cast<u8*>(word)[group % 4] = bits >> 23;
    else *word = p.ue8m0 && token >= p.tokens ? __float_as_uint(1.0f) : bits;
  }
}
