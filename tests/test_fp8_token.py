"""`activation_format="fp8_token"`: one scale a token, and weights rounded to FP8 with their groups' scales."""

import copy

import pytest
import torch
from models import tiny_model
from reference import SCHEMES, Layer, Scheme, assert_right, error, moe, poison, random_weight

import torch_marlin as tm

FITTING = [scheme for scheme in SCHEMES if scheme.format != "int8" and not scheme.orders]
TOKEN = {"activation_format": "fp8_token"}
# A rounding to E4M3 costs 0.027. A product has two, and a layer has five or six behind each term of its result.
PRODUCT_ROUNDING, LAYER_ROUNDING = 0.04, 0.075
# Between devices: in a product only the sums differ, and in a layer some inner values then take the next code.
SAME_PRODUCT, SAME_LAYER = 0.005, 0.02


def check(module, inputs, exact, limit, same):
    poison(inputs[0].device)
    y = module(*inputs)
    assert_right(y, exact, limit)
    assert error(y, exact) > 0.01  # it did round
    if y.is_cuda:
        assert_right(y.cpu(), copy.deepcopy(module).cpu()(*(each.cpu() for each in inputs)), same)


@pytest.mark.parametrize("scheme", FITTING, ids=str)
def test_every_format(device, scheme):
    dtype, width = torch.float16 if scheme.zeros else torch.bfloat16, {16: 336, 32: 352}.get(scheme.group_size, 384)
    layer = Layer(device, 4, width, width, scheme, **TOKEN)
    for tokens in (160, 680):
        inputs = layer.inputs(tokens, dtype=dtype)
        check(layer.module, inputs, layer.want(*inputs), LAYER_ROUNDING, SAME_LAYER)
    weight, matrix = random_weight((200, width), scheme, device)
    x, bias = (
        inputs[0] * torch.logspace(-2, 2, 680, device=device, dtype=dtype)[:, None],
        torch.randn(200, device=device),
    )
    check(tm.nn.Linear(weight, bias, True, **TOKEN), [x], x.float() @ matrix.T + bias, PRODUCT_ROUNDING, SAME_PRODUCT)


@pytest.mark.parametrize("options", [{}, {"activation": "relu2", "apply_router_weight_on_input": True}], ids=str)
def test_biases_and_skipped_routes(device, options):
    expert_map = torch.tensor([2, -1, 0, 1], device=device)
    layer = Layer(device, 3, bias=torch.float32, expert_map=expert_map, **TOKEN, **options)
    inputs = layer.inputs(300)
    check(layer.module, inputs, layer.want(*inputs), LAYER_ROUNDING, SAME_LAYER)


@pytest.mark.gpu
def test_long_rows_and_many_items():
    weight, matrix = random_weight((136, 17024), Scheme("int4", 128), "cuda")
    x = torch.randn(600, 17024, device="cuda").bfloat16()
    check(tm.nn.Linear(weight, None, True, **TOKEN), [x], x.float() @ matrix.T, PRODUCT_ROUNDING, 2 * SAME_PRODUCT)
    layer = Layer("cuda", 80, 4096, 128, Scheme("int4", 128), **TOKEN)
    inputs = layer.inputs(2000, 4, skew=0.5)
    assert_right(layer.module(*inputs), layer.want(*inputs), LAYER_ROUNDING)


def test_a_few_tokens_are_not_rounded_unless_batch_invariant(device):
    layer = Layer(device)
    weights, inputs = (layer.module.gate_up, layer.module.down), layer.inputs(160)
    few = [each[:159] for each in inputs]
    assert torch.equal(tm.nn.Experts(*weights, **TOKEN)(*few), layer.module(*few))
    assert not torch.equal(tm.nn.Experts(*weights, **TOKEN)(*inputs), layer.module(*inputs))
    invariant = tm.nn.Experts(*weights, batch_invariant=True, **TOKEN)
    assert torch.equal(
        invariant(*(each[:1] for each in inputs)), invariant(*(each.repeat(5, 1) for each in inputs))[:1]
    )

    weight, x = random_weight((8192, 256), device=device)[0], layer.inputs(512)[0]
    assert torch.equal(tm.ops.marlin_gemm(x[:511], weight, **TOKEN), tm.ops.marlin_gemm(x[:511], weight))
    assert not torch.equal(tm.ops.marlin_gemm(x, weight, **TOKEN), tm.ops.marlin_gemm(x, weight))
    alone = tm.ops.marlin_gemm(x[:1], weight, batch_invariant=True, **TOKEN)
    assert torch.equal(alone, tm.ops.marlin_gemm(x, weight, batch_invariant=True, **TOKEN)[:1])


def test_cost_in_accuracy(device):
    floats = (torch.randn(4, rows, 384, device=device) / 384**0.5 for rows in (768, 384))
    experts, inputs = tm.nn.Experts.from_float(*floats, **TOKEN), Layer(device, hidden=384).inputs(160)
    assert_right(experts(*inputs), moe(*inputs, *experts.dequantize()), 0.07)


def test_zero_and_poisoned_tokens(device):
    layer = Layer(device, **TOKEN)
    x, *routing = layer.inputs(160)
    clean = layer.module(x, *routing)
    for value in (0, torch.nan, torch.inf):
        x[1] = value
        y = layer.module(x, *routing)
        assert torch.equal(y[::2], clean[::2]) and (y[1].isnan().all() if value else not y[1].any())


def test_compiled_and_with_gradients(device):
    layer = Layer(device, **TOKEN)
    plain, compiled = (
        tm.nn.Experts(layer.module.gate_up, layer.module.down),
        torch.compile(layer.module, fullgraph=True, dynamic=True, backend="aot_eager"),
    )
    for tokens in (5, 200):
        x, *routing = layer.inputs(tokens)
        assert torch.equal(y := compiled(x.requires_grad_(), *routing), layer.module(x, *routing))
        assert torch.equal(*(torch.autograd.grad(each, x, x.detach())[0] for each in (y, plain(x, *routing))))


def test_through_whole_models(tmp_path):
    model = tm.quantize_model(tiny_model("mixtral"), "int4", 32, progress=False, **TOKEN)
    tm.save_pretrained(model, tmp_path, progress=False)
    rounded = tm.from_pretrained(tmp_path, progress=False)
    plain = tm.from_pretrained(tmp_path, progress=False, torch_marlin=None)
    want, same, other = (each(torch.arange(1024).view(16, 64) % 100).logits for each in (model, rounded, plain))
    assert torch.equal(same, want) and not torch.equal(other, want)


def test_refusals():
    for scheme in (Scheme("int8", 128), Scheme(orders=1)):
        with pytest.raises(ValueError, match="activation_format: 'fp8_token' needs weights"):
            tm.nn.Linear(random_weight((8, 256), scheme)[0], **TOKEN)
    with pytest.raises(ValueError, match="activation_format: must be None or 'fp8_token', got 'fp8'"):
        tm.nn.Linear(random_weight((8, 256))[0], activation_format="fp8")
    layer = Layer("cpu", **TOKEN)
    x, *routing = layer.inputs(2)
    codes, scales = tm.ops.per_token_group_quant(x)
    with pytest.raises(ValueError, match="x_scales: quantized input needs activation_format='fp8'"):
        layer.module(codes, *routing, scales)
