// Adds up each token's routes, slot by slot. Grid (runs of tokens, pieces of a row); a thread takes eight columns.
//
// With `reports` it runs beside the product that writes the routes, and takes each section of the columns as soon as
// that is finished. The routes are then still in L2, and once they are discarded they never reach memory.
#include "common/half.cuh"
#include "gemm/progress.cuh"
#include "settings.cuh"

using H = Half<settings::kDtype>;

struct Params {
  uint4* routes;  // [section][position][section_chunks]
  const int* positions;
  const uint4* residual;  // or null
  uint4* out;
  const int* reports;  // by section; or null
  const int* tile_count;
  int reports_per_tile;
  int section_chunks;
  int section_pieces;
  int row_chunks;
  int tokens;
  int top_k;
};

constexpr int kBatch = 8;  // slots whose loads are in flight, and the lanes that share a line of 128 bytes

// One thread's chunk of every route.
struct Column {
  const Params& p;
  uint4* first;

  TM_DEVICE uint4* at(u32 position) const {
    return reinterpret_cast<uint4*>(reinterpret_cast<u8*>(first) + u64(position) * u32(16 * p.section_chunks));
  }

  // Each lane of a line holds that of one slot.
  TM_DEVICE int load_position(int token, int first_slot) const {
    const int slot = first_slot + lane_id() % kBatch;
    return token < p.tokens && slot < p.top_k ? __ldcg(p.positions + token * p.top_k + slot) : -1;
  }

  TM_DEVICE void add_batch(float (&sums)[8], int own_position) const {
    int positions[kBatch];
    uint4 parts[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) positions[i] = __shfl_sync(kAllLanes, own_position, i);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (positions[i] >= 0) parts[i] = __ldcg(at(positions[i]));
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (positions[i] >= 0) Eight<H>(parts[i]).add_to(sums);
    }
  }

  TM_DEVICE void discard_batch(int own_position) const {
    if (own_position >= 0) discard_line(at(own_position) - lane_id() % kBatch);
  }
};

TM_DEVICE void wait_for_routes(const Params& p, int section) {
  if (!p.reports) return follow_previous_kernel();
  if (threadIdx.x == 0 && threadIdx.y == 0)
    await_reports(p.reports + section, __ldcg(p.tile_count) * p.reports_per_tile);
  __syncthreads();  // the other threads may read the section too
  release_next_kernel();
}

extern "C" __global__ void __launch_bounds__(128) sum_routes(const __grid_constant__ Params p) {
  const int section = blockIdx.y / p.section_pieces, chunk = blockIdx.y * blockDim.x + threadIdx.x;
  const int in_section = min(chunk, p.row_chunks - 1) - section * p.section_chunks;
  const Column column = {p, p.routes + i64(section) * p.tokens * p.top_k * p.section_chunks + in_section};
  const int token = blockIdx.x * blockDim.y + threadIdx.y, first_position = column.load_position(token, 0);
  const bool exists = token < p.tokens && chunk < p.row_chunks, has_whole_lines = p.row_chunks % kBatch == 0;
  const i64 place = i64(token) * p.row_chunks + chunk;
  wait_for_routes(p, section);

  const uint4 residual = p.residual && exists ? __ldcg(p.residual + place) : uint4{};
  float sums[8] = {};
#pragma unroll 1
  for (int slot = 0; slot < p.top_k; slot += kBatch)
    column.add_batch(sums, slot ? column.load_position(token, slot) : first_position);
  if (p.residual) Eight<H>(residual).add_to(sums);
  if (exists) p.out[place] = Eight<H>::pack(sums);
  __syncwarp();  // all lanes of a line have read it
#pragma unroll 1
  for (int slot = 0; exists && has_whole_lines && slot < p.top_k; slot += kBatch)
    column.discard_batch(slot ? column.load_position(token, slot) : first_position);
  // So that the product's end follows from this kernel's.
  if (blockIdx.x == gridDim.x - 1 && blockIdx.y == gridDim.y - 1) wait_for_previous_kernel();
}
