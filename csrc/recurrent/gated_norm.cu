// An RMS norm of each group of columns, with a gate before or after it. kLanes threads take a group of one token.
#include "recurrent/runs.cuh"
#include "settings.cuh"

using H = Half<settings::kDtype>;
constexpr int kThreads = 256, kLanes = settings::kLanes;

struct Groups {
  const uint4* data;
  i64 token_stride, group_stride;  // in chunks of eight

  TM_DEVICE const uint4* at(u32 token, u32 group) const { return data + token * token_stride + group * group_stride; }
};

struct Params {
  Groups x, gate;
  const uint4* weight;  // or null, for no norm
  uint4* out;
  int rows;  // tokens * groups
  FloatType weight_type;
  int weight_group_stride;  // in chunks of eight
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

TM_DEVICE const uint4* weights_at(const Params& p, int chunk) {
  return p.weight + (chunk << (p.weight_type == FloatType::float32));
}

// Eight columns on their way from memory.
struct Chunk {
  uint4 x = {}, gate = {}, weights[2] = {};

  TM_DEVICE float squares() const {
    Eight<H> values(x);
    if (settings::kGateFirst) apply_gate(values, gate);
    return values.sum_of_squares();
  }

  TM_DEVICE uint4 result(const Params& p, float factor) const {
    Eight<H> values(x);
    apply_gate(values, gate);
    const auto weigh = [&](const float* by) {
#pragma unroll
      for (int i = 0; i < 8; ++i) values.values[i] *= factor * by[i];
    };
    if (!p.weight) return Eight<H>::pack(values.values);
    float wide[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) wide[i] = __uint_as_float((&weights[i / 4].x)[i % 4]);
    if (p.weight_type == FloatType::float32) weigh(wide);
    else if (p.weight_type == FloatType::float16) weigh(Eight<Half<FloatType::float16>>(weights[0]).values);
    else weigh(Eight<Half<FloatType::bfloat16>>(weights[0]).values);
    return Eight<H>::pack(values.values);
  }
};

extern "C" __global__ void __launch_bounds__(kThreads) gated_norm(const __grid_constant__ Params p) {
  const u32 row = blockIdx.x * (kThreads / kLanes) + threadIdx.x / kLanes;
  const u32 token = row / p.groups, group = row % p.groups;
  const int first = threadIdx.x % kLanes, end = row < p.rows ? p.chunks : 0;
  const uint4 *x = p.x.at(token, group), *gate = p.gate.at(token, group);
  uint4* out = p.out + i64(row) * p.chunks;
  const int first_weight = group * p.weight_group_stride;
  if (p.weight && first < end && token == 0) prefetch_line(weights_at(p, first_weight + first));
  follow_previous_kernel();

  const auto load = [&](int chunk) {
    Chunk loaded = {__ldca(x + chunk), __ldca(gate + chunk)};
    const uint4* weights = weights_at(p, first_weight + chunk);
    if (p.weight) loaded.weights[0] = __ldca(weights);
    if (p.weight && p.weight_type == FloatType::float32) loaded.weights[1] = __ldca(weights + 1);
    return loaded;
  };
  // A thread keeps its first chunk. Only in the widest groups has it more, which it reads twice.
  const Chunk held = first < end ? load(first) : Chunk{};
  float squares = held.squares();
#pragma unroll 1
  for (int chunk = first + kLanes; kLanes == kThreads && chunk < end; chunk += kLanes) squares += load(chunk).squares();
  const float factor = rsqrtf(group_sum(squares) * fast_reciprocal(8 * p.chunks) + p.eps);
  if (first < end) out[first] = held.result(p, factor);
#pragma unroll 1
  for (int chunk = first + kLanes; kLanes == kThreads && chunk < end; chunk += kLanes)
    out[chunk] = load(chunk).result(p, factor);
}
