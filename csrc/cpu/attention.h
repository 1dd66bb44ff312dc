// `decode_attention` and `paged_attention`, which _cpu/attention.py and pages.py define.
#pragma once

#include <algorithm>
#include <vector>

#include "norm.h"

// As in _cpu/calls.py.
struct AttentionCall {
  Tensor out, q, k, v, key_cache, value_cache, positions, cos, sin, q_norm, k_norm, sinks, page_table;
  i64 requests, tokens, heads, key_heads, width;
  i64 capacity;                    // of a ring, or of a page
  i64 pages, table_columns;        // with a page table, both caches are the pages
  i64 tables, table_rows, angles;  // of cos and sin
  i64 norms_whole_tokens, window, is_causal;
  double eps, scale;
};

namespace {

constexpr int kBlockKeys = 32;                              // are turned into floats at a time
constexpr int kChains = 64 / kLanes > 8 ? 8 : 64 / kLanes;  // of sums, so that none waits for its last addition

i64 round_up(i64 size, i64 step) { return (size + step - 1) / step * step; }

// One request's key head, and the query heads that share it. A row is one of those heads of one new token.
class HeadGroup {
 public:
  HeadGroup(const AttentionCall& call, i64 request, i64 key_head)
      : call(call),
        request(request),
        key_head(key_head),
        group(call.heads / call.key_heads),
        rows(call.tokens * group),
        start(std::clamp<i64>(call.positions.integer(request), 0, 1 << 30)),
        end(start + call.tokens),
        oldest(std::max(i64(0), start - call.window + 1)),
        value_offset(call.page_table.data ? call.capacity * call.width : 0),
        padded(round_up(call.width, kChains * kLanes)),
        stride(round_up(end - oldest, kBlockKeys)) {}

  void run() const {
    if (call.page_table.data && call.positions.integer(request) < 0) return fill(0.0f);
    const bool is_whole = holds_every_key();
    if (is_whole || call.page_table.data) store_new_tokens();
    if (is_whole) attend();
    else fill(NAN);
  }

 private:
  // -1 if the position has none.
  i64 page_of(i64 position) const {
    const i64 column = position / call.capacity;
    const i64 page = column < call.table_columns ? call.page_table.integer(request * call.table_columns + column) : -1;
    return page < 0 || page >= call.pages ? -1 : page;
  }

  bool holds_every_key() const {
    if (!call.page_table.data) return end - oldest <= call.capacity;
    for (i64 column = oldest / call.capacity; column * call.capacity < end; ++column) {
      if (page_of(column * call.capacity) < 0) return false;
    }
    return true;
  }

  void fill(float value) const {
    for (i64 i = 0; i < rows * call.width; ++i)
      call.out.set(place_of(call.heads, i / call.width / group, head_of(i / call.width)) + i % call.width, value);
  }

  void store_new_tokens() const {
    std::vector<float> head(call.width);
    for (i64 token = 0; token < call.tokens; ++token) {
      if (call.page_table.data && page_of(start + token) < 0) continue;
      prepare(call.k, call.k_norm, call.key_heads, token, key_head, head.data());
      call.key_cache.write(slot_of(start + token), call.width, head.data());
      call.v.read(place_of(call.key_heads, token, key_head), call.width, head.data());
      call.value_cache.write(slot_of(start + token) + value_offset, call.width, head.data());
    }
  }

  void attend() const {
    std::vector<float> weights = scores(), sums(rows * padded), block(kBlockKeys * padded);
    for (i64 row = 0; row < rows; ++row) to_shares(row, &weights[row * stride]);
    for (i64 first = oldest; first < end; first += kBlockKeys) {
      read_block(call.value_cache, value_offset, first, block.data());
      for (i64 row = 0; row < rows; ++row) {
        const i64 from = std::max(first, first_seen(row)), to = std::min(first + kBlockKeys, seen_end(row));
        if (from < to)
          add_values(&weights[row * stride + from - oldest], &block[(from - first) * padded], to - from,
                     &sums[row * padded]);
      }
    }
    for (i64 row = 0; row < rows; ++row)
      call.out.write(place_of(call.heads, row / group, head_of(row)), call.width, &sums[row * padded]);
  }

  // A head's part of a page is too short for the processor to find its stride.
  void prefetch_block(const Tensor& cache, i64 offset, i64 first) const {
    const i64 element_bytes = cache.type == Tensor::float32 ? 4 : 2;
    const i64 keys = std::min({i64(kBlockKeys), end - first, call.capacity - first % call.capacity});
    const u8* start = static_cast<const u8*>(cache.data) + (slot_of(first) + offset) * element_bytes;
    for (i64 byte = 0; byte < keys * call.width * element_bytes; byte += 64) __builtin_prefetch(start + byte, 0, 2);
  }

  // The keys or values of up to kBlockKeys positions. Rows past the last position keep what they held.
  void read_block(const Tensor& cache, i64 offset, i64 first, float* block) const {
    const i64 last = std::min(first + kBlockKeys, end);
    if (last < end) prefetch_block(cache, offset, last);
    else prefetch_block(call.value_cache, value_offset, oldest);
    for (i64 position = first; position < last;) {
      const i64 slot = slot_of(position) + offset;
      const i64 neighbours = std::min(last - position, call.capacity - position % call.capacity);
      for (i64 i = 0; i < neighbours; ++i, ++position)
        cache.read(slot + i * call.width, call.width, block + (position - first) * padded);
    }
  }

  void add_values(const float* weights, const float* values, i64 count, float* sums) const {
    for (i64 column = 0; column < padded; column += kChains * kLanes) {
      Floats own[kChains];
      for (int i = 0; i < kChains; ++i) own[i] = floats_at(sums + column + i * kLanes);
      for (i64 key = 0; key < count; ++key) {
        for (int i = 0; i < kChains; ++i)
          own[i] += weights[key] * floats_at(values + key * padded + column + i * kLanes);
      }
      for (int i = 0; i < kChains; ++i) store(sums + column + i * kLanes, own[i]);
    }
  }

  i64 head_of(i64 row) const { return key_head * group + row % group; }

  i64 place_of(i64 heads, i64 token, i64 head) const {
    return ((request * call.tokens + token) * heads + head) * call.width;
  }

  i64 slot_of(i64 position) const {
    const i64 head = (call.page_table.data ? page_of(position) : request) * call.key_heads + key_head;
    return ((call.page_table.data ? 2 * head : head) * call.capacity + position % call.capacity) * call.width;
  }

  i64 first_seen(i64 row) const { return std::max(oldest, start + row / group - call.window + 1); }

  i64 seen_end(i64 row) const { return call.is_causal ? start + row / group + 1 : end; }

  // A head of q or k, with its norm and its rotation.
  void prepare(const Tensor& source, const Tensor& norm, i64 heads, i64 token, i64 head, float* out) const {
    const i64 first = place_of(heads, token, head), width = call.width;
    source.read(first, width, out);
    if (norm.data) {
      const i64 before = call.norms_whole_tokens ? head * width : 0;
      const float inverse =
          inverse_rms(source, first - before, call.norms_whole_tokens ? heads * width : width, call.eps);
      for (i64 i = 0; i < width; ++i) out[i] = source.rounded(out[i] * inverse * norm[before + i]);
    }
    const i64 own_row = call.page_table.data ? token : std::min(start + token, call.table_rows - 1);
    const i64 table_row = request % call.tables * call.table_rows + own_row;
    for (i64 i = 0; i < call.angles; ++i) {
      const float cos = call.cos[table_row * call.angles + i], sin = call.sin[table_row * call.angles + i];
      const float low = out[i], high = out[call.angles + i];
      out[i] = source.rounded(low * cos - high * sin), out[call.angles + i] = source.rounded(high * cos + low * sin);
    }
  }

  // [row][position - oldest], with -infinity for what a row does not see.
  std::vector<float> scores() const {
    std::vector<float> queries(rows * padded), block(kBlockKeys * padded), scores(rows * stride);
    for (i64 row = 0; row < rows; ++row)
      prepare(call.q, call.q_norm, call.heads, row / group, head_of(row), &queries[row * padded]);
    for (i64 first = oldest; first < end; first += kBlockKeys) {
      read_block(call.key_cache, 0, first, block.data());
      for (i64 row = 0; row < rows; ++row) {
        for (int key = 0; key < kBlockKeys; key += 8)
          score_eight(&queries[row * padded], &block[key * padded], &scores[row * stride + first - oldest + key]);
      }
    }
    for (i64 row = 0; row < rows; ++row) {
      float* own = &scores[row * stride];
      std::fill(own, own + first_seen(row) - oldest, -INFINITY);
      std::fill(own + seen_end(row) - oldest, own + stride, -INFINITY);
    }
    return scores;
  }

  TM_INLINE void score_eight(const float* query, const float* keys, float* scores) const {
    Floats sums[2][4] = {};
    for (i64 column = 0; column < padded; column += kLanes) {
#pragma GCC unroll 8
      for (int i = 0; i < 8; ++i)
        sums[i / 4][i % 4] += floats_at(query + column) * floats_at(keys + i * padded + column);
    }
    for (int i = 0; i < 2; ++i) store(scores + 4 * i, float(call.scale) * sum_lanes_of_each(sums[i]));
  }

  void to_shares(i64 row, float* scores) const {
    Floats largests = floats_at(scores);
    for (i64 i = kLanes; i < stride; i += kLanes)
      largests = floats_at(scores + i) > largests ? floats_at(scores + i) : largests;
    float largest = largests[0];
    for (int i = 1; i < kLanes; ++i) largest = std::max(largest, largests[i]);
    double total = call.sinks.data ? std::exp(call.sinks[head_of(row)] - largest) : 0.0;
    for (i64 first = 0; first < stride; first += kBlockKeys) {
      Floats sums = {};
      for (i64 i = first; i < first + kBlockKeys; i += kLanes) {
        const Floats weights = exp_of(floats_at(scores + i) - largest);
        store(scores + i, weights);
        sums += weights;
      }
      total += sum_lanes(sums);
    }
    const float inverse = 1.0 / total;
    for (i64 i = 0; i < stride; ++i) scores[i] *= inverse;
  }

  const AttentionCall& call;
  const i64 request, key_head, group, rows;
  const i64 start, end;  // the new tokens' positions
  const i64 oldest;      // that any of them sees
  const i64 value_offset;
  const i64 padded, stride;  // the floats of a head, and of a row's scores
};

}  // namespace
