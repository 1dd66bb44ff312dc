// Where a request's keys and values lie: in a ring of its own, or in pages that a table names.
#pragma once

#include "attention/tiles.cuh"
#include "common/fp8.cuh"

// [requests, heads, capacity, width]. Position p lies in slot p % capacity.
struct Ring {
  u16* keys;
  u16* values;
  int requests, capacity;

  TM_DEVICE i64 row_of(i64 request, int heads, int head, int slot) const {
    return (request * heads + head) * capacity + slot;
  }
};

// [pages, heads, keys and values, kPageTokens, width]. Position p of a request lies in the page that column
// p / kPageTokens of its row in the table names. A row of the pages is one head of one token.
struct Pages {
  u8* data;
  float* scales;  // of FP8 pages: a power of two for each row
  const int* table;
  i64 table_stride;
  int requests, columns, pages;
};

// `Settings` is `PageSettings` of _cuda/attention/heads.py.
template <typename Settings, typename H, int kWidth>
struct PagesOf {
  static constexpr int kPageTokens = Settings::kPageTokens;
  static constexpr bool kFp8 = Settings::kFp8;
  static constexpr int kRowBytes = kWidth * (kFp8 ? 1 : 2), kPieces = kRowBytes / 16;
  static_assert(kPageTokens % kTile == 0, "a tile lies in one page");

  const Pages& pages;
  i64 request;
  int heads;

  // Any number, until `holds` has said that it is a page.
  TM_DEVICE int page_at(int position) const {
    const u32 column = u32(position) / kPageTokens;
    const bool is_listed = u64(request) < pages.requests && column < pages.columns;
    return is_listed ? __ldcg(pages.table + request * pages.table_stride + column) : -1;
  }

  TM_DEVICE bool holds(int page) const { return u32(page) < pages.pages; }

  TM_DEVICE i64 row_of(int page, int head, bool is_value, int position) const {
    return ((i64(page) * heads + head) * 2 + is_value) * kPageTokens + u32(position) % kPageTokens;
  }

  // A warp starts to copy the 16 rows from `first_row` on. Those outside [from, to) become zeros.
  TM_DEVICE void copy(HeadTile<kWidth>& tile, i64 first_row, int from, int to) const {
    const u8* source = pages.data + first_row * kRowBytes;
#pragma unroll
    for (int pass = 0; pass < ceil_div(kTile * kPieces, 32); ++pass) {
      const int index = 32 * pass + lane_id(), row = index / kPieces, piece = index % kPieces;
      if (kPieces % 2 && row >= kTile) break;
      const bool is_zero = row < from || row >= to;
      copy_16_or_zero(&tile.at(row, kFp8 ? 2 * piece : piece), source + 16 * index, is_zero);
      if (kFp8 && is_zero) tile.at(row, 2 * piece + 1).x = 0;
      if (kFp8 && !is_zero) copy_4(&tile.at(row, 2 * piece + 1), pages.scales + first_row + row);
    }
  }

  // Once the copies have landed, each lane widens the codes that it copied, in place.
  TM_DEVICE static void widen(HeadTile<kWidth>& tile) {
#pragma unroll
    for (int pass = 0; kFp8 && pass < ceil_div(kTile * kPieces, 32); ++pass) {
      const int index = 32 * pass + lane_id(), row = index / kPieces, piece = index % kPieces;
      if (kPieces % 2 && row >= kTile) break;
      const uint4 codes = tile.at(row, 2 * piece);
      const float scale = __uint_as_float(tile.at(row, 2 * piece + 1).x);
      tile.at(row, 2 * piece) = values_of({codes.x, codes.y}, scale);
      tile.at(row, 2 * piece + 1) = values_of({codes.z, codes.w}, scale);
    }
  }

  // Stores the eight columns from 8 * chunk on, unless `row` is negative, and returns them as they will be read.
  // The whole warp calls this, a run of kLanes lanes for each row.
  template <int kLanes>
  TM_DEVICE uint4 store(i64 row, int chunk, uint4 words) const {
    if constexpr (!kFp8) {
      if (row >= 0) reinterpret_cast<uint4*>(pages.data + row * kRowBytes)[chunk] = words;
      return words;
    } else {
      Eight<H> eight(words);
      float* v = eight.values;
      float largest = 0.0f;
#pragma unroll
      for (int i = 0; i < 8; ++i) largest = larger_magnitude(largest, v[i]);
#pragma unroll
      for (int distance = kLanes / 2; distance; distance /= 2)
        largest = larger(largest, __shfl_xor_sync(kAllLanes, largest, distance));
      const float scale = group_scale(largest, 1e-10f, kE4m3Max, true), inverse = inverse_of(scale);
#pragma unroll
      for (int i = 0; i < 8; ++i) v[i] *= inverse;
      const uint2 codes = {to_e4m3(v[0], v[1], v[2], v[3]), to_e4m3(v[4], v[5], v[6], v[7])};
      if (row >= 0) reinterpret_cast<uint2*>(pages.data + row * kRowBytes)[chunk] = codes;
      if (row >= 0 && chunk == 0) pages.scales[row] = scale;
      return values_of(codes, scale);
    }
  }

  TM_DEVICE static uint4 values_of(uint2 codes, float scale) {
    float values[8] = {};
    if constexpr (kFp8) {
      u32 pairs[2][2];
      e4m3_to_fp16(pairs[0], codes.x), e4m3_to_fp16(pairs[1], codes.y);
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] = scale * from_fp16(pairs[i / 4][i / 2 % 2] >> i % 2 * 16);
    }
    return Eight<H>::pack(values);
  }
};
