"""The single products, grouped and dense, and the ranges of numbers that they must survive."""

import pytest
import torch
from reference import SCHEMES, Layer, Scheme, activate, assert_right, poison, random_weight

import torch_marlin as tm


@pytest.mark.parametrize("block", [1, 16, 48, 256])
@pytest.mark.parametrize("scheme", [Scheme(), Scheme(orders=1)], ids=str)
def test_two_grouped_products_make_a_layer(device, block, scheme):
    layer = Layer(device, scheme=scheme, bias=torch.bfloat16)
    module = layer.module
    x, ids, weights = layer.inputs(400)
    ids[::5, 0] = -1
    tables = tm.ops.moe_align_block_size(ids, block, 4)
    poison(device)
    gate_up = module.gate_up.with_gating(False)
    inner = tm.ops.moe_wna16_marlin_gemm(x, gate_up, *tables, block, top_k=2, bias=module.gate_up_bias)
    routes = tm.ops.moe_wna16_marlin_gemm(
        activate(inner.float()).to(x.dtype), module.down, *tables, block, bias=module.down_bias, topk_weights=weights
    )
    assert_right(routes.view(400, 2, -1).sum(1), layer.want(x, ids, weights))


@pytest.mark.parametrize("count", [-5, 12, 2**31 - 1])
def test_garbage_tables(device, count):
    weight, values = random_weight((2, 64, 64), device=device)
    x = torch.randn(4, 64, device=device, dtype=torch.bfloat16)
    entries = [-1, 2, 2**31 - 1, 4, 0, 0, 0, 0, 1, 1, 1, 1, 3]
    tables = (torch.tensor(table, dtype=torch.int32, device=device) for table in (entries, [1, 2, -7], [count]))
    want = torch.zeros(4, 64, device=device)
    if count > 0:
        want[2] = values[1] @ x[2].float()
    assert_right(tm.ops.moe_wna16_marlin_gemm(x, weight, *tables, 4), want)


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_dense_format(device, dtype, scheme):
    weight, values = random_weight((208, 640), scheme, device)
    bias = torch.randn(208, device=device, dtype=dtype)
    for tokens in (0, 1, 3, 16, 37, 100, 500, 1001, 3000, 17000):  # every tile of an H100
        x = torch.randn(tokens, 640, device=device, dtype=dtype)
        poison(device)
        assert_right(tm.ops.marlin_gemm(x, weight, bias), x.float() @ values.T + bias)


@pytest.mark.parametrize(("rows", "columns"), [(8, 32), (40, 96), (4104, 2080), (576, 7168)])
def test_dense_shapes(device, rows, columns):
    weight, values = random_weight((rows, columns), device=device)
    for lead in ((), (2,), (2, 5), (1, 70), (3, 200)):
        x = torch.randn(*lead, columns, device=device, dtype=torch.bfloat16)
        assert_right(tm.ops.marlin_gemm(x, weight), x.float() @ values.T)


def test_dense_batch_invariant(device):
    layer = tm.nn.Linear(random_weight((256, 512), device=device)[0], batch_invariant=True)
    x = torch.randn(3000 if device == "cuda" else 70, 512, device=device, dtype=torch.bfloat16)
    assert torch.equal(layer(x[60:61]), layer(x)[60:61])


def uniform(device, shape, code, scales, format, **extras):
    codes = torch.full(shape, code, dtype=torch.uint8, device=device)
    scales = scales.to(device).expand(*shape[:-1], -1)
    return tm.pack(codes, scales, format, shape[-1] // scales.shape[-1], **extras)


def test_routing_weight_applies_before_narrowing(device):
    weight = uniform(device, (1, 32, 4096), 9, torch.ones(128).bfloat16(), "int4")
    x = torch.full((1, 4096), 32.0, device=device, dtype=torch.float16)
    tables = tm.ops.moe_align_block_size(torch.zeros(1, 1, dtype=torch.int32, device=device), 16, 1)
    y = tm.ops.moe_wna16_marlin_gemm(x, weight, *tables, 16, topk_weights=torch.tensor([0.25], device=device))
    assert (y == 32768).all()


@pytest.mark.parametrize("tokens", [1, 100])
class TestRanges:
    def test_global_scale_applies_before_narrowing(self, device, tokens):
        scales = torch.full((16,), 448.0).to(torch.float8_e4m3fn)
        weight = uniform(device, (32, 256), 7, scales, "nvfp4", global_scale=torch.tensor(2.0**-10, device=device))
        assert (tm.ops.marlin_gemm(torch.ones(tokens, 256, device=device).half(), weight) == 672).all()

    def test_activation_past_fp16(self, device, dtype, tokens):
        gate_up = uniform(device, (1, 64, 32), 9, torch.ones(1).bfloat16(), "int4")
        down = uniform(device, (1, 32, 32), 9, torch.tensor([2.0**-10]).bfloat16(), "int4")
        x = torch.full((tokens + 1, 32), 0.25, device=device, dtype=dtype)
        x[0] = 300 / 32
        route = torch.zeros(tokens + 1, 1, device=device)
        y = tm.nn.Experts(gate_up, down)(x, route.int(), route + 1)
        assert_right(y[1:], torch.full_like(y[1:], 2).float())
        if dtype == torch.float16 and device == "cuda":  # the documented limit: it shows, and in that token alone
            assert not y[0].isfinite().any()
        else:
            assert_right(y[0], torch.full((32,), 90000 / 32, device=device))

    def test_every_nvfp4_scale(self, device, dtype, tokens):
        scales = torch.tensor([*range(127), *range(128, 255), 0, 0], dtype=torch.uint8).view(torch.float8_e4m3fn)
        weight = uniform(device, (8, 4096), 1, scales, "nvfp4")
        for x, want in zip(
            torch.eye(4096, device=device)[::16].split(tokens), scales.float().split(tokens), strict=True
        ):
            assert torch.equal(tm.ops.marlin_gemm(x.to(dtype), weight)[:, 0].float().cpu(), want / 2)

    @pytest.mark.parametrize("format", ["mxfp4", "mxfp8"])
    def test_e8m0_range(self, device, dtype, tokens, format):
        exponents = torch.tensor([0, 1, 100, 120, 127, 143, 200, 253], dtype=torch.uint8)
        weight = uniform(device, (8, 32), 2 if format == "mxfp4" else 0x38, exponents[:, None], format)  # codes of 1
        x = torch.zeros(tokens, 32, device=device, dtype=dtype)
        x[:, 3] = 0.5
        assert torch.equal(tm.ops.marlin_gemm(x, weight)[-1].cpu(), (2 ** (exponents.double() - 128)).to(dtype))

    @pytest.mark.parametrize("format", ["int4", "int8", "fp8", "mxfp4"])
    def test_rows_and_groups_of_very_different_size(self, device, dtype, tokens, format):
        floats = torch.randn(64, 512, device=device) * torch.logspace(-4, 2, 64, device=device)[:, None]
        floats[:, :128] *= 50
        weight = tm.quantize(floats, format)
        x = torch.randn(100, 512, device=device, dtype=dtype)
        x[:, :128] /= 50
        want = x.float() @ weight.dequantize().T
        got = torch.cat([tm.ops.marlin_gemm(part, weight) for part in x.split(tokens)])
        assert_right((got / want.norm(dim=0).clamp(min=1e-3)).to(dtype), want / want.norm(dim=0).clamp(min=1e-3))

    def test_clamps(self, device, tokens):
        gate_up = torch.zeros(1, 64, 32, device=device)
        gate_up[0, :32, 0], gate_up[0, 32:, 0] = 50, -50
        options = {"activation": "swiglu_clamp", "limit": 10.0}
        layer = tm.nn.Experts.from_float(gate_up, torch.eye(32, device=device)[None], "mxfp4", **options)
        route = torch.zeros(tokens, 1, device=device)
        assert (layer(torch.ones(tokens, 32, device=device).bfloat16(), route.int(), route + 2.5) == -250).all()


@pytest.mark.gpu
def test_offsets_past_32_bits():
    (gate_up, first), (down, second) = (
        random_weight(s, Scheme("int4", 128), "cuda") for s in ((4096, 7168), (7168, 2048))
    )

    def last_of_384(weight):
        packed = weight.packed.new_zeros(384, weight.nbytes)
        packed[-1] = weight.packed[0]
        return tm.QuantizedWeight(packed, weight.layout, torch.Size((384, *weight.shape)))

    layer = tm.nn.Experts(last_of_384(gate_up.with_gating(True)), last_of_384(down))
    for tokens in (1, 100):
        x, route = torch.randn(tokens, 7168, device="cuda").bfloat16(), torch.ones(tokens, 1, device="cuda")
        assert_right(layer(x, 383 * route.int(), route), activate(x.float() @ first.T) @ second.T)


@pytest.mark.gpu
def test_one_huge_matrix():
    floats = torch.zeros(65536, 65536, device="cuda", dtype=torch.bfloat16)
    floats[-128:].normal_()
    weight, tail = tm.quantize(floats), tm.quantize(floats[-128:]).dequantize()
    for tokens in (1, 100):
        x = torch.randn(tokens, 65536, device="cuda").bfloat16()
        assert_right(tm.ops.marlin_gemm(x, weight)[:, -128:], x.float() @ tail.T)


@pytest.mark.gpu
def test_more_rows_than_a_grid_holds():
    weight, values = random_weight((1_100_000, 32), device="cuda")
    for tokens in (1, 4):
        x = torch.randn(tokens, 32, device="cuda").bfloat16()
        assert_right(tm.ops.marlin_gemm(x, weight), x.float() @ values.T)


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", [Scheme(), Scheme("int4", 128, zeros=True), Scheme("int8", 32, True, 1)], ids=str)
@pytest.mark.parametrize(("rows", "columns"), [(328, 49088), (2184, 8192), (8192, 4160)])
def test_k_split_over_blocks(scheme, rows, columns):
    weight, matrix = random_weight((rows, columns + -columns % scheme.group_size), scheme, "cuda")
    bias = torch.randn(rows, device="cuda")
    for tokens in (17, 33, 64, 100, 129, 500):
        x = torch.randn(tokens, matrix.shape[1], device="cuda").bfloat16()
        poison("cuda")
        assert_right(y := tm.ops.marlin_gemm(x, weight, bias), x.float() @ matrix.T + bias)
        assert torch.equal(y, tm.ops.marlin_gemm(x, weight, bias))
        residual = torch.randn_like(y)
        fused = tm.ops.fused_linear(x, weight, bias, residual=residual, scale=0.5)
        assert_right(fused, residual + 0.5 * (x.float() @ matrix.T + bias))
