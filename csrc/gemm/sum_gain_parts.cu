// The gradient of each route's weight, from the parts that grouped/step_back.cuh left. Eight lanes take one route, and
// always add its parts in the same order.
#include "gemm/gain_gradient.cuh"
#include "settings.cuh"

struct Params {
  Routing routing;
  const int* positions;  // by route
  const float4* parts;   // [position][slab]
  GainGradient of_gains;
  int slabs;
};

constexpr int kRouteLanes = 8;

extern "C" __global__ void __launch_bounds__(256) sum_gain_parts(const __grid_constant__ Params p) {
  follow_previous_kernel();
  const int route = blockIdx.x * (blockDim.x / kRouteLanes) + threadIdx.x / kRouteLanes;
  const int position = route < p.routing.routes ? __ldcg(p.positions + route) : -1;
  float sum = 0.0f;
  for (int slab = threadIdx.x % kRouteLanes; position >= 0 && slab < p.slabs; slab += kRouteLanes) {
    const float4 four = __ldcg(p.parts + i64(position) * p.slabs + slab);
    sum += (four.x + four.y) + (four.z + four.w);
  }
  p.of_gains.finish<Half<settings::kDtype>, kRouteLanes>(p.routing, route, position >= 0, sum);
}
