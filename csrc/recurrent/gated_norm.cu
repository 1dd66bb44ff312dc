// An RMS norm of each group of columns, with a gate before or after it. kLanes threads take a group of one token.
#include "recurrent/runs.cuh"
#include "settings.cuh"

using H = Half<settings::kDtype>;
constexpr int kThreads = 256, kLanes = settings::kLanes;

struct Groups {
  const uint4* data;
  i64 token_stride, group_stride;  // in chunks of eight

  TM_DEVICE const uint4* at(i64 token, int group) const { return data + token * token_stride + group * group_stride; }
};

struct Params {
  Groups x, gate;
  const void* weight;  // or null, for no norm
  uint4* out;
  i64 rows;  // tokens * groups
  FloatType weight_type;
  int weight_group_stride;
  int groups, chunks;
  float eps;
};

TM_DEVICE void apply_gate(Eight<H>& x, uint4 words) {
  const Eight<H> gate(words);
#pragma unroll
  for (int i = 0; i < 8; ++i) x.values[i] *= sigmoid(gate.values[i]) * (settings::kSilu ? gate.values[i] : 1.0f);
}

TM_DEVICE float group_sum(float value) {
  value = warp_sum<smaller(kLanes, 32)>(value);
  if constexpr (kLanes > 32) {
    __shared__ float by_warp[kThreads / 32];
    if (lane_id() == 0) by_warp[threadIdx.x / 32] = value;
    __syncthreads();  // every warp's sum is written
    value = 0.0f;
#pragma unroll
    for (int i = 0; i < kLanes / 32; ++i) value += by_warp[threadIdx.x / kLanes * (kLanes / 32) + i];
  }
  return value;
}

extern "C" __global__ void __launch_bounds__(kThreads) gated_norm(const __grid_constant__ Params p) {
  const i64 row = i64(blockIdx.x) * (kThreads / kLanes) + threadIdx.x / kLanes;
  const int group = row % p.groups, first = threadIdx.x % kLanes, end = row < p.rows ? p.chunks : 0;
  const uint4 *x = p.x.at(row / p.groups, group), *gate = p.gate.at(row / p.groups, group);
  const int first_weight = group * p.weight_group_stride;
  if (p.weight && first < end) {
    const int place = (first_weight + 8 * first) << (p.weight_type == FloatType::float32);
    prefetch_line(static_cast<const u16*>(p.weight) + place);
  }
  follow_previous_kernel();

  float squares = 0.0f;
  for (int chunk = first; chunk < end && p.weight; chunk += kLanes) {
    Eight<H> values(__ldca(x + chunk));
    if (settings::kGateFirst) apply_gate(values, __ldca(gate + chunk));
    else prefetch_line_to_l1(gate + chunk);
    squares += values.sum_of_squares();
  }
  const float factor = rsqrtf(group_sum(squares) / (8 * p.chunks) + p.eps);
  for (int chunk = first; chunk < end; chunk += kLanes) {
    Eight<H> values(__ldca(x + chunk));
    float weights[8];
    load_floats(weights, p.weight, p.weight_type, [&](int i) { return first_weight + 8 * chunk + i; });
    apply_gate(values, __ldca(gate + chunk));
#pragma unroll
    for (int i = 0; i < 8 && p.weight; ++i) values.values[i] *= factor * weights[i];
    p.out[row * p.chunks + chunk] = Eight<H>::pack(values.values);
  }
}
