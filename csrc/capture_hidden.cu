// target = hidden + residual, in any float types and strides. Grid (tokens, pieces of a row).
#include "choosing.cuh"

constexpr int kColumns = 4;  // of a thread

struct Params {
  Rows hidden, residual;  // the residual's data may be null
  Rows target;
  int columns;
};
static_assert(sizeof(Params) == TM_PARAMS_BYTES, "the launcher packs this struct");

extern "C" __global__ void __launch_bounds__(kThreads) capture_hidden(const __grid_constant__ Params p) {
  release_next_kernel();
  wait_for_previous_kernel();
  const int first = blockIdx.y * kColumns * kThreads + threadIdx.x;
  float hidden[kColumns], residual[kColumns];
  p.hidden.load(hidden, blockIdx.x, first, kThreads, p.columns);
  p.residual.load(residual, blockIdx.x, first, kThreads, p.columns);
  void* data = const_cast<void*>(p.target.data);
#pragma unroll
  for (int i = 0; i < kColumns; ++i) {
    if (first + i * kThreads >= p.columns) break;
    const i64 index = p.target.start(blockIdx.x) + (first + i * kThreads) * p.target.column_stride;
    const float value = p.residual.data ? hidden[i] + residual[i] : hidden[i];
    if (p.target.type == kFloat32) static_cast<float*>(data)[index] = value;
    else static_cast<u16*>(data)[index] = p.target.type == kFloat16 ? to_fp16(value) : to_bf16(value);
  }
}
