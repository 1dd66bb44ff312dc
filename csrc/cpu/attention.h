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
        value_offset(call.page_table.data ? call.capacity * call.width : 0) {}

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
    std::vector<float> weights = scores(), sums(rows * call.width), value(call.width);
    for (i64 row = 0; row < rows; ++row) to_shares(row, &weights[row * (end - oldest)]);
    for (i64 position = oldest; position < end; ++position) {
      call.value_cache.read(slot_of(position) + value_offset, call.width, value.data());
      for (i64 row = 0; row < rows; ++row) {
        if (!sees(row, position)) continue;
        const float weight = weights[row * (end - oldest) + position - oldest];
        for (i64 i = 0; i < call.width; ++i) sums[row * call.width + i] += weight * value[i];
      }
    }
    for (i64 row = 0; row < rows; ++row)
      call.out.write(place_of(call.heads, row / group, head_of(row)), call.width, &sums[row * call.width]);
  }

  i64 head_of(i64 row) const { return key_head * group + row % group; }

  i64 place_of(i64 heads, i64 token, i64 head) const {
    return ((request * call.tokens + token) * heads + head) * call.width;
  }

  i64 slot_of(i64 position) const {
    const i64 head = (call.page_table.data ? page_of(position) : request) * call.key_heads + key_head;
    return ((call.page_table.data ? 2 * head : head) * call.capacity + position % call.capacity) * call.width;
  }

  bool sees(i64 row, i64 position) const {
    if (call.tokens == 1) return true;
    const i64 own = start + row / group;
    return position > own - call.window && (position <= own || !call.is_causal);
  }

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

  // [row][position - oldest]
  std::vector<float> scores() const {
    std::vector<float> queries(rows * call.width), key(call.width), scores(rows * (end - oldest));
    for (i64 row = 0; row < rows; ++row)
      prepare(call.q, call.q_norm, call.heads, row / group, head_of(row), &queries[row * call.width]);
    for (i64 position = oldest; position < end; ++position) {
      call.key_cache.read(slot_of(position), call.width, key.data());
      for (i64 row = 0; row < rows; ++row) {
        scores[row * (end - oldest) + position - oldest] =
            sees(row, position) ? float(call.scale) * dot(&queries[row * call.width], key.data(), call.width)
                                : -INFINITY;
      }
    }
    return scores;
  }

  void to_shares(i64 row, float* scores) const {
    const float largest = *std::max_element(scores, scores + end - oldest);
    double total = call.sinks.data ? std::exp(call.sinks[head_of(row)] - largest) : 0.0;
    for (i64 i = 0; i < end - oldest; ++i) total += scores[i] = std::exp(scores[i] - largest);
    for (i64 i = 0; i < end - oldest; ++i) scores[i] /= float(total);
  }

  const AttentionCall& call;
  const i64 request, key_head, group, rows;
  const i64 start, end;  // the new tokens' positions
  const i64 oldest;      // that any of them sees
  const i64 value_offset;
};

}  // namespace
