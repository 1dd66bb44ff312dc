"""The expert layer against float32 arithmetic. The token counts reach every kernel path."""

import pytest
import torch
from reference import SCHEMES, Layer, Scheme, assert_right, poison

import torch_marlin as tm

TOKENS = (1, 2, 7, 40, 130, 700)  # with 4 experts and top 2
NAN = float("nan")


def routed(layer, ids, weights, repeats=1):
    ids, weights = (torch.tensor(rows, device=layer.device).repeat(repeats, 1) for rows in (ids, weights))
    return layer.inputs(len(ids))[0], ids, weights


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_format(device, dtype, scheme):
    layer = Layer(device, hidden=384, scheme=scheme)
    for tokens in TOKENS:
        layer.check(*layer.inputs(tokens, dtype=dtype))


def test_float32_on_cpu():
    layer = Layer("cpu")
    layer.check(*layer.inputs(7, dtype=torch.float32))


@pytest.mark.parametrize(
    "options",
    [
        {"activation": "silu"},
        {"activation": "gelu"},
        {"activation": "gelu_tanh"},
        {"activation": "relu2"},
        {"activation": "swiglu_clamp", "limit": 0.5},
        {"activation": "swiglu_step", "limit": 0.5},
        {"activation": "swiglu_oai"},
        {"activation": "swiglu_oai", "alpha": 1.1, "limit": 0.8},
    ],
    ids=str,
)
def test_activation_with_biases(device, options):
    layer = Layer(device, bias=torch.float16, **options)
    for tokens in TOKENS:
        layer.check(*layer.inputs(tokens, dtype=torch.float16))


@pytest.mark.parametrize(
    ("hidden", "inner", "scheme"),
    [
        (32, 32, Scheme()),
        (96, 160, Scheme()),
        (2688, 1856, Scheme()),
        (2880, 2880, Scheme("mxfp4")),
        (256, 464, Scheme("fp8", -1, scale_dtype=torch.float32)),
        (320, 576, Scheme("fp8", 128, scale_dtype=torch.float32)),
        (128, 16384, Scheme()),
    ],
    ids=str,
)
def test_off_the_tile_grid(device, hidden, inner, scheme):
    layer = Layer(device, 2, hidden, inner, scheme, bias=torch.float32)
    for tokens in (1, 7, 30, 200):
        layer.check(*layer.inputs(tokens))


@pytest.mark.parametrize("experts", [8, 384])
def test_every_token_count(device, experts):
    layer = Layer(device, experts, 64, 64)
    for tokens in range(1, 301) if device == "cuda" else (1, 300):
        x, ids, weights = layer.inputs(tokens, 4, skew=tokens % 3)
        if experts == 8 or tokens < 20 or tokens % 20 == 0:  # the reference is slow with many experts
            layer.check(x, ids, weights)
        else:
            assert_right(layer.module(x, ids, weights)[:1], layer.module(x[:1], ids[:1], weights[:1]).float())


@pytest.mark.parametrize("top_k", [1, 3, 16, 20])
def test_top_k(device, top_k):
    layer = Layer(device, 64, 64, 96)
    for tokens in (1, 3, 50):
        layer.check(*layer.inputs(tokens, top_k))


def test_all_tokens_on_one_expert(device):
    layer = Layer(device, 64, 128, 128)
    for tokens in (9, 32, 100, 3000):
        layer.check(*routed(layer, [[5]], [[1.0]], tokens))


@pytest.mark.gpu
@pytest.mark.parametrize(("hidden", "inner"), [(4096, 32), (32, 2048)])
def test_more_items_than_the_teams_share_out_in_advance(hidden, inner):
    layer = Layer("cuda", 80, hidden, inner)
    for tokens in (20, 45, 100, 500, 1200, 3000):
        layer.check(*layer.inputs(tokens, 4, skew=0.3))


@pytest.mark.parametrize("activation", ["silu", "relu2"])
def test_activation_order_with_skipped_slots(device, activation):
    layer = Layer(device, 8, 96, 160, Scheme(orders=1), activation=activation)
    for tokens in (1, 2, 1200):
        x, ids, weights = layer.inputs(tokens)
        ids[::3, 0], ids[1::5] = -1, 8
        layer.check(x, ids, weights)


def test_longer_than_one_chunk(device):
    layer = Layer(device, hidden=64, inner=32)
    layer.check(*layer.inputs(16384 + 5))


def test_no_tokens_and_no_slots(device):
    layer = Layer(device)
    assert layer.check(*layer.inputs(0)).shape == (0, 256)
    assert not layer.check(*layer.inputs(3, top_k=0)).any()


@pytest.mark.parametrize("repeats", [1, 50])
class TestRouting:
    def test_skipped_slots(self, device, repeats):
        layer = Layer(device, 8, bias=torch.bfloat16)
        y = layer.check(*routed(layer, [[0, -1], [-1, -1]], [[0.5, NAN], [NAN, NAN]], repeats))
        assert y[0].any() and not y[1].any()
        assert not layer.check(*routed(layer, [[-1, -1]], [[NAN, NAN]], repeats)).any()

    def test_expert_map(self, device, repeats):
        layer = Layer(device, 2, expert_map=torch.tensor([-1, -1, 0, 1], device=device))
        y = layer.check(*routed(layer, [[-1, 0], [3, 1]], [[0.5, 0.5]] * 2, repeats))
        assert not y[0].any() and y[1].any()

    def test_stale_ids(self, device, repeats):
        layer = Layer(device, 8)
        layer.check(*routed(layer, [[8, -7, 1], [2**31 - 1, 2**32 + 1, 2]], [[1.0] * 3] * 2, repeats))

    def test_map_entries_past_the_experts(self, device, repeats):
        expert_map = torch.tensor([1, 2, -9, 2**32, 0], device=device)
        layer = Layer(device, 2, expert_map=expert_map)
        inputs = routed(layer, [[0, 1, 2, 3, 5]], [[1.0] * 5], repeats)
        y = layer.check(*inputs)
        assert torch.equal(y, tm.ops.fused_moe(*inputs, layer.module.gate_up, layer.module.down, expert_map=expert_map))

    def test_duplicate_ids(self, device, repeats):
        layer = Layer(device)
        layer.check(*routed(layer, [[0, 0]], [[0.5, 0.5]], repeats))

    def test_rank_without_experts(self, device, repeats):
        layer = Layer(device, 0, scheme=Scheme(zeros=True), expert_map=torch.full((4,), -1, device=device))
        assert not layer.check(*layer.inputs(repeats)).any()


@pytest.mark.parametrize("tokens", [2, 40])
def test_any_strides_and_types(device, tokens):
    layer = Layer(device)
    x, ids, weights = layer.inputs(tokens)
    weights = weights.bfloat16().float()
    want = layer.check(x, ids, weights)
    views = x.T.contiguous().T, x.repeat(1, 2)[:, :256], torch.cat((x[:, :1], x), 1)[:, 1:]
    for view in (*views, torch.cat((x[0, :3], x.flatten()))[3:].view_as(x)):
        before = view.clone()
        assert torch.equal(
            layer.module(view, ids.long().repeat(1, 2)[:, :2], weights.bfloat16().T.contiguous().T), want
        )
        assert torch.equal(view, before)


def test_alike_calls_use_their_own_tensors(device):
    layers = [Layer(device, 16, bias=torch.bfloat16) for _ in range(2)]
    for layer in layers * 2:
        x, ids, weights = layer.inputs(3)
        layer.check(x[:2], ids[:2], weights[:2])
        layer.check(x[1:], ids[1:], weights[1:])
        layer.check(x[::2], ids[::2], weights[::2])
        layer.check(x[::2], ids[:2], weights[:2])
        layer.check(x.flatten()[4:516].view(2, 256), ids[:2], weights[:2])


@pytest.mark.parametrize("tokens", [2, 40, 700])
def test_bad_rows_stay_in_their_rows(device, dtype, tokens):
    layer = Layer(device, hidden=96, inner=96)
    x, ids, weights = layer.inputs(tokens, dtype=dtype)
    clean = layer.module(x, ids, weights)
    x[1::4], x[3::4] = NAN, float("inf")
    y = layer.module(x, ids, weights)
    assert torch.equal(y[::2], clean[::2])
    assert not y[1::2].isfinite().any()


def test_same_bits_on_every_run(device):
    layer = Layer(device, 16, 1024, 512)
    inputs = layer.inputs(2048 if device == "cuda" else 8, 4)
    first = layer.check(*inputs)
    for _ in range(100 if device == "cuda" else 1):
        poison(device)
        assert torch.equal(layer.module(*inputs), first)


def test_batch_invariant(device):
    layer = Layer(device, batch_invariant=True)
    inputs = layer.inputs(257)
    whole = layer.check(*inputs)
    for start, count in ((0, 1), (200, 1), (3, 4), (100, 64)):
        assert torch.equal(
            layer.module(*(tensor[start : start + count] for tensor in inputs)), whole[start : start + count]
        )


@pytest.mark.parametrize("scheme", [Scheme(), Scheme(orders=1), Scheme("mxfp4")], ids=str)
def test_routing_weights_on_the_input(device, scheme):
    layer = Layer(device, 16, scheme=scheme, bias=torch.float32, apply_router_weight_on_input=True)
    for tokens in (1, 4, 40, 700):
        x, ids, weights = layer.inputs(tokens)
        ids[:3, 0], ids[1::3, 1], weights[1::3, 1] = 5, -1, torch.nan
        layer.check(x, ids, weights)
