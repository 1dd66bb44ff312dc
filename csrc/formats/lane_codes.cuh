// A lane's share of a tile's bytes. See layout.cuh.
#pragma once

#include "formats/layout.cuh"

// The bits of `first` where the mask is set, and of `second` elsewhere.
TM_DEVICE u32 select_bits(u32 mask, u32 first, u32 second) { return (first & mask) | (second & ~mask); }

template <int kBytes>
TM_DEVICE Bytes<kBytes> load_bytes(const u8* first, int index = 0) {
  return reinterpret_cast<const Bytes<kBytes>*>(first)[index];
}

// What the format lacks is never read, and takes no register.
template <typename F>
struct LaneCodes {
  static constexpr int kMultiplierBytes = F::kMultiplied ? 2 * F::kMultiplied : 4;

  Bytes<16> planes[F::kPlanes ? F::kPlanes : 1];
  Bytes<8> twos;
  Bytes<4> ones;
  Bytes<kMultiplierBytes> multipliers[2];  // of the scales, and of the minima

  TM_DEVICE void load(const u8* tile) {
#pragma unroll
    for (int plane = 0; plane < F::kPlanes; ++plane) planes[plane] = load_bytes<16>(tile, 32 * plane + lane_id());
    if constexpr (F::kBits & 2) twos = load_bytes<8>(tile + F::kTwosStart, lane_id());
    if constexpr (F::kBits & 1) ones = load_bytes<4>(tile + F::kOnesStart, lane_id());
    if constexpr (F::kMultiplied) {
      multipliers[0] = load_bytes<kMultiplierBytes>(tile + F::kMultipliersStart, lane_id() / 4);
      if (F::kHasMinima) multipliers[1] = load_bytes<kMultiplierBytes>(tile + F::kMinimaStart, lane_id() / 4);
    }
  }

  // Any lane's narrow planes and multipliers for one step, which becomes step 0.
  TM_DEVICE void load_step_beyond_planes(const u8* tile, int lane, int step) {
    if constexpr (F::kBits & 2)
      twos.words[0] = load_bytes<4>(tile + F::kTwosStart, 2 * lane + step / 2).words[0] >> step % 2 * 2;
    if constexpr (F::kBits & 1) ones.words[0] = load_bytes<4>(tile + F::kOnesStart, lane).words[0] >> step;
    if constexpr (F::kMultiplied) {
      const int pair = lane / 4 * F::kMultiplied + step * F::kMultiplied / 4;
      multipliers[0].words[0] = load_bytes<2>(tile + F::kMultipliersStart, pair).words[0];
      if (F::kHasMinima) multipliers[1].words[0] = load_bytes<2>(tile + F::kMinimaStart, pair).words[0];
    }
  }

  // Codes of up to 4 bits, each at the bottom of a nibble and under other bits.
  TM_DEVICE u32 nibbles(int step) const {
    if constexpr (F::kBits == 4) return planes[0].words[step];
    const u32 low = twos.words[step / 2] >> step % 2 * 2;
    return F::kBits == 2 ? low : select_bits(0x33333333u, low, moved(ones.words[0], step, 2));
  }

  // One half's wider codes, each at the bottom of a byte and under other bits.
  TM_DEVICE u32 bytes(int step, int half) const {
    if constexpr (F::kBits == 8) return planes[step / 2].words[step % 2 * 2 + half];
    const u32 high = F::kBits == 5 ? moved(ones.words[0], 4 * half + step, 4)
                                   : moved(twos.words[step / 2], 4 * half + step % 2 * 2, 4);
    return select_bits(0x0f0f0f0fu, planes[0].words[step] >> 4 * half, high);
  }

  // Register i of a fragment holds two neighbouring columns of half i % 2. These are their integers, from bit
  // `lowest_bit(i)` of each 16 on: half 1's nibbles are decoded where they lie.
  TM_DEVICE u32 integers(int step, int i) const {
    constexpr u32 kMask = ((1u << F::kValueBits) - 1) * 0x10001u;
    if constexpr (F::kCode == Code::iq4) {
      const u32 word = planes[0].words[step];
      return __byte_perm(look_up(word), look_up(word >> 16), 0x4400 + 0x1111 * i) & kMask;
    } else if constexpr (F::kBits == 8) {
      return __byte_perm(bytes(step, i % 2), 0, i / 2 ? 0x4341 : 0x4240);
    } else {
      return (F::kBits <= 4 ? nibbles(step) : bytes(step, i % 2)) >> 8 * (i / 2) & kMask << lowest_bit(i % 2);
    }
  }

  __host__ __device__ static constexpr int lowest_bit(int half) { return F::kValueBits <= 4 ? 4 * half : 0; }

  TM_DEVICE float multiplier(bool of_minimum, int group, int half) const {
    const int byte = 2 * group + half;
    if constexpr (F::kMultiplierBits == 4)
      return multipliers[0].words[byte / 4] >> (byte % 4 * 8 + 4 * of_minimum) & 15;
    return static_cast<signed char>(multipliers[of_minimum].words[byte / 4] >> byte % 4 * 8);
  }

 private:
  TM_DEVICE static u32 moved(u32 word, int from_bit, int to_bit) {
    return from_bit > to_bit ? word >> (from_bit - to_bit) : word << (to_bit - from_bit);
  }

  // The table's bytes for the four low nibbles.
  TM_DEVICE static u32 look_up(u32 nibbles) {
    const u32 low = __byte_perm(u32(kIq4Low), u32(kIq4Low >> 32), nibbles & 0x7777);
    const u32 high = __byte_perm(u32(kIq4High), u32(kIq4High >> 32), nibbles & 0x7777);
    return __byte_perm(low, high, masked_or(nibbles >> 1, 0x4444, 0x3210));
  }
};
