// Router logits to expert ids and routing weights. One warp takes one token.
#include "routing/choose.cuh"

struct Params {
  const void* logits;
  const void* correction_bias;  // or null
  Choices choices;
  Rule rule;
  FloatType logits_type, bias_type;
  int tokens;
};

extern "C" __global__ void __launch_bounds__(128) topk_route(const __grid_constant__ Params p) {
  extern __shared__ u32 memory[];
  const i64 token = blockIdx.x * blockDim.y + threadIdx.y;
  follow_previous_kernel();
  if (token >= p.tokens) return;
  choose_experts(p.rule, p.choices, token, memory + threadIdx.y * p.rule.warp_words(), [&](int expert) {
    return float2{load_float(p.logits, token * p.rule.experts + expert, p.logits_type),
                  load_float(p.correction_bias, expert, p.bias_type)};
  });
}
