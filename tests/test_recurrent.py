"""The recurrent ops, against a recurrence in float64 that takes one token at a time."""

import pytest
import torch
from reference import LIMITS, assert_right, poison
from stand_in import standing_in
from torch.nn import functional

import torch_marlin as tm

KINDS = ["delta", "by channel", "mamba"]


class Layer:
    """A recurrence, and the inputs of three requests."""

    def __init__(self, kind, device, dtype, length, key_width=32, value_width=40, step_tokens=4, rate=0.0):
        channels = (key_width,) if kind == "by channel" else ()
        shapes = {"q": (2, key_width), "k": (2, key_width), "v": (4, value_width), "dt": (4, *channels)}
        if kind != "mamba":
            shapes["beta"] = (4,)
        self.inputs = {name: torch.randn(3, length, *shape).to(device, dtype) for name, shape in shapes.items()}
        constants = (torch.randn(4) + rate - 1, torch.randn(4, *channels))
        options = {"delta": kind != "mamba", "skip": torch.randn(4) if kind == "mamba" else None}
        self.module = tm.nn.GatedRecurrence(3, key_width, value_width, *constants, step_tokens=step_tokens, **options)
        self.module.to(device).state_bits.fill_(-1)  # NaN
        self.module.log_bits.fill_(-1)
        self.want = torch.stack([self._reference(request) for request in range(3)])

    def _reference(self, request):
        module = self.module
        own = {name: tensor[request].double().cpu() for name, tensor in self.inputs.items()}
        q, k = (own[name].repeat_interleave(2, 1) for name in "qk")
        if module.delta:
            q, k = (each / (each.square().sum(-1, keepdim=True) + 1e-6).sqrt() for each in (q, k))
            q = q / q.shape[-1] ** 0.5
        steps = functional.softplus(own["dt"] + module.dt_bias.cpu()).view(len(q), 4, -1)
        state, results = torch.zeros(4, own["v"].shape[2], k.shape[2]).double(), []
        for token, v in enumerate(own["v"]):
            state = state * (-module.a_log.cpu().exp()[:, None] * steps[token]).exp()[:, None]
            if module.delta:
                added = own["beta"][token].sigmoid()[:, None] * (v - torch.einsum("hvk,hk->hv", state, k[token]))
            else:
                added = steps[token] * v
            state = state + added[:, :, None] * k[token][:, None]
            skipped = 0 if module.skip is None else module.skip.cpu()[:, None] * v
            results.append(torch.einsum("hvk,hk->hv", state, q[token]) + skipped)
        return torch.stack(results).float().to(module.a_log.device)


def run(module, inputs, runs, wrong=0, padding=0):
    """runs: (request, start, length). The last `wrong` tokens of each are others. Returns the right ones' results."""
    given = {}
    for name, tensor in inputs.items():
        parts = [tensor[request, start : start + length].clone() for request, start, length in runs]
        for part in parts:
            part[len(part) - wrong :].normal_()
        given[name] = torch.cat([*parts, tensor[0, :padding]])
    device = parts[0].device
    slots, positions, lengths = torch.tensor(runs, device=device).T
    poison(device.type)
    got = module(**given, slots=slots, positions=positions, ends=lengths.cumsum(0))
    *results, padded = got.split([*lengths.tolist(), padding])
    assert not padded.any()
    return [each[: len(each) - wrong] for each in results]


def check(module, inputs, want, runs, **options):
    for (request, start, _), got in zip(runs, run(module, inputs, runs, **options), strict=True):
        if len(got):
            assert_right(got.flatten(1), want[request, start : start + len(got)].flatten(1), LIMITS[got.dtype])


def check_prompts_and_steps(*layer):
    check(*layer, [(2, 0, 70), (0, 0, 0), (1, 0, 2)], padding=3)
    check(*layer, [(1, 2, 33), (0, 0, 1), (2, 70, 9)])
    for step in range(11):  # through the log and past its end
        check(*layer, [(0, 1 + step, 1), (2, 79 + step, 1)])
    check(*layer, [(0, 12, 20)])
    position = 35
    for wrong in (3, 0, 1, 4, 2, 0, 0, 3, 0):
        check(*layer, [(1, position, 4)], wrong=wrong)
        position += 4 - wrong
    check(*layer, [(2, 0, 3), (1, position, 17)])  # a slot is used again


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("widths", "dtype"), [((128, 64), torch.bfloat16), ((20, 42), torch.float16)], ids=str)
def test_prompts_steps_and_rejected_drafts(kernels_on, kind, widths, dtype):
    layer = Layer(kind, kernels_on, dtype, 90, *widths)
    check_prompts_and_steps(layer.module, layer.inputs, layer.want)


def test_a_large_log_is_folded_as_often_as_a_small_one(kernels_on):
    layer = Layer("delta", kernels_on, torch.bfloat16, 90, step_tokens=16)
    position = 0
    for length, wrong in ((1, 0),) * 9 + ((16, 3), (1, 0), (3, 2), (2, 0), (16, 15), (1, 0), (1, 0), (1, 0), (1, 0)):
        check(layer.module, layer.inputs, layer.want, [(0, position, length)], wrong=wrong)
        assert position - layer.module.folded[0].min() < 4
        position += length - wrong


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("rate", [-8.0, 12.0], ids=["hardly decays", "forgets at once"])
def test_no_error_adds_up(device, kind, rate):
    layer = Layer(kind, device, torch.float16, 600, rate=rate)
    check(layer.module, layer.inputs, layer.want, [(0, 0, 300)])
    for position in range(300, 600, 2):
        check(layer.module, layer.inputs, layer.want, [(0, position, 2)])


@pytest.mark.parametrize("kind", ["delta", "mamba"])
@pytest.mark.parametrize(("rate", "widths"), [(-8.0, (48, 80)), (0.0, (128, 16)), (12.0, (16, 16))], ids=str)
def test_long_runs_in_chunks(kernels_on, kind, rate, widths):
    layer = Layer(kind, kernels_on, torch.float16, 330, *widths, rate=rate)
    for runs in (
        [(1, 0, 3), (0, 0, 49), (2, 0, 15)],
        [(2, 15, 5), (1, 3, 64), (0, 49, 1)],
        [(0, 50, 279)],
        [(0, 329, 1)],
    ):
        check(layer.module, layer.inputs, layer.want, runs, padding=2)


def test_chunks_of_one_key_again_and_again(kernels_on):
    layer = Layer("delta", kernels_on, torch.float16, 100, 32, 16, rate=-8.0)
    layer.inputs["k"][:] = layer.inputs["k"][:, :1]
    layer.inputs["k"][:, 40:45] = 0
    layer.inputs["beta"] += 6
    layer.inputs["dt"][:, 70] = 6e4  # one that forgets all, among those that forget nothing
    check(layer.module, layer.inputs, layer._reference(0)[None], [(0, 0, 100)])


def test_a_run_in_chunks_keeps_its_nan_to_itself(kernels_on):
    layer = Layer("delta", kernels_on, torch.bfloat16, 70, 32, 16)
    for tensor in layer.inputs.values():
        tensor[1] = torch.nan
    before, broken, lost = run(layer.module, layer.inputs, [(0, 0, 21), (1, 0, 21), (2, 30, 40)])
    assert_right(before, layer.want[0, :21])
    assert broken.isnan().all() and lost.isnan().all()


def test_chunks_of_tokens_at_odd_addresses(kernels_on):
    layer = Layer("mamba", kernels_on, torch.bfloat16, 70, 32, 16)
    shifted = {
        name: functional.pad(each[0].flatten(1), (1, 0))[:, 1:].view_as(each[0]) for name, each in layer.inputs.items()
    }
    slots, positions, ends = torch.tensor([[0], [0], [70]], device=kernels_on)
    assert_right(layer.module(**shifted, slots=slots, positions=positions, ends=ends), layer.want[0])


@pytest.mark.parametrize(("runs", "length", "launches"), [(1, 15, 1), (1, 16, 3), (128, 4, 1), (128, 5, 3)])
def test_only_long_runs_launch_the_chunks(runs, length, launches):
    layer = Layer("delta", "cpu", torch.bfloat16, length, 32, 16)
    with standing_in("H100") as driver:
        inputs = {name: each[0].repeat_interleave(runs, 0) for name, each in layer.inputs.items()}
        places = torch.arange(runs)
        layer.module(**inputs, slots=places, positions=0 * places, ends=length * (places + 1))
        assert [each.spec.name for each in driver.take()] == ["gated_recurrence", "chunk_tables", "scan_chunks"][
            :launches
        ]


def test_a_step_of_more_tokens_than_a_tile(kernels_on):
    layer = Layer("delta", kernels_on, torch.bfloat16, 90, step_tokens=32)
    for start, wrong in ((0, 5), (27, 30), (29, 0), (61, 0)):
        check(layer.module, layer.inputs, layer.want, [(0, start, min(32, 90 - start))], wrong=wrong)


def test_padding_gets_zeros_and_a_lost_state_nan(kernels_on):
    layer = Layer("delta", kernels_on, torch.bfloat16, 30)
    conv = tm.nn.CausalConv(3, torch.ones(16, 4)).to(kernels_on, torch.bfloat16)
    run(layer.module, layer.inputs, [(0, 0, 20), (1, 0, 20)])
    places = [[0, 3, -1, 1, 2], [19, 0, 0, 29, -1], [1, 2, 3, 4, 5]]
    places = dict(zip(("slots", "positions", "ends"), torch.tensor(places, device=kernels_on), strict=True))
    got = layer.module(**{name: tensor[0, :5] for name, tensor in layer.inputs.items()}, **places)
    assert got[:4].isnan().all() and not got[4].any()
    got = conv(layer.inputs["q"][0, :5, 0, :16], **places)
    assert got[1:3].isnan().all() and not got[4].any()


@pytest.mark.parametrize(("ends", "wrong"), [([3, 2], "2 after 3 for run 1"), ([2, 6], "6 after 2"), ([-1, 5], "-1")])
def test_the_cpu_refuses_ends_out_of_order_or_range(ends, wrong):
    layer = Layer("delta", "cpu", torch.float32, 5)
    conv = tm.nn.CausalConv(3, torch.ones(16, 4))
    places = {"slots": torch.tensor([0, 1]), "positions": torch.tensor([0, 0]), "ends": torch.tensor(ends)}
    message = f"ends: must not decrease or pass the 5 tokens, got {wrong}"
    with pytest.raises(ValueError, match=message):
        conv(torch.ones(5, 16), **places)
    with pytest.raises(ValueError, match=message):
        layer.module(**{name: tensor[0] for name, tensor in layer.inputs.items()}, **places)
    assert not conv.inputs.any() and (layer.module.log_bits == -1).all()


@pytest.mark.parametrize(("taps", "channels", "silu"), [(4, 1032, True), (3, 8, False)])
def test_convolution(kernels_on, dtype, taps, channels, silu):
    x = torch.randn(3, 600, 2 * channels).to(kernels_on, dtype)[..., channels:]
    weight, bias = torch.randn(channels, taps).to(x), torch.randn(channels).to(x) if silu else None
    padded = functional.pad(x.float().mT, (taps - 1, 0)).cpu()
    want = functional.conv1d(
        padded, weight.float().cpu()[:, None], bias.float().cpu() if silu else None, groups=channels
    )
    want = (functional.silu(want) if silu else want).mT.to(kernels_on)
    layer = (tm.nn.CausalConv(3, weight, bias, silu=silu, step_tokens=4), {"x": x}, want)
    check_prompts_and_steps(*layer)
    check(*layer, [(2, 3, 1), (0, 32, 510), (1, 0, 5)], padding=9)  # so many that a thread takes several


@pytest.mark.parametrize(
    ("groups", "width", "weight_shape", "options"),
    [
        (5, 128, (128,), {}),
        (3, 520, (3, 520), {"gate_first": True}),
        (1, 4104, (4104,), {"activation": "sigmoid"}),
        (3, 8, None, {"activation": "sigmoid"}),
    ],
)
def test_gated_norm(kernels_on, dtype, groups, width, weight_shape, options):
    x, gate = (3 * torch.randn(7, groups, 2 * width)).to(kernels_on, dtype).chunk(2, 2)
    weight = weight_shape and torch.randn(weight_shape, device=kernels_on)
    gates = gate.float().sigmoid() * (1 if "activation" in options else gate)
    want = x.float() * gates
    if weight is not None:
        normed = want if "gate_first" in options else x.float()
        want = want * weight * (normed.square().mean(2, keepdim=True) + 0.1).rsqrt()
        assert_right(tm.nn.GatedNorm(weight, 0.1, **options)(x, gate), want, LIMITS[dtype])
    assert_right(tm.ops.gated_norm(x, gate, weight, 0.1, **options), want, LIMITS[dtype])


def test_one_gate_for_all_groups(kernels_on, dtype):
    x, gate = torch.randn(5, 300, 8).to(kernels_on, dtype), torch.randn(5, 1, 8).to(kernels_on, dtype)
    got = tm.ops.gated_norm(x, gate.expand(x.shape), activation="sigmoid")
    assert_right(got, x.float() * gate.float().sigmoid(), LIMITS[dtype])


def test_a_change_of_dtype_keeps_the_state_in_float32():
    layer = Layer("delta", "cpu", torch.float32, 20)
    run(layer.module, layer.inputs, [(0, 0, 20)])
    before = layer.module.state_bits.clone()
    assert torch.equal(layer.module.bfloat16().state_bits, before)
