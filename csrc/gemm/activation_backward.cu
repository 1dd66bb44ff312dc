// The step between the two transposed products of an expert layer's backward pass. A warp takes one route. The widest
// tiles of the transposed down product take this step themselves: see grouped/step_back.cuh.
//
// `inner` is the output's gradient through the second product. On request the activations replace it.
#include "gemm/gain_gradient.cuh"
#include "gemm/slopes.cuh"
#include "settings.cuh"

using E = Epilogue<settings::Epilogue>;
using Step = ActivationStep<E>;

struct Params {
  Routing routing;
  const int* positions;  // by route
  FirstProduct first;
  Output inner;  // by position
  GainGradient of_gains;
  int keeps_activations;
};

constexpr int kRuns = 2, kPassColumns = 128 * kRuns;  // a run has four columns for each lane

extern "C" __global__ void __launch_bounds__(128) activation_backward(const __grid_constant__ Params p) {
  follow_previous_kernel();
  const int route = blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32, width = p.inner.width;
  if (route >= p.routing.routes) return;
  const int position = __ldcg(p.positions + route), expert = p.routing.expert_of(route);
  const float gain = p.routing.gain_of(route);

  float of_gain = 0.0f;
  // Each pass loads all that it needs first: its stores may alias the next one's loads.
  for (int first = 4 * lane_id(); position >= 0 && first < width; first += kPassColumns) {
    const i64 first_place = i64(position) * width + first;
    Step::Inner inners[kRuns] = {};
    Step::Products kept[kRuns] = {};
#pragma unroll
    for (int run = 0; run < kRuns && first + 128 * run < width; ++run) {
      inners[run] = Step::Inner::load(p.inner.data + first_place + 128 * run);
      kept[run] = Step::Products::load(p.first.products + Step::kParts * (first_place + 128 * run));
    }
#pragma unroll
    for (int run = 0; run < kRuns && first + 128 * run < width; ++run) {
      const i64 place = first_place + 128 * run;
      const Step::Results results = Step(p.inner, p.first, expert, first + 128 * run).run(kept[run], inners[run], gain);
      of_gain += results.of_gain;
      results.of_products.store(p.first.of_products + Step::kParts * place);
      if (p.keeps_activations) results.activations.store(p.inner.data + place);
    }
  }
  p.of_gains.finish<E::H, 32>(p.routing, route, position >= 0, of_gain);
}
