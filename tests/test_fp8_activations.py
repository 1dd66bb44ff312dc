"""The expert layer on the FP8 tensor cores."""

import pytest
import torch
from models import tiny_model
from reference import SCHEMES, Layer, Scheme, assert_right, moe, poison

import torch_marlin as tm
from torch_marlin._runtime.target import Target
from torch_marlin._warm_up import kernels_of

FP8_SCHEMES = [scheme for scheme in SCHEMES if scheme.format not in ("int8", "nvfp4") and not scheme.orders]
# Against a reference that rounds alike. A sum that differs in its last bits can still send an inner
# value to the next FP8 code, 6 to 12% away; when one in twenty does, that is 0.02.
SAME_ROUNDING = 0.02
# Against unquantized activations, for Gaussian weights: three roundings of 0.027 each, and the activation's gain.
ANY_ROUNDING = 0.06


def check(layer, inputs):
    poison(layer.device)
    y = layer.module(*inputs)
    assert y.dtype == inputs[0].dtype
    assert_right(y, layer.want(*inputs), SAME_ROUNDING)
    return y


@pytest.mark.parametrize("scheme", FP8_SCHEMES, ids=str)
def test_format(device, scheme):
    layer = Layer(device, hidden=384, scheme=scheme, activation_format="fp8")
    for tokens in (1, 2, 7, 40, 130, 700):
        check(layer, layer.inputs(tokens, dtype=torch.float16 if scheme.zeros else torch.bfloat16))


def test_one_wrong_token_fails_the_check():
    layer = Layer("cpu", activation_format="fp8")
    y = layer.module(*(inputs := layer.inputs(700)))
    y[350] /= 2
    with pytest.raises(AssertionError):
        assert_right(y, layer.want(*inputs), SAME_ROUNDING)


@pytest.mark.parametrize("activation", ["silu", "relu2"])
def test_routing_weights_on_the_input(device, activation):
    options = {"activation": activation, "activation_format": "fp8", "apply_router_weight_on_input": True}
    layer = Layer(device, 16, bias=torch.float32, **options)
    for tokens in (1, 4, 40, 700):
        check(layer, layer.inputs(tokens))


@pytest.mark.gpu
def test_many_items_and_every_width():
    layer = Layer("cuda", 80, 4096, 128, Scheme("int4", 128), activation_format="fp8")
    for tokens in (100, 1000):
        check(layer, layer.inputs(tokens, 4, skew=0.5))


@pytest.mark.gpu
@pytest.mark.parametrize("activation", ["silu", "relu2"])
def test_every_width_of_the_widest_tile(activation):
    """Expert e has 16 e + 7 tokens, and the last 400 more. Small batches of them get the same bits."""
    options = {"activation": activation, "activation_format": "fp8", "batch_invariant": True}
    layer = Layer("cuda", 10, 384, 384, Scheme("int4", 128), **options)
    counts = 16 * torch.arange(10) + 7
    counts[-1] += 400
    ids = torch.arange(10).repeat_interleave(counts).int().cuda()[:, None]
    x, _, weights = layer.inputs(len(ids), 1)
    y = check(layer, (x, ids, weights))
    pieces = zip(x.split(20), ids.split(20), weights.split(20), strict=True)
    assert torch.equal(torch.cat([layer.module(*piece) for piece in pieces]), y)


@pytest.mark.parametrize(("format", "tokens"), [("fp8", 2), ("int4", 100)])
def test_cost_in_accuracy(device, format, tokens):
    floats = (torch.randn(4, rows, 384, device=device) / 384**0.5 for rows in (768, 384))
    experts = tm.nn.Experts.from_float(*floats, format, activation_format="fp8")
    inputs = Layer(device, hidden=384).inputs(tokens)
    assert_right(experts(*inputs), moe(*inputs, *experts.dequantize()), ANY_ROUNDING)


@pytest.mark.parametrize("activation", ["swiglu_oai", "relu2"])
@pytest.mark.parametrize(("hidden", "inner"), [(320, 448), (96, 32), (2880, 288)])
def test_short_last_groups_and_biases(device, activation, hidden, inner):
    options = {"activation": activation, "activation_format": "fp8"}
    layer = Layer(device, 4, hidden, inner, Scheme("mxfp4"), bias=torch.bfloat16, **options)
    for tokens in (1, 2, 7, 200):
        x, ids, weights = layer.inputs(tokens)
        ids[1::3, 0] = -1
        check(layer, (x, ids, weights))


@pytest.mark.parametrize("tokens", [2, 50])
@pytest.mark.parametrize("layout", ["row", "col_tma", "packed", "packed_row"])
def test_input_that_is_already_quantized(device, tokens, layout):
    layer = Layer(device, hidden=640, activation_format="fp8")
    x, *routing = layer.inputs(tokens)
    codes, scales = tm.ops.per_token_group_quant(x, scale_layout=layout)
    floats = tm.ops.per_token_group_quant(x, ue8m0="packed" in layout)[1]
    y = layer.module(codes, *routing, scales)
    assert torch.equal(y, layer.module(codes, *routing, floats))
    if "packed" in layout:
        assert_right(y, moe(x, *routing, layer.gate_up, layer.down), ANY_ROUNDING)
    else:
        assert torch.equal(y, layer.module(x, *routing))
    compiled = torch.compile(layer.module, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(codes, *routing, scales), y)


@pytest.mark.parametrize("tokens", [2, 50])
def test_zero_and_poisoned_tokens(device, tokens):
    layer = Layer(device, activation_format="fp8")
    x, *routing = layer.inputs(tokens)
    clean = layer.module(x, *routing)
    for value in (0, torch.nan, torch.inf):
        x[1] = value
        y = layer.module(x, *routing)
        assert torch.equal(y[::2], clean[::2]) and (y[1].isnan().all() if value else not y[1].any())


def test_through_whole_models(tmp_path):
    model = tm.quantize_model(tiny_model("mixtral"), "int4", 32, activation_format="fp8", progress=False)
    tm.save_pretrained(model, tmp_path, progress=False)
    without = tm.from_pretrained(tmp_path, progress=False, torch_marlin=None)
    with_fp8 = tm.from_pretrained(tmp_path, activation_format="fp8", progress=False, torch_marlin=None)
    want, same, other = (each(torch.arange(8)[None]).logits for each in (model, with_fp8, without))
    assert torch.equal(same, want) and not torch.equal(other, want)


def test_refusals():
    for scheme in (Scheme("int8", 128), Scheme(orders=1)):
        with pytest.raises(ValueError, match="activation_format: 'fp8' needs weights"):
            Layer("cpu", scheme=scheme, activation_format="fp8")
    with pytest.raises(ValueError, match="activation_format: must be None, 'fp8' or 'fp8_token', got 'int8'"):
        Layer("cpu", activation_format="int8")
    layer = Layer("cpu", activation_format="fp8")
    x, *routing = layer.inputs(2)
    codes, scales = tm.ops.per_token_group_quant(x, 64)
    with pytest.raises(ValueError, match=r"x_scales: shape must be \[2, 2\], got \[2, 4\]"):
        layer.module(codes, *routing, scales)
    with pytest.raises(RuntimeError, match="activation_format: FP8 needs compute capability 8.9"):
        kernels_of(layer.module, torch.bfloat16, Target("sm_80", 108, 166912))
