"""One call of each op, by token count, for the checks that all ops share."""

import torch
from reference import Layer, random_weight

import torch_marlin as tm


def _fused_moe(device):
    layer = Layer(device, 8, hidden=2880, inner=64, bias=torch.bfloat16, expert_map=torch.arange(9, device=device))
    module = layer.module
    options = {name: getattr(module, name) for name in ("gate_up_bias", "down_bias", "expert_map")}
    return lambda *inputs: tm.ops.fused_moe(*inputs, module.gate_up, module.down, **options), layer.inputs


def _topk_route(device):
    bias = torch.randn(16, device=device)
    options = {"scoring": "sigmoid", "correction_bias": bias, "groups": 4, "kept_groups": 2, "scale": 2.5}
    return lambda logits: tm.ops.topk_route(logits, 3, **options), lambda n: (torch.randn(n, 16, device=device),)


def _moe_align_block_size(device):
    return lambda ids: tm.ops.moe_align_block_size(ids, 16, 8), lambda n: (torch.randint(8, (n, 2), device=device),)


def _moe_wna16_marlin_gemm(device):
    layer = Layer(device)

    def inputs(tokens):
        x, ids, weights = layer.inputs(tokens)
        return x, weights, *tm.ops.moe_align_block_size(ids, 16, 4)

    def call(x, weights, *tables):
        return tm.ops.moe_wna16_marlin_gemm(x, layer.module.down, *tables, 16, top_k=2, topk_weights=weights)

    return call, inputs


def _marlin_gemm(device):
    weight, bias = random_weight((72, 96), device=device)[0], torch.randn(72, device=device)
    return lambda x: tm.ops.marlin_gemm(x, weight, bias), lambda n: (torch.randn(n, 96, device=device).bfloat16(),)


def _per_token_group_quant(device):
    def call(x):
        codes, scales = tm.ops.per_token_group_quant(x, scale_layout="col", ue8m0=True)
        return codes.view(torch.uint8), scales

    return call, lambda n: (torch.randn(n, 640, device=device).bfloat16(),)


# name -> device -> (function of the inputs, the inputs for a token count)
SAMPLES = {name: globals()[f"_{name}"] for name in tm.ops.__all__}
