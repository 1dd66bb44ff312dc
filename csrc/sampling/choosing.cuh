// Choosing from a row of scores: its best entry, or a draw. docs/speculative.md defines both.
#pragma once

#include "common/numbers.cuh"

constexpr int kThreads = 256;  // of a block that uses the block_ functions
constexpr int kBatch = 16;     // loads that a thread keeps in flight

// Rows [outer, inner, columns] of floats, with any strides.
struct Rows {
  const void* data;
  i64 outer_stride, inner_stride, column_stride;
  int inner;
  FloatType type;

  TM_DEVICE i64 start(u32 row) const { return row / inner * outer_stride + row % inner * inner_stride; }

  TM_DEVICE float at(u32 row, i64 column) const { return load_float(data, start(row) + column * column_stride, type); }

  TM_DEVICE void prefetch(u32 row, i64 column) const {
    prefetch_line(static_cast<const u16*>(data) +
                  ((start(row) + column * column_stride) << (type == FloatType::float32)));
  }

  // out[i] is column first + i * step. Columns from `end` on read as the last one.
  template <int kCount>
  TM_DEVICE void load(float (&out)[kCount], u32 row, int first, int step, int end) const {
    const i64 base = start(row);
    load_floats(out, data, type, [&](int i) { return base + min(first + i * step, end - 1) * column_stride; });
  }
};

// The larger of two entries is the better value, or at equal values the lower column. 0 is no entry.
TM_DEVICE u64 make_entry(float value, u32 column) { return u64(sort_key(value)) << 32 | ~column; }
TM_DEVICE float value_of(u64 entry) { return from_sort_key(entry >> 32); }
TM_DEVICE int column_of(u64 entry) { return ~u32(entry); }

TM_DEVICE bool is_finite(float value) { return fabsf(value) < infinity(); }

TM_DEVICE bool may_sample(float temperature, bool greedy) {
  return !greedy && temperature >= 0x1p-126f && is_finite(temperature);
}

TM_DEVICE float weight_of(float score, float best, float inverse_temperature) {
  return __expf((score - best) * inverse_temperature);
}

TM_DEVICE float pick_target(float uniform, float total) { return uniform > 0.0f ? uniform * total : 0.0f; }

TM_DEVICE u64 warp_max(u64 entry) {
  const u32 high = __reduce_max_sync(kAllLanes, u32(entry >> 32));
  return u64(high) << 32 | __reduce_max_sync(kAllLanes, entry >> 32 == high ? u32(entry) : 0);
}

// Gives every thread the warps' values, one in each of the first lanes and zero in the others.
template <typename T>
TM_DEVICE T across_warps(T value) {
  __shared__ T values[kThreads / 32];
  __syncthreads();  // an earlier call's readers are done
  if (lane_id() == 0) values[threadIdx.x / 32] = value;
  __syncthreads();
  return lane_id() < kThreads / 32 ? values[lane_id()] : T(0);
}

TM_DEVICE u64 block_max(u64 entry) { return warp_max(across_warps(warp_max(entry))); }
TM_DEVICE float block_sum(float value) { return warp_sum(across_warps(warp_sum(value))); }

struct Pick {
  int index;   // 0 if no weight is positive
  float rest;  // of the target, after the weights before the index
};

// Visits weights begin to end - 1 in order, fetching kAtOnce at a time. A few zeros may follow them.
template <int kAtOnce, typename Weight, typename Visit>
TM_DEVICE void visit_weights(Weight weight, int begin, int end, Visit visit) {
#pragma unroll 1
  for (int first = begin; first < end; first += kAtOnce) {
    float weights[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) weights[i] = weight(min(first + i, end - 1));
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) visit(first + i, first + i < end ? weights[i] : 0.0f);
  }
}

// The first i with a positive weight whose running sum passes uniform * total + rest, or else the last positive one.
template <int kAtOnce, typename Weight>
TM_DEVICE Pick block_pick(Weight weight, int count, float uniform, float rest) {
  const int run = ceil_div(count, kThreads), begin = min(int(threadIdx.x) * run, count), end = min(begin + run, count);
  float own = 0.0f;
  visit_weights<kAtOnce>(weight, begin, end, [&](int, float w) { own += w; });
  float through = own;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const float other = __shfl_up_sync(kAllLanes, through, distance);
    if (lane_id() >= distance) through += other;
  }
  const float before_lane = __shfl_up_sync(kAllLanes, through, 1),
              warps = across_warps(__shfl_sync(kAllLanes, through, 31));
  float sum = warp_sum(lane_id() < threadIdx.x / 32 ? warps : 0.0f) + (lane_id() ? before_lane : 0.0f);
  const float target = pick_target(uniform, warp_sum(warps)) + rest;

  // In the high word, every passing index outranks the others and ranks by lowness.
  u64 choice = 0;
  visit_weights<kAtOnce>(weight, begin, end, [&](int i, float w) {
    if (w > 0.0f)
      choice = max(choice, u64(sum + w > target ? ~u32(i) : u32(i) + 1) << 32 | __float_as_uint(target - sum));
    sum += w;
  });
  choice = block_max(choice);
  const u32 rank = choice >> 32;
  return {int(rank >> 31 ? ~rank : rank ? rank - 1 : 0), rank >> 31 ? __uint_as_float(u32(choice)) : infinity()};
}

// A long row is cut into chunks, and summarize_rows.cu or markov_scores.cu gives each of them this.
struct alignas(16) Summary {
  u64 best;
  float mass;  // the sum of the weights, relative to the chunk's own best
  float unused;
};

struct RowSummary {
  const Summary* chunks;
  int count;
  u64 best = 0;

  TM_DEVICE RowSummary(const Summary* chunks, int count) : chunks(chunks), count(count) {
    constexpr int kLoads = 8;
    for (int first = threadIdx.x; first < count; first += kLoads * kThreads) {
      u64 entries[kLoads];
#pragma unroll
      for (int i = 0; i < kLoads; ++i) entries[i] = __ldca(&chunks[min(first + i * kThreads, count - 1)].best);
#pragma unroll
      for (int i = 0; i < kLoads; ++i) best = max(best, entries[i]);
    }
    best = block_max(best);
  }

  // The sum of a chunk's weights, and that of the row's, if the row's best is finite.
  TM_DEVICE float mass(int chunk, float inverse_temperature) const {
    const uint4 words = __ldca(reinterpret_cast<const uint4*>(chunks + chunk));
    const float own = from_sort_key(words.y);
    return is_finite(own) ? __uint_as_float(words.z) * weight_of(own, value_of(best), inverse_temperature) : 0.0f;
  }

  TM_DEVICE float total(float inverse_temperature) const {
    float sum = 0.0f;
    for (int chunk = threadIdx.x; chunk < count; chunk += kThreads) sum += mass(chunk, inverse_temperature);
    return block_sum(sum);
  }
};
