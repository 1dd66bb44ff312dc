// target = hidden + residual, in any float types and strides. Grid (tokens, pieces of a row).
#include "sampling/choosing.cuh"

constexpr int kColumns = 4;  // of a thread

struct Params {
  Rows hidden, residual;  // the residual's data may be null
  void* target;
  i64 target_row_stride, target_column_stride;
  FloatType target_type;
  int columns;
};

extern "C" __global__ void __launch_bounds__(kThreads) capture_hidden(const __grid_constant__ Params p) {
  release_next_kernel();
  wait_for_previous_kernel();
  const int first = blockIdx.y * kColumns * kThreads + threadIdx.x;
  float hidden[kColumns], residual[kColumns];
  p.hidden.load(hidden, blockIdx.x, first, kThreads, p.columns);
  p.residual.load(residual, blockIdx.x, first, kThreads, p.columns);
#pragma unroll
  for (int i = 0; i < kColumns; ++i) {
    if (first + i * kThreads >= p.columns) break;
    const i64 index = blockIdx.x * p.target_row_stride + (first + i * kThreads) * p.target_column_stride;
    const float value = p.residual.data ? hidden[i] + residual[i] : hidden[i];
    if (p.target_type == FloatType::float32) static_cast<float*>(p.target)[index] = value;
    else static_cast<u16*>(p.target)[index] = p.target_type == FloatType::float16 ? to_fp16(value) : to_bf16(value);
  }
}
