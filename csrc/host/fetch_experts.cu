// Copies a call's experts: from host memory to their slots or to the call's own copy, and from slots to that copy.
//
// The products would read some weights more than once, and in runs too short to fill the link. blockIdx.y is the
// matrix, and each block takes its share of every move.
#include "host/moves.cuh"

struct Matrix {
  const uint4* packed;  // [experts], in host memory
  uint4* slots;
  uint4* copy;  // [experts]
  i64 expert_chunks;
};

struct Params {
  Matrix first, second;
  const Move* moves;
  const int* move_count;
  int gathers;  // the copy gets every expert, and not only those without a slot
  int early;    // it runs beside the previous kernel, which touches nothing of these matrices
};

extern "C" __global__ void __launch_bounds__(1024) fetch_experts(const __grid_constant__ Params p) {
  const Matrix& matrix = blockIdx.y ? p.second : p.first;
  if (!p.early) follow_previous_kernel();
  const int threads = gridDim.x * blockDim.x;
  const int count = __ldcg(p.move_count);
  i64 chunk = blockIdx.x * blockDim.x + threadIdx.x;  // it runs on from one expert into the next
  for (int number = 0; number < count; ++number) {
    if (chunk < matrix.expert_chunks) {
      const Move move = p.moves[number];
      const i64 place = move.expert * matrix.expert_chunks, slot = move.slot * matrix.expert_chunks;
      const uint4* source = move.is_held ? matrix.slots + slot : matrix.packed + place;
      for (; chunk < matrix.expert_chunks; chunk += threads) {
        const uint4 value = __ldcg(source + chunk);
        if (move.slot >= 0 && !move.is_held) matrix.slots[slot + chunk] = value;
        if (move.slot < 0 || p.gathers) matrix.copy[place + chunk] = value;
      }
    }
    chunk -= matrix.expert_chunks;
  }
  if (p.early) follow_previous_kernel();
}
