"""The widths, minima, superblocks and table beyond those of `SCHEMES`: rounding to them, and every product on them."""

import pytest
import torch
from reference import LIMITS, MORE_SCHEMES, Layer, Scheme, assert_right, error, random_weight
from stand_in import standing_in
from test_gradients import adapted, assert_same_gradients, random_factors
from turns import EVERYTHING

import torch_marlin as tm
from torch_marlin._weights.compensation import round_with_compensation
from torch_marlin._weights.weight import layout_for

each_scheme = pytest.mark.parametrize("scheme", MORE_SCHEMES, ids=str)
# On normal weights, n uniform steps over a group's range give about 1.2 / n at 32 columns, and 1.55 / n at 128.
ERRORS = {
    **{f"int{bits}": 1.9 / 2**bits for bits in (2, 3, 5, 6)},
    **{f"affine{bits}": 1.25 / (2**bits - 1) for bits in (2, 3, 4, 5, 6, 8)},
    **{f"q{bits}_k": 1.25 / (2**bits - 1) for bits in (2, 3, 4, 5, 6)},
    **dict.fromkeys(("iq4_nl", "iq4_xs"), 0.09),
}


@pytest.mark.parametrize("format", ERRORS)
def test_rounding(device, format):
    for size in (1e-20, 1.0, 1e20):
        floats = torch.randn(3, 48, 384, device=device) * size
        floats[1] = 0
        values = tm.quantize(floats, format, gated=True).dequantize()
        searched = tm.quantize(floats, format, search_clipping=True).dequantize()
        assert error(searched, floats) < 1.001 * error(values, floats) < ERRORS[format]
        assert not values[1].any()
    small = (torch.randn(16, 256, device=device) * 2e-4).half()
    assert not format.endswith(("_k", "_xs")) or error(tm.quantize(small, format).dequantize(), small) < ERRORS[format]
    for value in (torch.nan, torch.inf, -torch.inf):
        floats[0, 3, 5] = value
        with pytest.raises(ValueError, match="finite"):
            tm.quantize(floats, format)


@pytest.mark.parametrize("format", ["int2", "int5", "affine3", "q2_k", "q3_k", "q4_k", "iq4_nl", "iq4_xs"])
def test_calibration_lowers_the_outputs_error(device, format):
    weight = torch.randn(2, 64, 256, device=device)
    x = (torch.randn(2, 1024, 256) * torch.logspace(0, -2, 256) @ torch.randn(256, 256)).to(device)
    moments = x.mT @ x / x.square().sum(1).mean()
    compensated = round_with_compensation(weight, moments, layout_for(weight, format, None, True, False)).dequantize()
    nearest = tm.quantize(weight, format).dequantize()
    assert error(x @ compensated.mT, x @ weight.mT) < 0.7 * error(x @ nearest.mT, x @ weight.mT)


@each_scheme
def test_rows_of_a_table(device, scheme):
    weight, values = random_weight((264, 384), Scheme(**vars(scheme) | {"orders": 0}), device)
    ids = torch.randint(264, (3, 50), device=device)
    assert torch.equal(tm.nn.Embedding(weight)(ids), values[ids])


@each_scheme
def test_slices(device, scheme):
    weight, values = random_weight((3, 32, 384), Scheme(**vars(scheme) | {"orders": 0}), device)
    assert torch.equal(tm.pack(*weight.unpack()).packed, weight.packed)
    columns = torch.cat((torch.arange(256, 384), torch.arange(128)))
    part = weight.slice(slice(1, 3), slice(8, 24), columns)
    assert torch.equal(part.dequantize(), values[1:, 8:24, columns])
    assert weight.slice(slice(0)).state_dict()["codes"].shape == (0, 32, 48 * weight._layout.format.bits)


# The emulator takes a second for each build, so there one format of each decoder and kind of plane stands for all.
EMULATED = ("int3", "q2_k", "q5_k", "q6_k", "iq4_xs", "affine8")


@pytest.mark.parametrize(("turn", "scheme"), list(enumerate(MORE_SCHEMES)), ids=str)
def test_products_and_gradients(kernels_on, turn, scheme, request):
    if "emulated" in request.node.name and scheme.format not in EMULATED and not EVERYTHING:
        pytest.skip("the emulator takes a sample of the formats")
    dtype = (torch.bfloat16, torch.float16)[turn % 2]
    columns = 384 if scheme.group_size > 32 else 352
    weight, values = random_weight((200, columns), scheme, kernels_on)
    for tokens in (3, 20, 60, 150, 2000) if kernels_on == "cuda" else (3,):
        x = torch.randn(tokens, columns, device=kernels_on).to(dtype)
        assert_right(tm.ops.marlin_gemm(x, weight), x.float() @ values.T)
    for tokens in (9, 60, 150, 700) if kernels_on == "cuda" else (9,):
        x = torch.randn(tokens, columns, device=kernels_on).to(dtype).requires_grad_()
        direction = torch.randn(tokens, 200, device=kernels_on).to(dtype)
        y = tm.ops.marlin_gemm(x, weight, batch_invariant=True)
        assert_right(y.detach(), x.detach().float() @ values.T)
        assert_right(torch.autograd.grad(y, x, direction)[0], direction.float() @ values, 2 * LIMITS[dtype])


@each_scheme
def test_expert_layers(device, dtype, scheme):
    layer = Layer(device, 8, 384, 256, scheme, torch.float32)
    for tokens in (1, 2, 40) if device == "cpu" else (1, 2, 40, 150, 400, 1500):
        layer.check(*layer.inputs(tokens, dtype=dtype))


@pytest.mark.parametrize(("columns", "depth"), [(256, 4), (384, 2), (448, 4)])
def test_no_stage_of_the_narrowest_codes_reaches_past_a_row(columns, depth):
    """Past the last row lie bytes that are no scales, or that are not the weight's at all."""
    weight, _ = random_weight((128, columns), Scheme("int2", 16))
    with standing_in("H100") as stand_in:
        tm.ops.marlin_gemm(torch.zeros(4, columns).bfloat16(), weight, batch_invariant=True)
    assert [launch.spec.tile.depth for launch in stand_in.launches] == [depth]


def test_an_adapter_beside_the_narrowest_codes(kernels_on):
    """A stage's codes are then too few to make room for its factor."""
    layer = Layer(kernels_on, 2, 128, 128, MORE_SCHEMES[0])
    assert_same_gradients(*adapted(layer), *layer.inputs(9), *random_factors(layer, (3, 17)))


CODES = torch.zeros(8, 256, dtype=torch.uint8)
ONES = torch.ones(8, 8, dtype=torch.int8)
FACTORS = torch.ones(8, 2, 2).half()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tm.pack(CODES + 8, ONES.half(), "int3", 32), "codes: values must lie in 0..7, got 8"),
        (lambda: tm.pack(CODES, ONES.half(), "affine4"), r"zeros: affine4 takes its minima there, .* got None"),
        (lambda: tm.pack(CODES, ONES.half(), "affine4", zeros=ONES), r"as torch.float16 \[8, 8\], got torch.int8"),
        (lambda: tm.pack(CODES, ONES.half(), "affine4", zeros=ONES.half() * torch.inf), "must be finite"),
        (lambda: tm.pack(CODES, ONES.half(), "q4_k", zeros=ONES), "scales: q4_k takes integers of shape"),
        (lambda: tm.pack(CODES, ONES, "q4_k", zeros=ONES), r"global_scale: q4_k takes .* \[8, 2, 2\], got None"),
        (lambda: tm.pack(CODES, 16 * ONES.repeat(1, 2), "q2_k"), "scales: values must lie in 0..15, got 16"),
        (
            lambda: tm.pack(CODES, ONES, "q4_k", 32, ONES, torch.arange(256) % 8, FACTORS),
            "g_idx: q4_k must have its groups in order",
        ),
        (
            lambda: tm.pack(CODES, ONES, "q4_k", 32, ONES, None, FACTORS).slice(columns=slice(64, 192)),
            "columns: must be whole superblocks of 128",
        ),
        (lambda: tm.quantize(torch.ones(8, 256), "q6_k", symmetric=False), "symmetric: "),
        (
            lambda: tm.nn.Linear(tm.quantize(torch.ones(8, 256), "int4", 16), activation_format="fp8_token"),
            "needs integers in groups of 32 or more, got 16",
        ),
    ],
)
def test_refusal(call, message):
    with pytest.raises(ValueError, match=message):
        call()
