// Changes the type of a run of floats. PyTorch's own kernel could not be repeated with the rest of a call's launches.
#include "common/numbers.cuh"

struct Params {
  const void* source;
  void* out;
  i64 length;
  FloatType source_type, out_type;
};

constexpr int kThreads = 256, kPasses = 16;

extern "C" __global__ void __launch_bounds__(kThreads) convert_floats(const __grid_constant__ Params p) {
  follow_previous_kernel();
  const i64 first = i64(blockIdx.x) * kThreads * kPasses + threadIdx.x;
  float values[kPasses];
  load_floats(values, p.source, p.source_type, [&](int pass) { return min(first + pass * kThreads, p.length - 1); });
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    if (first + pass * kThreads < p.length) store_float(p.out, first + pass * kThreads, p.out_type, values[pass]);
  }
}
