import copy

import pytest
import torch
from models import tiny_model
from reference import LIMITS, Layer, Scheme, error

import torch_marlin as tm


def gradients(function, *inputs):
    inputs = [tensor.detach().requires_grad_(tensor.is_floating_point()) for tensor in inputs]
    output = function(*inputs)
    direction = torch.linspace(-1, 2, output.numel(), device=output.device).bfloat16().view_as(output)
    return torch.autograd.grad((output * direction).sum(), [tensor for tensor in inputs if tensor.requires_grad])


@pytest.mark.parametrize(
    "options",
    [{"activation": name} for name in ("silu", "gelu", "gelu_tanh", "relu2")]
    + [{"activation": name, "limit": 0.7} for name in ("swiglu_clamp", "swiglu_oai", "swiglu_step")]
    + [{"apply_router_weight_on_input": True}],
    ids=str,
)
def test_experts(device, options):
    layer = Layer(device, scheme=Scheme(orders=1), bias=torch.float32, **options)
    x, ids, weights = layer.inputs(9, dtype=torch.float32 if device == "cpu" else torch.bfloat16)
    ids[0], ids[1, 0] = 2, -1
    want = gradients(layer.want, x.float(), ids, weights)
    for module in (layer.module, torch.compile(layer.module, fullgraph=True, backend="aot_eager")):
        for got, expected in zip(gradients(module, x, ids, weights), want, strict=True):
            assert error(got, expected) < LIMITS[x.dtype]


def test_grouped_product(device):
    layer = Layer(device, bias=torch.float32)
    x, ids, gains = layer.inputs(9, dtype=torch.float32 if device == "cpu" else torch.bfloat16)
    ids[1, 0] = -1
    weight, bias = layer.module.gate_up.with_gating(False), layer.module.gate_up_bias
    tables = tm.ops.moe_align_block_size(ids, 16, 4)

    def ours(x, gains):
        return tm.ops.moe_wna16_marlin_gemm(x, weight, *tables, 16, top_k=2, bias=bias, topk_weights=gains)

    def plain(x, gains):
        y = torch.einsum("tk,tsnk->tsn", x, weight.dequantize()[ids]) + bias[ids]
        return (y * (gains * (ids >= 0))[..., None]).flatten(0, 1)

    for function in (ours, torch.compile(ours, fullgraph=True, backend="aot_eager")):
        for got, want in zip(gradients(function, x, gains), gradients(plain, x.float(), gains), strict=True):
            assert error(got, want) < LIMITS[x.dtype]


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
@pytest.mark.parametrize("renormalize", [False, True])
def test_router(device, scoring, renormalize):
    def plain(logits):
        best = (logits.sigmoid() if scoring == "sigmoid" else logits.softmax(-1)).topk(3).values
        return 2.5 * best / (best.sum(-1, keepdim=True) if renormalize else 1)

    logits, options = torch.randn(5, 8, device=device), {"scoring": scoring, "renormalize": renormalize, "scale": 2.5}
    torch.testing.assert_close(
        gradients(lambda x: tm.ops.topk_route(x, 3, **options)[1], logits), gradients(plain, logits)
    )


@pytest.mark.parametrize("compiled", [False, True])
def test_gradient_is_refused_not_lost(compiled):
    layer = Layer("cpu", bias=torch.float32)
    layer.module.down_bias.requires_grad_()
    module = torch.compile(layer.module, backend="aot_eager", fullgraph=True) if compiled else layer.module
    y = module(*layer.inputs(3))
    with pytest.raises(RuntimeError, match="fused_moe's down_bias has no gradient"):
        y.sum().backward()


class Lora(torch.nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base
        self.a = torch.nn.Parameter(torch.randn(base.in_features, 4) / 14)
        self.b = torch.nn.Parameter(torch.zeros(4, base.out_features))

    def forward(self, x):
        return self.base(x) + x @ self.a @ self.b


def test_lora_trains_and_matches_a_dense_model():
    dense, ids = tiny_model("qwen3_moe").requires_grad_(False), torch.randint(128, (2, 16))
    packed = tm.quantize_model(copy.deepcopy(dense), "int4", 32, linears=True, progress=False)
    for name, layer in packed.named_modules():
        if isinstance(layer, tm.nn.Linear):
            dense.get_submodule(name).weight.copy_(layer.weight.dequantize())
        if isinstance(layer, tm.nn.Experts):
            torch._foreach_copy_(list(dense.get_submodule(name).parameters()), layer.dequantize())
    adapters = []
    for model in (dense, packed):
        torch.manual_seed(1)
        attention = model.model.layers[0].self_attn
        adapters.append(Lora(attention.v_proj))
        attention.v_proj = adapters[-1]
        model(ids, labels=ids).loss.backward()
    assert error(adapters[1].b.grad, adapters[0].b.grad) < 1e-4

    optimizer, losses = torch.optim.Adam([adapters[1].a, adapters[1].b], 0.02), []
    for _ in range(25):
        optimizer.zero_grad()
        losses.append(packed(ids, labels=ids).loss)
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] - 0.5
