// A lane's share of a tile's bytes. See layout.cuh.
#pragma once

#include "formats/layout.cuh"

// Nothing writes it, but the compiler cannot know that. A template, so that only its users hold it.
template <typename T>
__constant__ T opaque_one = 1;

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
  // Its decoder centres each register with constants of its own, so odd steps need no shift.
  static constexpr bool kKeepsStepsInPlace = F::kBits == 2 && F::kMultiplied && F::kHasMinima;

  Bytes<16> planes[F::kPlanes ? F::kPlanes : 1];
  Bytes<8> twos;
  Bytes<4> ones;
  Bytes<kMultiplierBytes> multipliers[2];  // of the scales, and of the minima

  TM_DEVICE void load(const u8* tile) {
#pragma unroll
    for (int plane = 0; plane < F::kPlanes; ++plane) planes[plane] = load_bytes<16>(tile, 32 * plane + lane_id());
    if constexpr (F::kBits & 2) twos = load_bytes<8>(tile + F::kTwosStart, lane_id());
    if constexpr (F::kBits & 1) ones = load_bytes<4>(tile + F::kOnesStart, lane_id());
    if constexpr (F::kSharesGroups) {
      load_one_group(tile, lane_id());
    } else if constexpr (F::kMultiplied) {
      multipliers[0] = load_bytes<kMultiplierBytes>(tile + F::kMultipliersStart, lane_id() / 4);
      if (F::kHasMinima) multipliers[1] = load_bytes<kMultiplierBytes>(tile + F::kMinimaStart, lane_id() / 4);
    }
  }

  // Any lane's narrow planes and multipliers for one step, which becomes step 0.
  TM_DEVICE void load_step_beyond_planes(const u8* tile, int lane, int step) {
    if constexpr (F::kBits & 2)
      twos.words[0] = load_bytes<4>(tile + F::kTwosStart, 2 * lane + step / 2).words[0] >> step % 2 * 2;
    if constexpr (F::kBits & 1) ones.words[0] = load_bytes<4>(tile + F::kOnesStart, lane).words[0] >> step;
    if constexpr (F::kMultiplied) load_one_group(tile, lane / 4 * F::kMultiplied + step * F::kMultiplied / 4);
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
  // `lowest_bit(i % 2, step)` of each 16 on: half 1's nibbles are decoded where they lie.
  TM_DEVICE u32 integers(int step, int i) const {
    constexpr u32 kMask = ((1u << F::kValueBits) - 1) * 0x10001u;
    if constexpr (F::kCode == Code::iq4 && F::kMultiplied) {
      // Bytes 0 and 2 hold the nibbles of registers 0 and 1, so one look-up serves both.
      const u32 values = look_up_by_sign(__byte_perm(planes[0].words[step], 0, i / 2 ? 0x31 : 0x20));
      return __byte_perm(values, 0, i % 2 ? 0x4341 : 0x4240);
    } else if constexpr (F::kCode == Code::iq4) {
      const u32 word = planes[0].words[step];
      return __byte_perm(look_up(word), look_up(word >> 16), 0x4400 + 0x1111 * i) & kMask;
    } else if constexpr (F::kBits == 8) {
      return __byte_perm(bytes(step, i % 2), 0, i / 2 ? 0x4341 : 0x4240);
    } else if constexpr (kKeepsStepsInPlace) {
      return twos.words[step / 2] >> 8 * (i / 2) & kMask << lowest_bit(i % 2, step);
    } else {
      return (F::kBits <= 4 ? nibbles(step) : bytes(step, i % 2)) >> 8 * (i / 2) & kMask << lowest_bit(i % 2);
    }
  }

  __host__ __device__ static constexpr int lowest_bit(int half, int step = 0) {
    if (kKeepsStepsInPlace) return 4 * half + step % 2 * 2;
    return F::kValueBits <= 4 ? 4 * half : 0;
  }

  TM_DEVICE float multiplier(bool of_minimum, int group, int half) const {
    const int byte = 2 * group + half;
    if constexpr (F::kMultiplierBits == 4)
      return multipliers[0].words[byte / 4] >> (byte % 4 * 8 + 4 * of_minimum) & 15;
    return static_cast<signed char>(multipliers[of_minimum].words[byte / 4] >> byte % 4 * 8);
  }

  // The multiplier of a lane's only group, where that has 4 bits, times 2^nibble_bit. This saves shifting it.
  TM_DEVICE float nibble_in_place(bool of_minimum, int half) const {
    return multipliers[0].words[0] & 15 << nibble_bit(of_minimum, half);
  }

  TM_DEVICE static int nibble_bit(bool of_minimum, int half) { return 8 * half + 4 * of_minimum; }

 private:
  // It becomes group 0. `index` counts the groups of all quads.
  TM_DEVICE void load_one_group(const u8* tile, int index) {
    multipliers[0].words[0] = load_bytes<2>(tile + F::kMultipliersStart, index).words[0];
    if (F::kHasMinima) multipliers[1].words[0] = load_bytes<2>(tile + F::kMinimaStart, index).words[0];
  }

  TM_DEVICE static u32 moved(u32 word, int from_bit, int to_bit) {
    return from_bit > to_bit ? word >> (from_bit - to_bit) : word << (to_bit - from_bit);
  }

  // The table's bytes for the four low nibbles.
  TM_DEVICE static u32 look_up(u32 nibbles) {
    const u32 low = __byte_perm(u32(kIq4Low), u32(kIq4Low >> 32), nibbles & 0x7777);
    const u32 high = __byte_perm(u32(kIq4High), u32(kIq4High >> 32), nibbles & 0x7777);
    return __byte_perm(low, high, masked_or(nibbles >> 1, 0x4444, 0x3210));
  }

  // For each of the four low nibbles, that byte of the table. A nibble of 8 or more gives a byte's sign instead.
  TM_DEVICE static u32 bytes_or_signs(u64 table, u32 nibbles) {
    // ptxas would copy a word that all lanes agree on into a new register for each look-up.
    const u32 low = u32(table) + lane_id() * (opaque_one<u32> - 1);
    u32 out;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(out) : "r"(low), "r"(u32(table >> 32)), "r"(nibbles));
    return out;
  }

  // As look_up, from each half's distances to 128. Those have no sign, so the half that a nibble is not in gives zero.
  TM_DEVICE static u32 look_up_by_sign(u32 nibbles) {
    constexpr u64 kMiddles = 0x8080808080808080;
    constexpr u64 kBelow = kMiddles - kIq4Low;
    constexpr u64 kAbove = kIq4High - kMiddles;
    static_assert(((kBelow | kAbove) & kMiddles) == 0, "the table's halves lie on either side of 128");
    return u32(kMiddles) - bytes_or_signs(kBelow, nibbles) + bytes_or_signs(kAbove, nibbles ^ 0x8888);
  }
};
