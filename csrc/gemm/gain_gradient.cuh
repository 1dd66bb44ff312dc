// The last step to the gradient of a route's weight, which also applies to the second product's bias.
#pragma once

#include "common/half.cuh"
#include "routing/routing.cuh"

struct GainGradient {
  float* out;         // by route
  const u16* of_out;  // the layer's, by token
  i64 of_out_stride;
  const void* bias;  // [experts, hidden]; null if there is none, or the weights do not apply to it
  FloatType bias_type;
  int hidden;

  // A whole warp calls it, kLanes for each route. `sum` is the lane's share of what came through the activations.
  template <typename H, int kLanes>
  TM_DEVICE void finish(const Routing& routing, int route, bool is_routed, float sum) const {
    const int lane = lane_id() % kLanes;
    if (bias && is_routed) {
      const u16* row = of_out + route / routing.top_k * of_out_stride;
      const i64 first_bias = i64(routing.expert_of(route)) * hidden;
      for (int column = 8 * lane; column < hidden; column += 8 * kLanes) {
        const Eight<H> incoming(__ldcg(reinterpret_cast<const uint4*>(row + column)));
        float biases[8];
        load_floats(biases, bias, bias_type, [&](int i) { return first_bias + column + i; });
#pragma unroll
        for (int i = 0; i < 8; ++i) sum = fmaf(incoming.values[i], biases[i], sum);
      }
    }
    sum = warp_sum<kLanes>(sum);
    if (lane == 0 && route < routing.routes) out[route] = sum;
  }
};
