// `checksum`, which _cpu/checksum.py defines.
#pragma once

#include "floats.h"
#include "parallel.h"

// As in _cpu/calls.py.
struct ChecksumCall {
  Tensor out, data;
  i64 bytes;
};

namespace {

TM_INLINE u64 hash_word(u64 word, u64 index) {
  constexpr u64 kStep = 0x9e3779b97f4a7c15, kFactor = 0xd6e8feb86659fd93;
  word += (index + 1) * kStep;
  word = (word ^ word >> 32) * kFactor;
  word = (word ^ word >> 32) * kFactor;
  return word ^ word >> 32;
}

u64 sum_hashes(const ChecksumCall& call, int threads) {
  constexpr i64 kItemWords = 1 << 15;
  const u8* data = static_cast<const u8*>(call.data.data);
  const i64 words = call.bytes / 8;
  std::atomic<u64> total = 0;
  parallel_for((words + kItemWords - 1) / kItemWords, threads, [&](i64 item, i64) {
    const i64 end = std::min((item + 1) * kItemWords, words);
    u64 sum = 0;
    for (i64 index = item * kItemWords; index < end; ++index) sum += hash_word(load<u64>(data + 8 * index), index);
    total += sum;
  });
  if (call.bytes % 8 == 0) return total;
  u64 last = 0;
  std::memcpy(&last, data + 8 * words, call.bytes % 8);
  return total + hash_word(last, words);
}

}  // namespace
