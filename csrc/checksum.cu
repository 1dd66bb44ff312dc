// Adds up a hash of each 64-bit word and its place. _cpu/checksum.py defines it. Any grid; `sum` starts as zero.
#include "sampling/choosing.cuh"

constexpr int kLoads = 4;  // that a thread keeps in flight

struct Params {
  const uint4* data;
  i64 bytes;
  u64* sum;
};

TM_DEVICE u64 hash_word(u64 word, u64 index) {
  constexpr u64 kStep = 0x9e3779b97f4a7c15, kFactor = 0xd6e8feb86659fd93;
  word += (index + 1) * kStep;
  word = (word ^ word >> 32) * kFactor;
  word = (word ^ word >> 32) * kFactor;
  return word ^ word >> 32;
}

TM_DEVICE u64 hash_chunk(uint4 chunk, i64 index) {
  return hash_word(u64(chunk.y) << 32 | chunk.x, 2 * index) + hash_word(u64(chunk.w) << 32 | chunk.z, 2 * index + 1);
}

// Of the bytes after the last whole chunk.
TM_DEVICE u64 hash_rest(const Params& p) {
  u64 sum = 0;
  for (i64 first = p.bytes / 16 * 16; first < p.bytes; first += 8) {
    u64 word = 0;
    for (int i = 0; i < 8 && first + i < p.bytes; ++i)
      word |= u64(__ldcg(reinterpret_cast<const u8*>(p.data) + first + i)) << 8 * i;
    sum += hash_word(word, first / 8);
  }
  return sum;
}

TM_DEVICE u64 add_lanes(u64 value) {
#pragma unroll
  for (int distance = 16; distance; distance /= 2) value += __shfl_xor_sync(kAllLanes, value, distance);
  return value;
}

extern "C" __global__ void __launch_bounds__(kThreads) checksum(const __grid_constant__ Params p) {
  follow_previous_kernel();
  const i64 count = p.bytes / 16, step = i64(gridDim.x) * kLoads * kThreads;
  u64 sum = blockIdx.x + threadIdx.x == 0 ? hash_rest(p) : 0;
  for (i64 first = i64(blockIdx.x) * kLoads * kThreads + threadIdx.x; first < count; first += step) {
    uint4 chunks[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) chunks[i] = load_16_once(p.data + min(first + i * kThreads, count - 1));
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      if (first + i * kThreads < count) sum += hash_chunk(chunks[i], first + i * kThreads);
    }
  }
  sum = add_lanes(across_warps(add_lanes(sum)));
  if (threadIdx.x == 0) atomicAdd(p.sum, sum);
}
