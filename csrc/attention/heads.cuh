// New queries, keys and values on their way into attention: the norm and the rotation.
//
// A run of lanes takes one head of one token, eight columns a lane.
#pragma once

#include "common/half.cuh"

enum class HeadNorm {
  none,
  head,   // over each head, with one weight for all heads
  token,  // over all of a token's heads
};

// [requests, tokens, heads * width]
struct Projected {
  const u16* data;
  const u16* norm;  // or null
  i64 request_stride, token_stride;
  int heads;
};

struct NewTokens {
  Projected queries, keys, values;
  const i64* positions;  // of each request's first new token
  const float* cos;      // [requests, positions, rotated / 2]; with pages, a row for each new token
  const float* sin;
  i64 table_request_stride;
  int table_positions;
  int tokens;
  float eps;

  // -1 for padding.
  TM_DEVICE int position_or_padding(int request) const {
    return max(-1ll, min(__ldcg(positions + request), 1ll << 30));
  }

  TM_DEVICE int first_position(int request) const { return max(0, position_or_padding(request)); }
};

// `Settings` is `HeadSettings` of _cuda/attention/heads.py.
template <typename Settings>
struct Head {
  using H = Half<Settings::kDtype>;
  static constexpr int kWidth = Settings::kWidth;
  static constexpr int kChunks = kWidth / 8;
  static constexpr int kLanes = kChunks <= 2 ? 2 : kChunks <= 4 ? 4 : kChunks <= 8 ? 8 : 16;
  static constexpr int kHalfChunks = Settings::kRotated / 16;  // a column turns with the one this many chunks away
  static constexpr HeadNorm kNorm = Settings::kHeadNorm;
  static_assert(kWidth % 16 == 0 && kWidth <= 128 && Settings::kRotated % 16 == 0, "lanes take whole chunks");

  uint4 words = {}, gains = {};
  float4 cos[2] = {}, sin[2] = {};
  float squares = 0.0f, inverse_columns = 1.0f / kWidth;
  bool is_normed = false, turns = false;

  TM_DEVICE static int chunk() { return threadIdx.x % kLanes; }
  TM_DEVICE static bool has_chunk() { return chunk() < kChunks; }

  TM_DEVICE static i64 table_place(const NewTokens& in, int request, int row) {
    return request * in.table_request_stride + i64(min(row, in.table_positions - 1)) * (8 * kHalfChunks);
  }

  // Where a lane's chunk and all that goes with it lie. Null stands for what it lacks.
  struct Source {
    const uint4* words = nullptr;
    const uint4* gains = nullptr;
    i64 angles = -1;  // in the tables
    int head = 0, heads = 0;
  };

  TM_DEVICE static Source source_of(const NewTokens& in, const Projected& from, bool rotates, int request, int token,
                                    int head, int table_row) {
    Source source;
    if (!has_chunk()) return source;
    const u16* row = from.data + request * from.request_stride + token * from.token_stride;
    source.words = reinterpret_cast<const uint4*>(row) + (head * kChunks + chunk());
    if (kNorm != HeadNorm::none && from.norm)
      source.gains =
          reinterpret_cast<const uint4*>(from.norm) + ((kNorm == HeadNorm::token) * head * kChunks + chunk());
    if (rotates && chunk() < 2 * kHalfChunks)
      source.angles = table_place(in, request, table_row) + 8 * (chunk() - (chunk() >= kHalfChunks) * kHalfChunks);
    source.head = head;
    source.heads = from.heads;
    return source;
  }

  // Starts all the loads. A lane that skips this ends with zeros.
  TM_DEVICE void load(const NewTokens& in, const Source& source) {
    if (source.words) words = __ldcg(source.words);
    is_normed = kNorm != HeadNorm::none && source.gains;
    if (is_normed) gains = __ldca(source.gains);
    turns = kHalfChunks > 0 && source.angles >= 0;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (turns) cos[i] = __ldca(reinterpret_cast<const float4*>(in.cos + source.angles) + i);
      if (turns) sin[i] = __ldca(reinterpret_cast<const float4*>(in.sin + source.angles) + i);
    }
    if (kNorm == HeadNorm::token && is_normed) {
      inverse_columns /= source.heads;
#pragma unroll 8
      for (int other = 0; other < source.heads; ++other)
        squares += Eight<H>(__ldca(source.words + (other - source.head) * kChunks)).sum_of_squares();
    }
  }

  // The whole warp calls this.
  TM_DEVICE uint4 finish(float eps) const {
    uint4 own = words;
    if (kNorm != HeadNorm::none) {
      const Eight<H> values(words);
      const float sum = warp_sum<kLanes>(kNorm == HeadNorm::head ? values.sum_of_squares() : squares);
      if (is_normed) own = values.scaled(rsqrtf(fmaf(sum, inverse_columns, eps)), gains);
    }
    if (kHalfChunks == 0) return own;
    const bool is_low = chunk() < kHalfChunks;
    const int partner = lane_id() + (is_low ? kHalfChunks : -kHalfChunks);
    const auto fetch = [&](u32 word) { return __shfl_sync(kAllLanes, word, partner); };
    const Eight<H> other(uint4{fetch(own.x), fetch(own.y), fetch(own.z), fetch(own.w)});
    Eight<H> turned(own);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float cosine = (&cos[i / 4].x)[i % 4], sine = (&sin[i / 4].x)[i % 4];
      turned.values[i] = fmaf(turned.values[i], cosine, other.values[i] * (is_low ? -sine : sine));
    }
    return turns ? Eight<H>::pack(turned.values) : own;
  }
};
