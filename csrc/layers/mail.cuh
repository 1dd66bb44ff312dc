// How the blocks of decode_layers.cu hand values to each other, and how they find out who takes part.
//
// Each layer has mail of its own, which starts with all bits set, and each place in it is written once. No result has
// those bits, since a conversion to 16 bits makes every NaN positive. So a reader loads a value until it differs, and
// neither side needs a fence.
//
// The splits' results are too large to have room for each layer. They are tagged with their layer's number instead.
// The next layer cannot overwrite one before it has been read, since that layer's queries depend on it.
#pragma once

#include "common/relaxed.cuh"
#include "layers/config.cuh"

TM_DEVICE bool is_unwritten(u32 word) { return word == ~0u; }

// Any of eight 16-bit floats.
TM_DEVICE bool is_unwritten(uint4 words) {
  const u32 most = __vmaxu2(__vmaxu2(words.x, words.y), __vmaxu2(words.z, words.w));
  return most >= 0xffff0000u || u16(most) == 0xffff;
}

// The caller's own x is not mail, and may hold any bits.
template <typename Words>
TM_DEVICE Words receive(const Words* source, bool is_mail = true) {
  Words words;
  do {
    words = load_relaxed(source);
  } while (is_unwritten(words) && is_mail);
  return words;
}

TM_DEVICE void post_pair(u16* target, Pair pair) { store_relaxed(reinterpret_cast<u32*>(target), pair); }

TM_DEVICE void post_tagged(u64* target, float value, u32 tag) {
  store_relaxed(target, u64(tag) << 32 | __float_as_uint(value));
}

TM_DEVICE u32 tag_of(u64 tagged) { return tagged >> 32; }

TM_DEVICE float value_of(u64 tagged) { return __uint_as_float(u32(tagged)); }

// A block may wait only for blocks that are running, and another stream may keep some from starting. So the first
// block gives the others some tens of microseconds to arrive. Those that have share all the work, and later ones get
// no workers. The roll starts with all bits set too.
TM_DEVICE void call_roll(Roll& roll, Shared& shared) {
  constexpr int kClosed = 1 << 20;
  constexpr int kPatience = 64;
  shared.worker = atomicAdd(&roll.arrivals, 1) + 1;
  if (shared.worker == 0) {
    for (int turn = 0; turn < kPatience && load_acquiring(&roll.arrivals) + 1 < gridDim.x;) ++turn;
    store_relaxed(&roll.workers, atomicAdd(&roll.arrivals, kClosed) + 1);
  }
  shared.workers = shared.worker < kClosed ? receive(&roll.workers) : 0;
}
