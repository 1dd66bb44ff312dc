// Decodes the packed weights of csrc/formats/layout.cuh, a slab at a time.
//
// A slab's k tile is 64 lines, each of two rows by 64 columns. A row of a line is 16 words of four codes. Word
// 4 * lane + step and code 2 * neighbour + pair is column 16 * step + 8 * pair + 2 * lane + neighbour. Vectors take one
// code from each word, so the columns come out as [code][word], and the tokens are arranged to match.
#pragma once

#include "planes.h"

constexpr Code kCode = Stored::kCode;
constexpr Scale kScale = Stored::kScale;
constexpr bool kIsInteger = Stored::kIsInteger, kHasZeros = Stored::kHasZeros, kHasMinima = Stored::kHasMinima;
constexpr bool kHasOffsets = kHasZeros || kHasMinima;
constexpr u32 kTop = kPlanes == 1 ? 15 : 255;
constexpr int kScaleBytes = Stored::kScaleBytes, kStoredScales = kSlabRows * Settings::kStoredGroups;

// The k tiles that share their scales, and the groups in one.
constexpr int kSpanTiles = Stored::kMultiplied ? 1 : Settings::kStoredSpanTiles;
constexpr int kGroups = Stored::kMultiplied ? Stored::kMultiplied : Settings::kStoredGroups;
constexpr int kSpanScales = kSlabRows * kGroups;

// As `_Matrix` in _cpu/native.py.
struct Matrix {
  const u8* data;
  i64 expert_bytes, scales, zeros, row_scales, order;  // the last four are offsets; `order` is 0 without one
  i64 slabs, k_tiles, stored_tiles;
  i64 experts, rows, columns, stored_columns, is_gated;
};

constexpr int row_of(int line, int half) { return line / 16 * 32 + line % 8 * 4 + line / 8 % 2 * 2 + half; }

constexpr int column_of(int place) {
  const int code = place / kLineWords, word = place % kLineWords;
  return word % 4 * 16 + code % 2 * 8 + word / 4 * 2 + code / 2;
}

// Part of a line: kLanes words of each row.
struct Piece {
  Words rows[2];

  TM_INLINE Piece(const u8* tile, int line, int first_word) {
    const u8* start = tile + line / 8 * 512 * kPlanes + line % 8 * 64 + 4 * first_word;
    const Words low = load<Words>(start);
    if constexpr (kPlanes == 1) {
      rows[0] = rows[1] = low;
    } else {
      const Words high = load<Words>(start + 512);
      rows[0] = every_other<0>(low, high), rows[1] = every_other<1>(low, high);
    }
  }

  // The code in the low bits of each word, under others.
  TM_INLINE Words code_bits(int half, int code) const {
    if constexpr (kCode != Code::e2m1) return rows[half] >> (8 * code + (kPlanes == 1 ? 4 * half : 0));
    return (size_bits(half, code) & 7) | (rows[half] >> (sign_bit(half, code) - 3) & ~7u);
  }

  // Of an e2m1 code: see `_e2m1_table`.
  TM_INLINE Words size_bits(int half, int code) const { return rows[half] >> size_bit(half, code); }

  static constexpr int size_bit(int half, int code) {
    constexpr int kSizes[] = {6, 3, 0, 9};
    return code / 2 * 16 + kSizes[code % 2 * 2 + half];
  }

  static constexpr int sign_bit(int half, int code) {
    constexpr int kSigns[] = {15, 12, 13, 14};
    return code / 2 * 16 + kSigns[code % 2 * 2 + half];
  }

  TM_INLINE static Floats value_of(Words bits) {
    if constexpr (kCode == Code::e2m1) return small_floats<2, 1>(bits);
    if constexpr (kCode == Code::e4m3) return small_floats<4, 3>(bits);
    return to_floats(bits & kTop);
  }

  // An integer's zero point is not yet subtracted.
  TM_INLINE Floats values(int half, int code) const {
#ifdef __AVX512F__
    if constexpr (kPlanes == 1) {
      const Floats table = value_of(Words{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15});
      return _mm512_permutexvar_ps(__m512i(code_bits(half, code)), table);
    }
#elif defined(__AVX2__)
    if constexpr (kCode == Code::e2m1) {
      const Words sizes = size_bits(half, code), sign = rows[half] << (31 - sign_bit(half, code)) & 1u << 31;
      return Floats(Words(_mm256_permutevar8x32_ps(value_of(Words{0, 1, 2, 3, 4, 5, 6, 7}), __m256i(sizes))) | sign);
    }
#endif
    return value_of(code_bits(half, code));
  }

  // An integer that is masked where it lies saves a shift, and is this many times its value.
  static constexpr u32 place_of(int code) { return kIsInteger && code < (kPlanes == 1 ? 4 : 3) ? 1 << 8 * code : 1; }

  TM_INLINE Floats times_place(int half, int code) const {
    return place_of(code) == 1 ? values(half, code) : to_floats(code_bits(half, 0) & kTop * place_of(code));
  }
};

// Any address will do.
TM_INLINE void prefetch_bytes(const u8* first, int bytes) {
  for (int offset = 0; offset < bytes; offset += 64) __builtin_prefetch(first + offset);
}

class Slab {
 public:
  Slab(const Matrix& matrix, i64 expert, i64 slab) : k_tiles(matrix.k_tiles) {
    const u8* base = matrix.data + expert * matrix.expert_bytes;
    const i64 first_scale = slab * matrix.stored_tiles / Settings::kStoredSpanTiles * kStoredScales;
    codes = base + slab * matrix.stored_tiles * kStoredTileBytes;
    stored_scales = base + matrix.scales + first_scale * kScaleBytes;
    stored_zeros = base + matrix.zeros + first_scale * Stored::kZeroBytes;
    prefetch_bytes(base + matrix.row_scales + 4 * (slab + 1) * kSlabRows, 4 * kSlabRows);
    for (int i = 0; i < kStoredScales; ++i) {
      const i64 row = slab * kSlabRows + row_of(i / (2 * Settings::kStoredGroups), i % 2);
      row_scales[i] = load<float>(base + matrix.row_scales + 4 * row);
    }
  }

  // Calls visit(k tile, line, half, first word, piece, offsets, scales), in the order of the bytes. The offsets
  // are the minima, or else an integer's zero points.
  template <typename Visit>
  TM_INLINE void decode(Visit visit) {
    for (i64 k_tile = 0; k_tile < k_tiles; ++k_tile) {
      if (k_tile % kSpanTiles == 0) read_span(k_tile / kSpanTiles);
      alignas(64) u8 expanded[kTileBytes];
      const u8* tile = lines_of(k_tile, 0, kLines, expanded);
      for (int word = 0; word < kLineWords; word += kLanes) {
#pragma GCC unroll 8
        for (int line = 0; line < kLines; ++line) {
          __builtin_prefetch(codes + (k_tile + 1) * kStoredTileBytes + kStoredTileBytes / kLines * line);
          const Piece piece(tile, line, word);
#pragma GCC unroll 2
          for (int half = 0; half < 2; ++half) {
            const int side = 2 * kGroups * line + half;
            const Floats zero = kHasOffsets ? spread<kGroups>(zeros + side) : Floats{} + float(Stored::kMiddle);
            visit(k_tile, line, half, word, piece, zero, spread<kGroups>(scales + side));
          }
        }
      }
    }
  }

  // Some lines of a k tile, in codes of 4 or 8 bits. They may be put in `scratch`, and must then be whole tiles.
  TM_INLINE const u8* lines_of(i64 k_tile, int first, int count, u8* scratch) const {
    constexpr int kLineBytes = kTileBytes / kLines;
    const u8* stored = codes + k_tile * kStoredTileBytes;
    if constexpr (!kIsExpanded) return stored + first * kLineBytes;
    for (int line = 0; line < count; line += 8)
      expand_tile(stored + (first + line) / 8 * Stored::kTileCodeBytes, scratch + line * kLineBytes);
    return scratch;
  }

  // Spans are read in order.
  TM_INLINE void read_span(i64 span) {
    if constexpr (Stored::kMultiplied != 0) {
      if (span % 2 == 0) read_stored(span / 2, superblocks[0], superblocks[1]);
      multiply_superblocks(span, false, scales);
      if (kHasMinima) multiply_superblocks(span, true, zeros);
    } else {
      read_stored(span, scales, zeros);
    }
  }

  const u8* codes;
  alignas(64) float scales[kSpanScales + kLanes], zeros[kSpanScales + kLanes];  // of the span: [line][group][half]

 private:
  static constexpr int kAheadSpans = 4;

  TM_INLINE void read_stored(i64 span, float* own_scales, float* own_zeros) const {
    const i64 ahead = (span + kAheadSpans) * kStoredScales;  // past its end lie the next slab's
    prefetch_bytes(stored_scales + ahead * kScaleBytes, kStoredScales * kScaleBytes);
    if (kHasOffsets) prefetch_bytes(stored_zeros + ahead * Stored::kZeroBytes, kStoredScales * Stored::kZeroBytes);
    for (int i = 0; i < kStoredScales; i += kLanes) {
      const i64 place = span * kStoredScales + i;
      store(own_scales + i, joined(stored_scales + place * kScaleBytes, load<Floats>(row_scales + i)));
      if (kHasMinima) store(own_zeros + i, joined(stored_zeros + place * kScaleBytes, load<Floats>(row_scales + i)));
      if (kHasZeros) store(own_zeros + i, to_floats(widen(load<Bytes>(stored_zeros + place))));
    }
  }

  TM_INLINE void multiply_superblocks(i64 k_tile, bool of_minima, float* out) const {
    constexpr int kInTile = kSpanScales / kSlabTiles;
    const u8* first =
        codes + k_tile * kStoredTileBytes + (of_minima ? Stored::kMinimaStart : Stored::kMultipliersStart);
    for (int i = 0; i < kSpanScales; i += kLanes) {
      const Words bytes = widen(load<Bytes>(first + i / kInTile * Stored::kTileCodeBytes + i % kInTile));
      const Ints multipliers =
          Stored::kMultiplierBits == 4 ? Ints(bytes >> 4 * of_minima & 15) : Ints(bytes << 24) >> 24;
      const Floats factors = load<Floats>(superblocks[of_minima] + i / (2 * kGroups) * 2);
#define TM_HALVES(at) \
  at / (2 * kGroups) * 2, at / (2 * kGroups) * 2 + 1, at / (2 * kGroups) * 2, at / (2 * kGroups) * 2 + 1
      store(out + i, TM_SHUFFLE(factors, TM_EACH_FOUR(TM_HALVES)) * to_floats(Words(multipliers)));
#undef TM_HALVES
    }
  }

  // As `ScaleType.join` in _weights/scales.py.
  TM_INLINE static Floats joined(const u8* stored, Floats of_rows) {
    if constexpr (kScale == Scale::none) return of_rows;
    if constexpr (kScale == Scale::float32) return load<Floats>(stored) * 0x1p-14f * of_rows;
    if constexpr (kScaleBytes == 2) {
      const Words bits = widen(load<Shorts>(stored));
      return (kScale == Scale::float16 ? small_floats<5, 10>(bits) : Floats(bits << 16)) * 0x1p-14f * of_rows;
    }
    const Words bits = widen(load<Bytes>(stored));
    if constexpr (kScale == Scale::e4m3) return small_floats<4, 3>(bits) * 0x1p-8f * of_rows;
    const Words exponents = bits + (Words(of_rows) >> 23) - 253;
    return Floats(exponents == 0 ? Words{} + (1 << 22) : exponents << 23);
  }

  const i64 k_tiles;
  const u8 *stored_scales, *stored_zeros;
  alignas(64) float row_scales[kStoredScales];
  alignas(64) float superblocks[2][kSlabRows + kLanes];  // of the scales and the minima: [line][half]
};
