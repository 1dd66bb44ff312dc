// Runs of tokens, each of one request's consecutive positions, and the slots that hold their requests' state.
#pragma once

#include "common/half.cuh"

struct Run {
  int start, end;  // of its tokens
  int position;    // of the first, or -1 for padding
  int slot;        // or -1 if there is no such slot
};

struct Runs {
  const i64* slots;
  const i64* positions;
  const i64* ends;
  int runs, tokens, slot_count;
  int early;  // these and the state may be read while the previous kernel runs

  TM_DEVICE int end_of(int index) const { return index < 0 ? 0 : max(0ll, min(__ldca(ends + index), i64(tokens))); }

  // The tokens after the last run are one more, of padding.
  TM_DEVICE Run operator[](int index) const {
    if (index >= runs) return {end_of(runs - 1), tokens, -1, -1};
    const i64 slot = __ldca(slots + index), position = max(-1ll, min(__ldca(positions + index), 1ll << 30));
    return {end_of(index - 1), end_of(index), int(position), u64(slot) < slot_count ? int(slot) : -1};
  }

  TM_DEVICE int index_of(int token) const {
    if (token < runs && end_of(token - 1) <= token && token < end_of(token)) return token;  // as in a plain step
    int low = 0;
    for (int high = runs; low < high;) {
      const int middle = (low + high) / 2;
      if (end_of(middle) <= token) low = middle + 1;
      else high = middle;
    }
    return low;
  }
};

// Both 16-bit floats read these bits as NaN.
constexpr Pair kNanPair = 0x7fff7fffu;
