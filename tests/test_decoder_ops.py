"""The norm, the products with a norm and a residual, and the router."""

import pytest
import torch
from reference import MORE_SCHEMES, SCHEMES, Layer, Scheme, assert_right, poison, random_weight

import torch_marlin as tm

EPS = 0.01  # large enough to matter


def normalized(x, weight):
    x = x.float()
    return x if weight is None else x / (x.square().mean(-1, keepdim=True) + EPS).sqrt() * weight.float()


def some_weight(rows, columns, scheme, dtype, device):
    """With no scheme it is not quantized."""
    if scheme:
        return random_weight((rows, columns), scheme, device)
    weight = (torch.randn(rows, columns, device=device) / columns**0.5).to(dtype)
    return weight, weight.float()


def tokens_of(count, columns, dtype, device):
    """Each has a size of its own, so that a norm taken from another token shows."""
    return (torch.randn(count, columns, device=device) * 4 ** torch.randn(count, 1, device=device).clamp(-1, 1)).to(
        dtype
    )


@pytest.mark.parametrize("columns", [8, 2880, 16392])
def test_rms_norm(device, dtype, columns):
    x, weight = tokens_of(5, columns + 8, dtype, device)[:, 8:], torch.randn(columns, device=device, dtype=dtype)
    assert_right(tm.ops.rms_norm(x, weight, EPS), normalized(x, weight))


def check_linear(device, dtype, scheme, tokens, rows, columns, settled=False):
    weight, values = some_weight(rows, columns, scheme, dtype, device)
    x, residual = tokens_of(tokens, columns, dtype, device), torch.randn(tokens, rows, device=device, dtype=dtype)
    bias, norm = torch.randn(rows, device=device, dtype=dtype), torch.randn(columns, device=device, dtype=dtype)
    poison(device)
    got = tm.ops.fused_linear(x, weight, bias, norm_weight=norm, eps=EPS, settled=settled)
    assert_right(got, normalized(x, norm) @ values.T + bias)
    got = tm.ops.fused_linear(x, weight, residual=residual, scale=0.22, settled=settled)
    assert_right(got, residual + 0.22 * x.float() @ values.T)


@pytest.mark.parametrize("scheme", [None, Scheme("int4", 128)], ids=str)
@pytest.mark.parametrize("tokens", [1, 3, 8, 9, 16, 17, 70])
def test_linear_at_every_tile(device, dtype, scheme, tokens):
    check_linear(device, dtype, scheme, tokens, 72, 1152, settled=tokens % 2 == 1)


@pytest.mark.parametrize("scheme", SCHEMES + MORE_SCHEMES, ids=str)
def test_linear_in_every_format(device, scheme):
    for tokens in (3, 11):
        check_linear(device, torch.bfloat16, scheme, tokens, 48, 384)


@pytest.mark.parametrize(("rows", "columns"), [(1, 8), (17, 2880), (40, 5000)])
def test_floats_of_any_shape(device, rows, columns):
    check_linear(device, torch.bfloat16, None, 11, rows, columns)


def test_columns_that_end_within_a_tile(device):
    check_linear(device, torch.bfloat16, Scheme("int4", 32), 2, 40, 2912)


@pytest.mark.parametrize(
    "schemes", [[None] * 3, [Scheme()] * 3, [Scheme(), None, Scheme("int8", 128)]], ids=["floats", "packed", "mixed"]
)
@pytest.mark.parametrize("tokens", [1, 5, 16, 40])
def test_qkv(device, dtype, schemes, tokens):
    sizes = (136, 40, 72)
    weights, values = zip(
        *(some_weight(*each, dtype, device) for each in zip(sizes, [640] * 3, schemes, strict=True)), strict=True
    )
    biases = [torch.randn(136, device=device), None, torch.randn(72, device=device, dtype=dtype)]
    x = tokens_of(tokens, 640, dtype, device)
    for norm in (None, torch.randn(640, device=device, dtype=dtype)):
        poison(device)
        outs = tm.ops.fused_qkv(x, weights, biases, norm_weight=norm, eps=EPS, settled=norm is not None)
        for got, matrix, bias in zip(outs, values, biases, strict=True):
            assert_right(got, normalized(x, norm) @ matrix.T + (0 if bias is None else bias))


ROUTERS = {
    "qwen": (128, 8, {}),
    "more tiles than blocks": (400, 10, {}),
    "unnormalized": (60, 4, {"renormalize": False}),
    "mixtral": (8, 2, {"ids_dtype": torch.int64}),
    "glm": (160, 8, {"scoring": "sigmoid", "groups": 4, "kept_groups": 2, "scale": 2.5, "float32_logits": True}),
}


@pytest.mark.parametrize("name", ROUTERS)
@pytest.mark.parametrize("tokens", [1, 11, 300])
def test_router(device, dtype, name, tokens):
    experts, top_k, options = ROUTERS[name]
    weight, values = some_weight(experts, 320, None, torch.float32 if name == "glm" else dtype, device)
    x, bias = tokens_of(tokens, 320, dtype, device), torch.randn(experts, device=device, dtype=dtype)
    if name == "glm":
        options = options | {"correction_bias": torch.randn(experts, device=device) / 10}
    rule = {key: value for key, value in options.items() if key not in ("ids_dtype", "float32_logits")}
    for norm in (None, torch.randn(320, device=device, dtype=dtype)):
        poison(device)
        ids, weights, logits, rows = tm.ops.fused_router(
            x, weight, top_k, bias, norm_weight=norm, eps=EPS, settled=tokens == 1, **options
        )
        assert_right(rows, normalized(x, norm))
        assert_right(logits, normalized(x, norm) @ values.T + bias, 0.008 if norm is not None else None)
        want_ids, want_weights = tm.ops.topk_route(logits, top_k, **rule)
        assert ids.dtype == options.get("ids_dtype", torch.int32) and torch.equal(ids.int(), want_ids)
        torch.testing.assert_close(weights, want_weights)


@pytest.mark.parametrize(("experts", "top_k"), [(5, 5), (128, 8), (200, 32), (512, 10)])
def test_router_on_tied_and_poisoned_logits(kernels_on, dtype, experts, top_k):
    """The bias alone makes the logits."""
    x, weight = torch.zeros(1 + experts, 8, device=kernels_on, dtype=dtype).tensor_split([1])
    tied = torch.randint(-2, 3, (experts,), device=kernels_on) * -0.75
    spoiled = (tied.index_fill(0, torch.tensor(3, device=kernels_on), value) for value in (torch.nan, -torch.inf))
    for bias in (tied, -tied.abs(), torch.randn_like(tied), *spoiled):
        ids, weights, *_ = tm.ops.fused_router(x, weight, top_k, bias.to(dtype))
        best, want = bias.to(dtype).float().cpu().sort(descending=True, stable=True)
        assert ids[0].tolist() == want[:top_k].tolist()
        torch.testing.assert_close(weights[0].cpu(), best[:top_k].softmax(0), equal_nan=True)


@pytest.mark.parametrize("columns", [1032, 2048, 2880])
def test_router_with_a_norm_on_long_rows(kernels_on, columns):
    weight, values = some_weight(24, columns, None, torch.bfloat16, kernels_on)
    x = tokens_of(3, columns, torch.bfloat16, kernels_on)
    norm = torch.randn_like(x[0])
    *_, logits, rows = tm.ops.fused_router(x, weight, 2, norm_weight=norm, eps=EPS, settled=True)
    assert_right(rows, normalized(x, norm))
    assert_right(logits, normalized(x, norm) @ values.T, 0.008)


@pytest.mark.parametrize("tokens", [0, 1, 2, 40])
def test_experts_add_a_residual(device, dtype, tokens):
    layer = Layer(device, 8)
    x, ids, weights = layer.inputs(tokens, dtype=dtype)
    ids[1:2] = -1
    residual = torch.randn_like(x)
    assert_right(layer.module(x, ids, weights, residual=residual), residual + layer.want(x, ids, weights))
