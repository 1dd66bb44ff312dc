// A row's k best entries and its log-sum-exp, after summarize_rows.cu.
//
// Grid (rows, chunks) first keeps each chunk's k best. A chunk whose best entry is not among the
// k best of the chunks' has none to give, and is not read again. Grid (rows) then merges them.
#include "sampling/choosing.cuh"

constexpr int kMaxK = 64;

struct Params {
  Rows logits;
  const Summary* summaries;
  u64* kept;  // [rows, k, chunks]: the best come first, so that the merge finds a high threshold
  float* values;
  i64* ids;
  float* lse;
  int columns, chunk_columns, chunks;
  int k;
  int merging;
};

struct Selection {
  u64 top[kMaxK];  // the best so far, in order
  u64 quad_best[kThreads / 4];
  u64 survivors[kThreads * (kBatch + 1)];
  u64 threshold;
  int count;

  // No entry below the k-th best of the quads' bests can matter. The few others are ranked by counting.
  TM_DEVICE void add(const u64 (&entries)[kBatch], int k) {
    const u64 old = threadIdx.x < k ? top[threadIdx.x] : 0;
    u64 best = old;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) best = max(best, entries[i]);
    best = max(best, __shfl_xor_sync(kAllLanes, best, 1));
    best = max(best, __shfl_xor_sync(kAllLanes, best, 2));
    if (threadIdx.x % 4 == 0) quad_best[threadIdx.x / 4] = best;
    if (threadIdx.x == 0) threshold = 1, count = 0;
    __syncthreads();
    int rank = 0;
#pragma unroll
    for (int i = threadIdx.x % 4; i < kThreads / 4; i += 4) rank += quad_best[i] > best;
    rank += __shfl_xor_sync(kAllLanes, rank, 1);
    rank += __shfl_xor_sync(kAllLanes, rank, 2);
    if (rank == k - 1 && best && threadIdx.x % 4 == 0) threshold = best;
    __syncthreads();
    if (old >= threshold) survivors[atomicAdd(&count, 1)] = old;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (entries[i] >= threshold) survivors[atomicAdd(&count, 1)] = entries[i];
    }
    __syncthreads();
    for (int i = threadIdx.x; i < count; i += kThreads) {
      int place = 0;
      for (int other = 0; other < count; ++other) place += survivors[other] > survivors[i];
      if (place < k) top[place] = survivors[i];
    }
    __syncthreads();
  }
};

extern "C" __global__ void __launch_bounds__(kThreads) topk_lse(const __grid_constant__ Params p) {
  __shared__ Selection selection;
  if (threadIdx.x < kMaxK) selection.top[threadIdx.x] = 0;
  release_next_kernel();
  wait_for_previous_kernel();
  const i64 row = blockIdx.x;
  const Summary* summaries = p.summaries + row * p.chunks;
  u64* kept = p.kept + row * p.chunks * p.k;
  u64 entries[kBatch];

  if (!p.merging) {
    const u64 own = __ldcg(&summaries[blockIdx.y].best);
    const int better = __syncthreads_count(threadIdx.x < p.chunks && __ldcg(&summaries[threadIdx.x].best) > own);
    const int end = min(int(blockIdx.y + 1) * p.chunk_columns, p.columns);
    for (int first = blockIdx.y * p.chunk_columns; better < p.k && first < end; first += kBatch * kThreads) {
      float values[kBatch];
      p.logits.load(values, row, first + threadIdx.x, kThreads, end);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int column = first + threadIdx.x + i * kThreads;
        entries[i] = column < end ? make_entry(values[i], column) : 0;
      }
      selection.add(entries, p.k);
    }
    if (threadIdx.x < p.k) kept[threadIdx.x * p.chunks + blockIdx.y] = selection.top[threadIdx.x];
    return;
  }

  for (int first = 0; first < p.chunks * p.k; first += kBatch * kThreads) {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int index = first + threadIdx.x + i * kThreads;
      entries[i] = index < p.chunks * p.k ? __ldcg(kept + index) : 0;
    }
    selection.add(entries, p.k);
  }
  if (threadIdx.x < p.k) {
    p.values[row * p.k + threadIdx.x] = value_of(selection.top[threadIdx.x]);
    p.ids[row * p.k + threadIdx.x] = column_of(selection.top[threadIdx.x]);
  }
  const RowSummary summary(summaries, p.chunks);
  const float best = value_of(summary.best), total = summary.total(1.0f);
  if (threadIdx.x == 0) p.lse[row] = is_finite(best) ? best + logf(total) : best;
}
