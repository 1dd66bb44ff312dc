"""Dense MLPs, alone and as a shared expert, and what else spares a decoder layer its launches."""

import copy

import pytest
import torch
from generating import PROMPTS, assert_follows_the_model, ours, with_lora
from reference import Layer, Scheme, assert_right, poison
from stand_in import standing_in
from test_blocks import floats, in_16_bits
from test_decoder_ops import EPS, normalized, some_weight, tokens_of
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

import torch_marlin as tm

ACTIVATIONS = {
    "silu": lambda gate, up: functional.silu(gate) * up,
    "gelu_tanh": lambda gate, up: functional.gelu(gate, approximate="tanh") * up,
    "relu2": lambda gate, up: up.relu() ** 2,
}


class Mlp:
    def __init__(self, device, dtype, activation, hidden, width, weighed, scheme=None):
        self.activation = activation
        shapes = ((width, hidden), (width, hidden), (hidden, width))
        weights, self.values = zip(*(some_weight(*shape, scheme, dtype, device) for shape in shapes), strict=True)
        self.weights = (None, *weights[1:]) if activation == "relu2" else weights
        self.weigher = some_weight(1, hidden, None, dtype, device)[0] if weighed else None

    def inner(self, x, biases=(0, 0)):
        gate, up = (x.float() @ each.T + bias for each, bias in zip(self.values, biases, strict=False))
        gains = 1 if self.weigher is None else (x.float() @ self.weigher.float().T).sigmoid()
        return gains * ACTIVATIONS[self.activation](gate, up)

    def want(self, x):
        return self.inner(x) @ self.values[2].T


@pytest.mark.parametrize(
    ("activation", "dtype", "normed", "scheme"),
    [
        ("silu", torch.bfloat16, False, None),
        ("gelu_tanh", torch.bfloat16, True, None),
        ("relu2", torch.float16, True, None),
        ("silu", torch.bfloat16, True, Scheme()),
    ],
    ids=str,
)
def test_gate_and_up(kernels_on, activation, dtype, normed, scheme):
    norm = torch.randn(672).to(kernels_on, dtype) if normed else None
    for tokens, weighed, width in ((1, True, 48), (3, False, 80), (11, True, 24), (19, True, 2056), (17, False, 8)):
        if scheme and tokens > 3:
            break
        mlp = Mlp(kernels_on, dtype, activation, 672, width, weighed, scheme)
        x = torch.randn(tokens, 680).to(kernels_on, dtype)[:, 8:]
        biases = [torch.randn(width).to(kernels_on, dtype) for _ in range(2)]
        given = (None, biases[1]) if activation == "relu2" else biases
        options = {"norm_weight": norm, "eps": EPS, "activation": activation, "weigher": mlp.weigher}
        poison(kernels_on)
        got = tm.ops.fused_gate_up(x, *mlp.weights[:2], *given, settled=tokens == 1, **options)
        assert_right(got, mlp.inner(normalized(x, norm), biases))


def test_gate_and_up_with_low_rank_and_a_clamp(device):
    mlp = Mlp(device, torch.bfloat16, "silu", 128, 48, weighed=False)
    a, b = (torch.randn(4, size).to(device, torch.bfloat16) / 9 for size in (128, 48))
    x = torch.randn(2, 3, 128).to(a)
    got = tm.ops.fused_gate_up(x, *mlp.weights[:2], activation="swiglu_clamp", limit=0.5, up_low_rank=(a, b))
    gate, up = x.float() @ mlp.values[0].T, x.float() @ (mlp.values[1] + b.float().T @ a.float()).T
    assert_right(got, functional.silu(gate.clamp(max=0.5)) * up.clamp(-0.5, 0.5))


@pytest.mark.parametrize("scheme", [None, Scheme()], ids=str)
def test_the_module(device, scheme):
    mlp = Mlp(device, torch.bfloat16, "gelu_tanh", 128, 64, True, scheme)
    x, norm = tokens_of(5, 128, torch.bfloat16, device), torch.randn(128).to(device, torch.bfloat16)
    module = tm.nn.FusedMlp(*mlp.weights, norm_weight=norm, eps=EPS, activation="gelu_tanh", weigher=mlp.weigher)
    assert_right(copy.deepcopy(module)(x, residual=x), x + mlp.want(normalized(x, norm)))


@pytest.mark.parametrize(
    ("activation", "dtype", "width", "weighed", "options"),
    [
        ("silu", torch.bfloat16, 72, True, {}),
        ("relu2", torch.float16, 1096, False, {"bias": torch.float32}),
        ("silu", torch.bfloat16, 8, False, {"apply_router_weight_on_input": True}),
    ],
    ids=["weighed", "ungated", "on input"],
)
def test_a_shared_expert(kernels_on, activation, dtype, width, weighed, options):
    layer = Layer(kernels_on, 40, 160, 64, activation=activation, **options)
    mlp = Mlp(kernels_on, dtype, activation, 160, width, weighed)
    module = tm.nn.SharedExperts(layer.module, *mlp.weights, weigher=mlp.weigher)
    for tokens, skipped in ((1, 0), (1, 1), (1, 2), (0, 0), (3, 1), (9, 2)):
        x, ids, weights = layer.inputs(tokens, top_k=2, dtype=dtype)
        ids[:1, :skipped] = -1
        residual = torch.randn_like(x) if skipped != 1 else None
        poison(kernels_on)
        want = layer.want(x, ids, weights) + mlp.want(x)
        assert_right(module(x, ids, weights, residual=residual), want if residual is None else want + residual)


@pytest.mark.parametrize("scheme", [Scheme(), Scheme(orders=1)], ids=str)
def test_a_shared_expert_with_a_scale(kernels_on, scheme):
    layer = Layer(kernels_on, 40, 160, 64, scheme)
    mlp = Mlp(kernels_on, torch.bfloat16, "silu", 160, 40, weighed=True)
    x, ids, weights = layer.inputs(1, top_k=2)
    options = {"shared_weigher": mlp.weigher, "shared_scale": 3.0, "residual": x}
    got = tm.ops.shared_moe(x, ids, weights, layer.module.gate_up, layer.module.down, mlp.weights, **options)
    assert_right(got, x + layer.want(x, ids, weights) + 3 * mlp.want(x))


def test_the_launches():
    layer = Layer("cpu", 64)
    mlp = Mlp("cpu", torch.bfloat16, "silu", 256, 64, weighed=True)
    shared = tm.nn.SharedExperts(layer.module, *mlp.weights, weigher=mlp.weigher)
    dense = tm.nn.FusedMlp(*mlp.weights, norm_weight=torch.ones(256).bfloat16())
    with standing_in("H100") as driver:
        mlp_names = ["few_gate_up", "few_floats"]
        for tokens, first in ((1, []), (1, []), (8, mlp_names), (8, mlp_names)):  # each second one is a repeat
            inputs = layer.inputs(tokens, top_k=2)
            shared(*inputs)
            dense(inputs[0])
            assert [each.spec.name for each in driver.take()] == [*first, "few_tokens", "few_tokens", *mlp_names]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"gate": None}, "gate: must be given for the activation 'silu', got None"),
        ({"activation": "relu2"}, "gate: must be None for the activation 'relu2', got a weight"),
        ({"gate": torch.ones(8, 32)}, "gate: must have the 16 rows of up, got 8"),
        ({"weigher": torch.ones(32)}, "weigher: "),
        ({"gate": None, "activation": "relu2", "gate_bias": torch.ones(16)}, "gate_bias: must be None without a gate"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(ValueError, match=message):
        tm.ops.fused_gate_up(torch.ones(1, 32), **{"gate": torch.ones(16, 32), "up": torch.ones(16, 32)} | arguments)


@pytest.mark.parametrize("columns", [8, 16392])
def test_a_norm_after_a_branch(kernels_on, columns):
    x, residual = (tokens_of(3, columns, torch.bfloat16, kernels_on) for _ in range(2))
    weight, scale = torch.randn(columns).to(x), torch.tensor([0.3], device=kernels_on)
    want = residual + normalized(x, weight)
    assert_right(tm.ops.rms_norm(x, weight, EPS, residual=residual), want)
    assert_right(tm.ops.rms_norm(x, weight, EPS, residual=residual, scale=scale), 0.3 * want)


@pytest.mark.parametrize("scheme", [None, Scheme()], ids=str)
def test_two_products_share_a_launch(kernels_on, scheme):
    (q, q_values), (k, k_values) = (some_weight(rows, 128, scheme, torch.bfloat16, kernels_on) for rows in (72, 40))
    x, bias = tokens_of(3, 128, torch.bfloat16, kernels_on), torch.randn(40, device=kernels_on)
    first, second = tm.ops.fused_qkv(x, (q, k), (None, bias))
    assert_right(first, x.float() @ q_values.T)
    assert_right(second, x.float() @ k_values.T + bias)


@pytest.mark.parametrize("tokens", [2, 300])
def test_a_scale_for_each_expert(kernels_on, tokens):
    x, weight = (torch.randn(rows, 64).to(kernels_on, torch.bfloat16) for rows in (tokens, 16))
    scales = torch.rand(32).to(x)[::2]
    want_ids, want, *_ = tm.ops.fused_router(x, weight, 3)
    ids, got, *_ = tm.ops.fused_router(x, weight, 3, expert_scales=scales)
    assert torch.equal(ids, want_ids) and torch.equal(tm.nn.FusedRouter(weight, 3, expert_scales=scales)(x)[2], got)
    torch.testing.assert_close(got, want * scales[ids])


class Names(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen.add(op._opname)
        return op(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("family", "op"),
    [("qwen3_5_moe_text", "shared_moe"), ("nemotron_h", "shared_moe"), ("gemma4_text", "fused_gate_up")],
)
def test_the_decoder_uses_them(family, op):
    model = in_16_bits(family, "cpu")
    ours(model, PROMPTS, 2)
    with Names() as names:
        ours(model, PROMPTS, 2)
    assert op in names.seen and not names.seen & {"silu", "gelu", "relu"}


@pytest.mark.parametrize("way", ["bias", "adapter"])
def test_a_shared_experts_last_bias_is_weighed_too(way):
    model = floats("qwen3_5_moe_text")
    if way == "adapter":
        model = with_lora(model, target_modules=["shared_expert.down_proj"], target_parameters=None, lora_bias=True)
    else:
        model.model.layers[0].mlp.shared_expert.down_proj.bias = torch.nn.Parameter(torch.randn(128))
    assert assert_follows_the_model(model, PROMPTS, 4, tolerance=1e-4).path == "fused"
