"""The ops and modules under PyTorch's own tools: autocast, torch.func, flop counting, export and checkpoints."""

import copy
import pickle

import pytest
import torch
from reference import SCHEMES, Layer, error, random_weight
from samples import SAMPLES
from test_registration import recorded_call, with_each_tensor
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.utils.flop_counter import FlopCounterMode

import torch_marlin as tm


def moe(device="cpu"):
    shared = tm.nn.Linear(random_weight((256, 256), device=device)[0])
    return tm.nn.MoE(tm.nn.Router(torch.randn(4, 256, device=device) / 16, 2), Layer(device).module, shared)


def test_autocast_narrows_only_the_input(device, dtype):
    layer, x = moe(device), torch.randn(50, 256, device=device, requires_grad=True)
    routing = layer.router(x)
    want = layer.experts(x.to(dtype), *routing) + layer.shared_expert(x.to(dtype))
    for module in (layer, torch.compile(layer, fullgraph=True, backend="aot_eager")):
        with torch.autocast(device, dtype):
            assert all(map(torch.equal, layer.router(x), routing))
            got = module(x)
        assert got.dtype == dtype and torch.equal(got, want)
        assert torch.autograd.grad(got.sum(), x)[0].dtype == torch.float32


def test_autocast_leaves_fp8_input_alone(device):
    layer = Layer(device, activation_format="fp8")
    x, *routing = layer.inputs(3)
    codes, scales = tm.ops.per_token_group_quant(x)
    want = layer.module(codes, *routing, scales)
    with torch.autocast(device, torch.float16):
        assert torch.equal(layer.module(codes, *routing, scales), want)


def test_func_grad_and_what_it_cannot_do():
    layer, x = moe(), torch.randn(5, 256)

    def loss(x):
        return layer(x).square().sum()

    (want,) = torch.autograd.grad(loss(leaf := x.clone().requires_grad_()), leaf)
    assert error(torch.func.grad(loss)(x), want) < 1e-6
    assert error(torch.func.vjp(loss, x)[1](torch.ones(()))[0], want) < 1e-6
    with pytest.raises(RuntimeError, match="backward's .* has no gradient"):
        torch.func.grad(lambda x: torch.func.grad(loss)(x).sum())(x)
    with pytest.raises(NotImplementedError, match="has no forward-mode derivative"):
        torch.func.jvp(layer, (x,), (x,))


def test_functional_call():
    ours, other, x = moe(), moe(), torch.randn(5, 256)
    before = other(x)
    with pytest.raises(TypeError, match="cannot be set one at a time"):
        torch.func.functional_call(other, ours.state_dict(), x)
    tensors = dict(ours.named_buffers()) | dict(ours.named_parameters())
    assert torch.equal(torch.func.functional_call(other, tensors, x), ours(x))
    assert torch.equal(other(x), before)


def test_distributed_state_dict_helpers():
    ours, other, x = moe(), moe(), torch.randn(5, 256)
    set_model_state_dict(other, get_model_state_dict(ours))
    assert torch.equal(other(x), ours(x))


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_state_dict_on_the_meta_device(scheme):
    real = Layer("cpu", 2, 128, 128, scheme).module
    empty = copy.deepcopy(real).to("meta")
    described = [{key: (each.shape, each.dtype) for key, each in layer.state_dict().items()} for layer in (real, empty)]
    assert described[0] == described[1]
    empty.load_state_dict(empty.state_dict())
    assert pickle.loads(pickle.dumps(empty)).down.packed.is_meta
    empty.load_state_dict(real.state_dict(), assign=True)
    assert torch.equal(empty.down.packed, real.down.packed)


def test_accelerate(tmp_path):
    accelerate = pytest.importorskip("accelerate")
    ours, x = moe(), torch.randn(5, 256)
    torch.save(ours.state_dict(), path := str(tmp_path / "layer.bin"))
    assert torch.equal(accelerate.load_checkpoint_and_dispatch(moe(), path)(x), ours(x))
    with pytest.raises(TypeError, match="accelerate's device maps do. Use load_state_dict"):
        accelerate.load_checkpoint_and_dispatch(moe().to("meta"), path, device_map={"": "cpu"})


def test_flops():
    layer, x = moe(), torch.randn(5, 256, requires_grad=True)
    with FlopCounterMode(display=False) as counter:
        y = layer(x)
        forward = counter.get_total_flops()
        y.sum().backward()
    assert forward == 2 * 5 * 256 * (4 + 2 * 3 * 256 + 256) and counter.get_total_flops() == 2 * forward
    tables = tm.ops.moe_align_block_size(torch.randint(4, (5, 2)), 8, 4)
    with FlopCounterMode(display=False) as counter:
        tm.ops.moe_wna16_marlin_gemm(x, layer.experts.down, *tables, 8, top_k=2)
    assert counter.get_total_flops() == 2 * 10 * 256 * 256


@pytest.mark.parametrize("strict", [False, True])
def test_export_and_aot_inductor(device, strict, tmp_path):
    layer, x = moe(device), torch.randn(5, 256, device=device).bfloat16()
    shapes = ({0: torch.export.Dim("tokens", min=2, max=4096)},)
    torch.export.save(torch.export.export(layer, (x,), dynamic_shapes=shapes, strict=strict), tmp_path / "layer.pt2")
    program = torch.export.load(tmp_path / "layer.pt2")
    runner = program.module()
    if strict:
        package = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "package.pt2"))
        runner = torch._inductor.aoti_load_package(package)
    for tokens in (2, 70):
        x = torch.randn(tokens, 256, device=device).bfloat16()
        assert torch.equal(runner(x), layer(x))


class Taps(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.capture = tm.nn.AuxHiddenCapture([0, 1], 8, 4)

    def forward(self, x):
        self.capture(0, x)
        self.capture(1, x, x)
        return self.capture.read(x.shape[0]) * 2


def verdicts(requests):
    return torch.randint(-1, 7, (requests, 3)), torch.randn(requests, 3, 7)


def wide_heads(requests):
    heads = torch.randn(3, requests, 1, 256).bfloat16()
    table = torch.arange(requests, dtype=torch.int32)[:, None]
    return *(each.clone() for each in heads), table, torch.zeros(requests, dtype=torch.int64)


FOR_FOUR_REQUESTS = {
    "running": (lambda: tm.nn.RunningRequests(4), verdicts),
    "taps": (Taps, lambda requests: (torch.randn(requests, 8),)),
    "wide_heads": (lambda: tm.nn.PagedAttention(4, 16, 1, 1, 256, dtype=torch.bfloat16), wide_heads),
}


@pytest.mark.parametrize("name", FOR_FOUR_REQUESTS)
@pytest.mark.parametrize("tool", ["export", "strict export", "compile"])
@pytest.mark.parametrize("traced_requests", [2, 4])
def test_one_graph_serves_a_full_batch_and_a_partial_one(device, name, tool, traced_requests):
    make, make_inputs = FOR_FOUR_REQUESTS[name]
    module = make().to(device)
    for buffer in module.buffers():
        buffer.zero_()

    def inputs(requests):
        return tuple(each.to(device) for each in make_inputs(requests))

    example = inputs(traced_requests)
    counter = CompileCounterWithBackend("aot_eager")
    if tool == "compile":
        traced = copy.deepcopy(module)
        run = torch.compile(traced, backend=counter, fullgraph=True)
    else:
        shapes = ({0: torch.export.Dim("requests", max=4)},) * len(example)
        program = torch.export.export(copy.deepcopy(module), example, dynamic_shapes=shapes, strict=tool != "export")
        run = traced = program.run_decompositions().module()
    for requests in (traced_requests, 4, 3, 2):
        given = inputs(requests)
        for tensor in given:
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        assert torch.equal(run(*given), module(*given))
        torch.testing.assert_close(dict(traced.named_buffers()), dict(module.named_buffers()), rtol=0, atol=0)
    assert counter.frame_count == (tool == "compile")


@pytest.mark.parametrize("name", SAMPLES)
def test_none_for_a_tensor_is_refused_by_name(name):
    op, args, _ = recorded_call("cpu", name, 5)
    optional = {each.name for each in op._schema.arguments if isinstance(each.type, torch.OptionalType)}
    for argument, changed in with_each_tensor(lambda _: None, op, args):
        if argument not in optional:
            with pytest.raises(TypeError, match=f"{argument}: must be a tensor, got None"):
                op(*changed)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: moe()(None), "x: must be a tensor, got None"),
        (lambda: moe().router(None), "x: must be a tensor, got None"),
        (lambda: tm.nn.Router(None, 2), "weight: must be a tensor, got None"),
        (lambda: tm.nn.AuxHiddenCapture([0], 8, 4)(0, None), "hidden: must be a tensor, got None"),
        (lambda: tm.nn.ConfidenceHead(8, 0)(None), "hidden: must be a tensor, got None"),
        (lambda: tm.ops.schedule_verify_lens(None, 3), "confidence: must be a tensor, got None"),
        (lambda: Layer("cpu", activation="swiglu_oai", alpha=torch.nan), "alpha: must be finite, got nan"),
        (lambda: Layer("cpu", activation="swiglu_oai", limit=torch.nan), "limit: .* got nan"),
        (lambda: tm.ops.topk_route(torch.ones(1, 4), 2, scale=torch.nan), "scale: must be finite, got nan"),
        (lambda: tm.nn.Router(torch.ones(4, 8), 2, scale=torch.inf), "scale: must be finite, got inf"),
        (lambda: tm.ops.schedule_verify_lens(torch.ones(1, 2), 1, torch.nan), "survival_eps: must be finite"),
        (lambda: tm.nn.CandidateSelector(8, 8, 4, 2, output_multiplier=torch.nan), "output_multiplier: must be finite"),
        (lambda: moe().experts.dequantize(torch.int8), "dtype: must be a floating-point dtype, got torch.int8"),
        (lambda: tm.from_pretrained("absent", parallel="no"), "parallel: must be 'expert' or 'tensor', got 'no'"),
    ],
)
def test_bad_values_are_refused_by_name(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
