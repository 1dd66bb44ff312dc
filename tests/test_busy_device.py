"""The kernels must give the same bits while another stream competes for the SMs."""

import pytest
import torch
from reference import Layer, Scheme, random_weight
from test_attention import Heads
from test_pages import filled

import torch_marlin as tm

pytestmark = pytest.mark.gpu


def test_a_decoder_layer_beside_large_products():
    x = torch.randn(40, 2048, device="cuda").bfloat16()
    weight, _ = random_weight((256, 2048), device="cuda")
    paged = filled(Heads(), [3000], 1, torch.bfloat16, "cuda")
    layers = [Layer("cuda", 8, scheme=Scheme("int4", 128), activation_format=each) for each in (None, "fp8")]
    inputs = [layers[0].inputs(tokens) for tokens in (1, 600)]

    def run():
        outs = [tm.ops.marlin_gemm(x, weight), paged.step([3000], 1), *tm.ops.fused_router(x[:1], x, 8)[:3]]
        return outs + [layer.module(*each) for layer in layers for each in inputs]

    alone = run()
    large = torch.randn(8192, 8192, device="cuda").bfloat16()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(60):
            large @ large
    for _ in range(5):
        assert all(map(torch.equal, run(), alone))
    torch.cuda.synchronize()
