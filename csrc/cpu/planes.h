// One build takes one format, which settings.h gives. The products read codes of 4 or 8 bits, so other widths, and
// codes that index a table, are first expanded to those. See csrc/formats/layout.cuh.
#pragma once

#include "codes.cuh"
#include "settings.h"
#include "vectors.h"

using Stored = WeightFormat<Settings>;

constexpr int kSlabRows = 128, kLines = kSlabRows / 2, kTileK = 64, kLineWords = 16, kSlabTiles = 8;
constexpr int kPlanes = Stored::kValueBits > 4 ? 2 : 1;  // once expanded
constexpr int kTileBytes = kLines * kTileK * kPlanes;    // of a slab's k tile
constexpr int kStoredTileBytes = kSlabTiles * Stored::kTileCodeBytes;
constexpr bool kIsExpanded = kStoredTileBytes != kTileBytes;

// For kLanes / 4 lanes from `lane` on, the word of each step. A narrow plane's fields are at the bottom of the nibbles.
template <int kWidth>
TM_INLINE Words plane_words(const u8* plane, int lane) {
  const Words words = load<Words>(plane + 4 * kWidth * lane);  // other sections follow, so this stays in bounds
  if constexpr (kWidth == 4) return words;
#define TM_WORDS(at) at / 4 * kWidth, at / 4 * kWidth, at / 4 * kWidth + kWidth / 2, at / 4 * kWidth + kWidth / 2
#define TM_SHIFTS(at) 0, kWidth, 2 * kWidth % 4, 3 * kWidth % 4
  return (TM_SHUFFLE(words, TM_EACH_FOUR(TM_WORDS)) >> Words{TM_EACH_FOUR(TM_SHIFTS)}) & 0x11111111u * (2 * kWidth - 1);
#undef TM_WORDS
#undef TM_SHIFTS
}

// Two planes of bytes, from each step's word of either half.
TM_INLINE void store_halves(u8* out, Words first, Words second) {
  store(out, interleaved<0>(first, second));
  store(out + 512, interleaved<2>(first, second));
}

// One tile of 16 rows.
TM_INLINE void expand_tile(const u8* __restrict__ tile, u8* __restrict__ out) {
  constexpr u32 kLowNibbles = 0x0f0f0f0f;
  for (int lane = 0; lane < 32; lane += kLanes / 4, out += sizeof(Words)) {
    const Words low = plane_words<Stored::kPlanes ? 4 : 2>(tile, lane);
    if constexpr (Stored::kCode == Code::iq4) {
      store_halves(out, look_up_nibbles(low & kLowNibbles, kIq4Low, kIq4High),
                   look_up_nibbles(low >> 4 & kLowNibbles, kIq4Low, kIq4High));
    } else if constexpr (Stored::kBits == 3) {
      store(out, low | plane_words<1>(tile + Stored::kOnesStart, lane) << 2);
    } else if constexpr (Stored::kBits <= 4) {
      store(out, low);
    } else {
      const Words high = plane_words<Stored::kBits == 5 ? 1 : 2>(tile + Stored::kTwosStart, lane);
      store_halves(out, (low & kLowNibbles) | (high & kLowNibbles) << 4,
                   (low >> 4 & kLowNibbles) | (high & ~kLowNibbles));
    }
  }
}
