// The parts of a counting sort of routes by expert.
//
// A piece is blockDim.x routes, and a block places a run of pieces. With few pieces it counts all routes itself, which
// costs less than a second launch or an exchange between blocks.
#pragma once

#include "routing/routing.cuh"

// Counts each expert's routes before piece `own`, and the rest.
// Returns the expert of this thread's route in that piece.
TM_DEVICE int count_routes(const Routing& routing, u32 pieces, u32 own, int* later, int* earlier) {
  for (int expert = threadIdx.x; expert < routing.experts; expert += blockDim.x) later[expert] = earlier[expert] = 0;
  routing.prefetch(own * blockDim.x + threadIdx.x);
  __syncthreads();
  follow_previous_kernel();
  constexpr int kBatch = 8;  // loads in flight
  int mine = -1;
  for (int first = 0; first < pieces; first += kBatch) {
    uint2 ids[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) ids[i] = routing.load_id((first + i) * blockDim.x + threadIdx.x);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i == pieces) break;
      const int expert = routing.local_expert(ids[i]);
      if (expert >= 0) atomicAdd((first + i < own ? earlier : later) + expert, 1);
      if (first + i == own) mine = expert;
    }
  }
  __syncthreads();
  return mine;
}

// The same for a block that has one piece, from what count_pieces.cu found. It has at least a thread for each expert.
TM_DEVICE int add_piece_counts(const Routing& routing, const int* piece_counts, int* later, int* earlier) {
  const int expert = threadIdx.x % routing.experts, stride = blockDim.x / routing.experts;
  if (threadIdx.x < routing.experts) later[expert] = earlier[expert] = 0;
  __syncthreads();
  follow_previous_kernel();
  const uint2 id = routing.load_id(blockIdx.x * blockDim.x + threadIdx.x);
  if (threadIdx.x < stride * routing.experts) {
    int before = 0, others = 0;
#pragma unroll 8
    for (int piece = threadIdx.x / routing.experts; piece < gridDim.x; piece += stride) {
      const int count = __ldcg(piece_counts + piece * routing.experts + expert);
      before += piece < blockIdx.x ? count : 0;
      others += piece < blockIdx.x ? 0 : count;
    }
    atomicAdd(earlier + expert, before);
    atomicAdd(later + expert, others);
  }
  __syncthreads();
  return routing.local_expert(id);
}

TM_DEVICE int2 warp_running_sum(int2 sum) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int x = __shfl_up_sync(kAllLanes, sum.x, distance), y = __shfl_up_sync(kAllLanes, sum.y, distance);
    if (lane_id() >= distance) sum = {sum.x + x, sum.y + y};
  }
  return sum;
}

// Calls visit(expert, count, routes before it, tiles before it) for each expert, one thread each,
// a tile being `tile_tokens` routes. Returns the number of tiles.
template <typename Visit>
TM_DEVICE int scan_experts(int experts, const int* later, const int* earlier, int tile_tokens, Visit visit) {
  __shared__ int2 warp_sums[32];
  const int warp = threadIdx.x / 32;
  int2 carry = {0, 0};
  for (int first = 0; first < experts; first += blockDim.x) {
    const int expert = first + threadIdx.x;
    const int count = expert < experts ? later[expert] + earlier[expert] : 0, tiles = ceil_div(count, tile_tokens);
    const int2 in_warp = warp_running_sum({count, tiles});
    if (lane_id() == 31) warp_sums[warp] = in_warp;
    __syncthreads();
    const int2 other = lane_id() < blockDim.x / 32 ? warp_sums[lane_id()] : int2{0, 0};
    const int routes_before =
        carry.x + __reduce_add_sync(kAllLanes, lane_id() < warp ? other.x : 0) + in_warp.x - count;
    const int tiles_before = carry.y + __reduce_add_sync(kAllLanes, lane_id() < warp ? other.y : 0) + in_warp.y - tiles;
    if (expert < experts) visit(expert, count, routes_before, tiles_before);
    carry = {carry.x + __reduce_add_sync(kAllLanes, other.x), carry.y + __reduce_add_sync(kAllLanes, other.y)};
    __syncthreads();  // warp_sums may be reused, and what visit wrote may be read
  }
  return carry.y;
}

// Takes the expert's next place, or gives -1. Warps take turns, which keeps an expert's routes in order.
TM_DEVICE int place_in_order(int expert, int* next) {
  const u32 peers = __match_any_sync(kAllLanes, expert);
  const int rank = __popc(peers & ((1u << lane_id()) - 1));
  int place = -1;
  for (int turn = 0; turn < blockDim.x / 32; ++turn) {
    if (turn == threadIdx.x / 32) {
      if (expert >= 0) place = next[expert] + rank;
      __syncwarp();
      if (expert >= 0 && rank == 0) next[expert] += __popc(peers);
    }
    __syncthreads();
  }
  return place;
}
