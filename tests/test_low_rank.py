"""LoRA in inference: the ops' low-rank factors, and adapters under `generate`."""

import pytest
import torch
from generating import PROMPTS, assert_follows_the_model, keep_routing_columns, ours, packed, with_lora
from reference import LIMITS, Layer, Scheme, assert_right, poison, random_weight

import torch_marlin as tm
from torch_marlin import _activations
from torch_marlin._generation.kept import kept_for


def factors(lead, rank, columns, rows, dtype, device, size):
    a = torch.randn(*lead, rank, columns, device=device) / columns**0.5
    return a.to(dtype), (size * torch.randn(*lead, rank, rows, device=device) / rank**0.5).to(dtype)


@pytest.mark.parametrize(("tokens", "rank"), [(1, 16), (3, 5), (11, 40), (2, 70), (200, 16)])
@pytest.mark.parametrize("settled", [False, True])
def test_dense_products(device, dtype, tokens, rank, settled):
    x, norm = torch.randn(tokens, 2080, device=device).to(dtype), torch.rand(2080, device=device).to(dtype) + 0.5
    normed = torch.nn.functional.rms_norm(x.float(), (2080,), norm.float(), 1e-6)
    weights = [tm.quantize(torch.randn(rows, 2080, device=device) / 45, "int4", 32) for rows in (1096, 64, 72)]
    pairs = [
        factors((), own, 2080, weight.shape[0], dtype, device, 1)
        for own, weight in zip((rank, 1, 3), weights, strict=True)
    ]
    merged = [weight.dequantize() + b.float().T @ a.float() for weight, (a, b) in zip(weights, pairs, strict=True)]
    limit = 2 * LIMITS[dtype]  # the product is rounded before its term is added
    poison(device)
    q, k, v = tm.ops.fused_qkv(x, weights, norm_weight=norm, low_rank=[pairs[0], None, pairs[2]], settled=settled)
    for got, weight in ((q, merged[0]), (k, weights[1].dequantize()), (v, merged[2])):
        assert_right(got, normed @ weight.T, limit)
    got = tm.ops.fused_linear(x, weights[0], residual=q, scale=0.5, low_rank=pairs[0], settled=settled)
    assert_right(got, q + 0.5 * x.float() @ merged[0].T, limit)
    module = tm.nn.FusedLinear(weights[2].dequantize(dtype), low_rank=pairs[2])
    assert_right(module(x), x.float() @ merged[2].T, limit)


def adapted_reference(module, gate_up, down, x, ids, weights):
    first, second = module.dequantize()
    if gate_up:
        update = gate_up[1].float().mT @ gate_up[0].float()
        first = first + (torch.cat((update[:, 0::2], update[:, 1::2]), 1) if module.gate_up.gated else update)
    if down:
        second = second + down[1].float().mT @ down[0].float()
    settings, total = _activations.resolve(module.activation, module.alpha, module.limit), 0
    for expert in range(len(first)):
        inner = x.float() @ first[expert].T + (0 if module.gate_up_bias is None else module.gate_up_bias[expert])
        y = _activations.apply(inner, module.activation, *settings) @ second[expert].T
        y = y + (0 if module.down_bias is None else module.down_bias[expert])
        total = total + y * (weights.float() * (ids == expert)).sum(1, keepdim=True)
    return total


@pytest.mark.parametrize("tokens", [1, 5, 150])
@pytest.mark.parametrize(
    ("options", "ranks"),
    [
        ({}, (16, 16)),
        ({"activation": "swiglu_oai", "bias": torch.bfloat16, "scheme": Scheme("mxfp4")}, (35, 3)),
        ({"activation": "relu2"}, (4, 20)),
        ({}, (8, 0)),
        ({}, (0, 8)),
        ({}, (72, 8)),
    ],
    ids=["usual", "gpt-oss", "ungated", "first alone", "second alone", "high rank"],
)
def test_experts(device, dtype, tokens, options, ranks):
    layer = Layer(device, 8, 416, 352, **options)
    x, ids, weights = layer.inputs(tokens, dtype=dtype)
    ids[-1, 0] = -1
    matrices = layer.module.dequantize()
    pairs = [
        factors((8,), rank, each.shape[2], each.shape[1], dtype, device, each.std() * each.shape[2] ** 0.5)
        if rank
        else None
        for rank, each in zip(ranks, matrices, strict=True)
    ]
    module, want = tm.nn.LowRankExperts(layer.module, *pairs), adapted_reference(layer.module, *pairs, x, ids, weights)
    for residual in (None, x, x):  # the last is a repeated call
        poison(device)
        # The products are rounded before their terms are added.
        assert_right(
            module(x, ids, weights, residual=residual), want if residual is None else want + x, 3 * LIMITS[dtype]
        )


def test_more_columns_than_shared_memory_holds(kernels_on):
    device = kernels_on
    layer = Layer(device, 4, 8224, 64)
    x, ids, weights = layer.inputs(3, dtype=torch.bfloat16)
    first = layer.module.dequantize()[0]
    pair = factors((4,), 20, 8224, 128, x.dtype, device, first.std() * 8224**0.5)
    want = adapted_reference(layer.module, pair, None, x, ids, weights)
    assert_right(tm.nn.LowRankExperts(layer.module, pair)(x, ids, weights), want, 3 * LIMITS[x.dtype])
    a, b = (factor[0] for factor in pair)
    got = tm.ops.fused_linear(x, x.new_zeros(128, 8224), norm_weight=torch.ones_like(x[0]), low_rank=(a, b))
    want = torch.nn.functional.rms_norm(x.float(), (8224,), eps=1e-6) @ a.float().T @ b.float()
    assert_right(got, want, 2 * LIMITS[x.dtype])


def test_factors_come_in_pairs():
    x, weight = torch.randn(1, 64), random_weight((32, 64))[0]
    with pytest.raises(ValueError, match=r"b: shape must be \[4, 32\], got \[32, 4\]"):
        tm.ops.fused_linear(x, weight, low_rank=(torch.randn(4, 64), torch.randn(32, 4)))
    with pytest.raises(ValueError, match="b: both factors must be given together"):
        tm.ops.fused_linear(x, weight, low_rank=(torch.randn(4, 64), None))


@pytest.mark.parametrize(("family", "linears"), [("qwen3_moe", True), ("gpt_oss", False), ("glm4_moe", True)])
def test_generate_follows_an_adapter_as_it_trains(device, family, linears):
    model = packed(family, device, linears=linears, head_dim=64)
    outputs = [ours(model, PROMPTS, 6)]
    model = with_lora(model, rank_pattern={"k_proj": 7})
    prompts = [*PROMPTS, *torch.randint(128, (30, 5)).tolist()]
    for _ in range(2):
        for some in (prompts, PROMPTS):
            stats = assert_follows_the_model(model, some, 4)
            assert (stats.path, stats.cuda_graph) == ("fused", device == "cuda")
        outputs.append(ours(model, PROMPTS, 6))
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                parameter.data.neg_()
    assert outputs[0] != outputs[1] != outputs[2] and kept_for(model.get_base_model()).workspace[0].buffers.nbytes


def test_two_active_adapters(device):
    import peft

    model = with_lora(packed("qwen3_moe", device), target_parameters=None)
    model.add_adapter("other", peft.LoraConfig(r=3, target_modules=["q_proj", "o_proj"], init_lora_weights=False))
    model.base_model.set_adapter(["default", "other"])
    keep_routing_columns(model)
    assert assert_follows_the_model(model.get_base_model().eval(), PROMPTS, 4).path == "fused"
