import pytest
import torch
from reference import poison
from vectors import case_names, load_case

import torch_marlin as tm
from torch_marlin._cuda.quantize.per_token_group_quant import PerTokenGroupQuant
from torch_marlin._runtime.target import Target

LAYOUTS = ["row", "col", "col_tma", "packed", "packed_row"]


def quant(x, *args, **options):
    poison(x.device)
    return tm.ops.per_token_group_quant(x, *args, **options)


def bits(tensor):
    return tensor.view(torch.uint8 if tensor.itemsize == 1 else torch.int32).cpu()


def same(first, second):
    return all(torch.equal(bits(a), bits(b)) for a, b in zip(first, second, strict=True))


def with_padding(scales):
    return scales.as_strided((*scales.shape[:-2], scales.stride(-1), scales.shape[-1]), scales.stride())


@pytest.mark.parametrize("case", case_names("group_quant"))
@pytest.mark.parametrize("how", ["eager", "compiled", "graph"])
def test_deepgemm_vectors(device, case, how):
    vector = load_case("group_quant", case, device)

    def run(x):
        settings = [{"scale_layout": "col"}, {"scale_layout": "col_tma", "ue8m0": True}, {"scale_layout": "packed"}]
        return [tm.ops.per_token_group_quant(x, vector["group_size"], eps=1e-4, **options) for options in settings]

    poison(device)
    results = (torch.compile(run, fullgraph=True) if how == "compiled" else run)(vector["x"])
    if how == "graph" and device == "cuda":
        x = torch.zeros_like(vector["x"])
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            results = run(x)
        x.copy_(vector["x"])
        graph.replay()
    plain, powers, packed = results
    assert same(plain, (vector["q"], vector["scales"]))
    assert same(powers, (vector["q_ue8m0"], vector["scales_ue8m0"]))
    assert (with_padding(powers[1])[..., vector["x"].shape[-2] :, :] == 1).all()
    assert same(packed, (vector["q_ue8m0"], vector["packed"]))
    assert list(packed[1].stride()) == vector["packed_strides"].tolist()
    assert torch.equal(with_padding(packed[1]).mT, vector["packed_storage"])


@pytest.mark.parametrize("tokens", [0, 1, 5, 8])
def test_layouts(device, tokens):
    x = torch.tensor([1, 2, 0.5, 4, 1, 1], device=device).repeat_interleave(128).expand(2, tokens, -1) * 448
    padded = -(-tokens // 4) * 4
    strides = dict(zip(LAYOUTS, [(6, 1), (1, tokens), (1, padded), (1, padded), (2, 1)], strict=True))
    for layout in LAYOUTS:
        codes, scales = quant(x, scale_layout=layout)
        row = [0x817E807F - 2**32, 0x7F7F] if "packed" in layout else [1, 2, 0.5, 4, 1, 1]
        assert scales.tolist() == [[row] * tokens] * 2 and (codes.float() == 448).all()
        if tokens:
            assert scales.stride()[-2:] == strides[layout]
            assert layout.endswith("row") or not with_padding(scales)[:, tokens:].any()
        checks = ("test_faketensor", "test_aot_dispatch_dynamic")
        torch.library.opcheck(
            torch.ops.marlin.per_token_group_quant, (x, 128, torch.float8_e4m3fn, layout), test_utils=checks
        )


@pytest.mark.parametrize("group_size", [16, 256])
def test_int8_rounds_to_nearest_even(device, group_size):
    x = torch.zeros(1, group_size, device=device)
    x[0, :6] = torch.tensor([-254, 1, 3, 5, -3, 4.9])
    codes, scales = quant(x, group_size, dtype=torch.int8)
    assert codes[0, :6].tolist() == [-127, 0, 2, 2, -2, 2] and scales.item() == 2


def test_zero_tiny_and_boundary_groups(device):
    above = torch.tensor(448 * 2.0**-10).nextafter(torch.tensor(1.0))
    x = torch.tensor([0, 1e-9, 448, 450, above], device=device).repeat_interleave(128)[None]
    codes, scales = quant(x)
    assert not bits(codes)[0, :128].any() and scales[0, 0].cpu() == torch.tensor(1e-10) / torch.tensor(448.0)
    assert quant(x, scale_layout="packed_row")[1].view(torch.uint8).tolist() == [[85, 89, 127, 128, 118, 0, 0, 0]]


@pytest.mark.parametrize("value", [torch.nan, -torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("options", [{}, {"dtype": torch.int8}, {"scale_layout": "packed_row"}], ids=str)
def test_poisoned_group(device, dtype, value, options):
    x = torch.randn(3, 512, device=device, dtype=dtype)
    want_codes, want_scales = (bits(tensor) for tensor in quant(x, **options))
    x[1, 200] = value
    want_codes[1, 128:256] = 0 if "dtype" in options else 0x7F
    if "scale_layout" in options:
        want_scales[1, 0] |= 0xFF00
    else:
        want_scales[1, 1] = 0x7FC00000
    assert same(quant(x, **options), (want_codes, want_scales))


@torch._dynamo.config.patch(recompile_limit=2)  # with fullgraph, a third compilation raises
def test_padded_layouts_compile_at_most_twice(device):
    """Inductor itself asks whether an output is dense, which here means a multiple of four tokens."""
    module = tm.nn.GroupQuant(scale_layout="packed")
    compiled = torch.compile(module, fullgraph=True, dynamic=True)
    for tokens in (2, 7, 64, 65, 4097):
        x = torch.randn(tokens, 640, device=device)
        assert same(compiled(x), module(x)) and compiled(x)[1].stride() == module(x)[1].stride()


def test_any_input_layout(device):
    base = torch.randn(3, 5, 520, device=device).bfloat16()
    for view in (
        base[0, :, :256],
        base[:, :, 3:259],
        base.mT.contiguous().mT[..., :256],
        base.transpose(0, 1)[None, ..., :256],
    ):
        assert same(quant(view, scale_layout="packed"), quant(view.contiguous().cpu(), scale_layout="packed"))


@pytest.mark.parametrize("input_dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_silu_mul(device, input_dtype):
    x = 3 * torch.randn(2, 33, 1024, device=device, dtype=input_dtype)
    x[0, 0, 0] = x[0, 0, 512] = torch.finfo(input_dtype).max / 2
    codes, scales = tm.nn.GroupQuant(silu_mul=True)(x)
    want_codes, want_scales = quant(torch.nn.functional.silu(x[..., :512]) * x[..., 512:])
    # exp may differ in its last bit, which moves a rare value by one step.
    assert (bits(codes).int() - bits(want_codes)).abs().max() <= 1 and (
        bits(codes) != bits(want_codes)
    ).float().mean() < 0.002
    torch.testing.assert_close(scales, want_scales, rtol=2 * torch.finfo(input_dtype).eps, atol=0, equal_nan=True)
    assert scales.isnan().nonzero().tolist() == [[0, 0, 0]]


def test_silu_of_every_gate(device, dtype):
    """Each gate has a group to itself, whose scale then shows the result's magnitude and whose code its sign."""
    gates = torch.arange(-(2**15), 2**15, device=device).short().view(dtype)[:, None].expand(-1, 16)
    ups = torch.where(gates < -16, 2.0**100 if dtype == torch.bfloat16 else 1, 1).to(dtype)
    got = quant(torch.cat([gates, ups], 1), 16, silu_mul=True)
    assert same(got, [each.cpu() for each in quant(torch.nn.functional.silu(gates) * ups, 16)])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("mask_dtype", [torch.int32, torch.int64])
def test_masked_experts(device, layout, mask_dtype):
    x = torch.randn(4, 5, 384, device=device).half()
    counts = [-3, 0, 2, torch.iinfo(mask_dtype).max]
    want = [bits(tensor) for tensor in quant(x, scale_layout=layout)]
    for expert, count in enumerate(counts):
        dead = slice(min(max(count, 0), 5), None)
        x[expert, dead], want[0][expert, dead], want[1][expert, dead] = torch.nan, 0, 0
    assert same(quant(x, scale_layout=layout, masked_m=torch.tensor(counts, dtype=mask_dtype, device=device)), want)


@pytest.mark.gpu
def test_offsets_past_32_bits():
    x = torch.zeros(131073, 16384, device="cuda", dtype=torch.bfloat16)
    x[-1].normal_()
    assert same([tensor[-1:] for tensor in quant(x, scale_layout="packed")], quant(x[-1:].cpu(), scale_layout="packed"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"group_size": 256}, "x: last dimension must be a multiple of 256, got 384"),
        ({"silu_mul": True}, "x: last dimension must be a multiple of 256, got 384"),
        ({"group_size": 24}, "group_size: .* got 24"),
        ({"scale_layout": "tiled"}, "scale_layout: .* got 'tiled'"),
        ({"scale_layout": "packed", "dtype": torch.int8}, "dtype: UE8M0 scales"),
        ({"eps": 0.0}, "eps: .* got 0.0"),
        ({"masked_m": torch.ones(2).int()}, r"x: shape must be \[experts, tokens, width\]"),
    ],
)
def test_refusal(options, message):
    with pytest.raises(ValueError, match=message):
        quant(torch.ones(2, 384), **options)


def test_gpu_without_fp8():
    with pytest.raises(RuntimeError, match="FP8 needs compute capability 8.9 or later, got sm_86"):
        PerTokenGroupQuant.of(torch.float16, 128, torch.float8_e4m3fn, False, Target("sm_86", 80, 101376))
