import copy
import io

import pytest
import torch
from reference import Layer, Scheme, assert_right, poison
from safetensors.torch import load, save

import torch_marlin as tm
from torch_marlin._runtime import compiler, driver


def make_moe(device, **options):
    layer = Layer(device, bias=torch.bfloat16, **options)
    router = tm.nn.Router(torch.randn(4, 256, device=device) / 16, 2, torch.randn(4, device=device))
    shared = tm.nn.Linear.from_float(torch.randn(256, 256, device=device) / 16)
    return tm.nn.MoE(router, layer.module, shared), layer


def tokens(device, count=6):
    return torch.randn(count, 256, device=device, dtype=torch.bfloat16)


def test_moe(device):
    moe, layer = make_moe(device)
    x = tokens(device)
    best, ids = (x.float() @ moe.router.weight.T + moe.router.bias).topk(2)
    want = layer.want(x, ids, best.softmax(-1)) + x.float() @ moe.shared_expert.weight.dequantize().T
    for module in (moe, torch.compile(moe, fullgraph=True, backend="aot_eager")):
        assert_right(module(x.view(2, 3, 256)), want.view(2, 3, 256))


def test_to_leaves_exact_values_alone(device):
    moe, layer = make_moe("cpu")
    bias = torch.rand(4)
    moe.router = tm.nn.Router(moe.router.weight, 2, scoring="sigmoid", correction_bias=bias)
    moe.to(device, torch.float16)
    assert torch.equal(moe.experts.dequantize()[1].cpu(), layer.down)
    assert torch.equal(moe.router.correction_bias.cpu(), bias)
    assert moe(tokens(device).half()).dtype == moe.router.weight.dtype == torch.float16


@pytest.mark.parametrize("scheme", [Scheme(), Scheme(zeros=True, orders=2), Scheme("nvfp4", 16)], ids=str)
def test_state_dict_through_safetensors(scheme):
    with torch.inference_mode():
        first, second = (make_moe("cpu", scheme=scheme)[0] for _ in range(2))
    addresses = [buffer.data_ptr() for buffer in second.buffers()]
    second.load_state_dict(load(save(first.state_dict())))
    assert addresses == [buffer.data_ptr() for buffer in second.buffers()]
    assert torch.equal(second(x := tokens("cpu")), first(x))


def test_state_dict_into_a_meta_module():
    moe, _ = make_moe("cpu")
    empty = copy.deepcopy(moe).to("meta")
    empty.load_state_dict(moe.state_dict(), assign=True)
    assert torch.equal(empty(x := tokens("cpu")), moe(x))


def test_wrong_state_is_refused_and_changes_nothing():
    layer = Layer("cpu")
    with pytest.raises(RuntimeError, match="down.codes: must be 4 matrices of layout 'int4 256x256 g32"):
        layer.module.load_state_dict(Layer("cpu", scheme=Scheme("int4", 64)).module.state_dict())
    with pytest.raises(RuntimeError, match="Missing key.*gate_up.codes"):
        layer.module.load_state_dict({"gate_up": layer.gate_up, "down": layer.down})
    with pytest.raises(RuntimeError, match="down.codes: must be uint8"):
        layer.module.load_state_dict(layer.module.state_dict() | {"down.codes": layer.down})
    layer.check(*layer.inputs(3))


def test_copies_are_equal_and_independent(device):
    (moe, _), x = make_moe(device), tokens(device)
    torch.save(moe, file := io.BytesIO())
    copies, want = (copy.deepcopy(moe), torch.load(io.BytesIO(file.getvalue()), weights_only=False)), moe(x)
    moe.load_state_dict(make_moe(device)[0].state_dict())
    assert not torch.equal(moe(x), want)
    assert all(torch.equal(other(x), want) for other in copies)


@pytest.mark.gpu
@pytest.mark.parametrize("count", [1, 100])
def test_new_weights_under_a_captured_graph(count):
    (moe, _), (other, _), x = make_moe("cuda"), make_moe("cuda"), tokens("cuda", count)
    moe(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = moe(x)
    moe.load_state_dict(other.state_dict())
    poison("cuda")
    graph.replay()
    assert torch.equal(y, other(x))


@pytest.mark.gpu
def test_first_call_inside_a_capture():
    driver.forget()
    layer = Layer("cuda")
    inputs = layer.inputs(1)
    with pytest.raises(RuntimeError, match="warm_up"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        layer.module(*inputs)
    tm.warm_up(layer.module, torch.bfloat16, progress=False)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = layer.module(*inputs)
    graph.replay()
    assert_right(y, layer.want(*inputs))


@pytest.mark.gpu
@pytest.mark.parametrize("by_calling", [False, True])
def test_nothing_compiles_after_warm_up(monkeypatch, by_calling):
    driver.forget()
    moe, _ = make_moe("cuda")
    moe(tokens("cuda", 1)) if by_calling else tm.warm_up(moe, torch.bfloat16, progress=False)
    monkeypatch.delattr(compiler, "build")
    for count in (*range(1, 70), 128, 300, 1000, 4096):
        assert moe(tokens("cuda", count)).isfinite().all()


def test_compiled_weights_count_as_static():
    """Or a compiled CUDA graph would copy them on every call."""
    layer, static = Layer("cpu", bias=torch.float32), []

    def backend(graph, inputs):
        nodes = graph.graph.find_nodes(op="placeholder")
        static.extend(node for node in nodes if node.meta["tensor_dict"].get("_dynamo_static_input_type"))
        return graph

    torch.compile(layer.module, backend=backend, fullgraph=True)(*layer.inputs(3))
    assert len(static) == 4


@torch.no_grad()
@pytest.mark.parametrize("window", [None, 5])
def test_a_decoder_layer_from_modules(device, window):
    """A prompt and then single tokens give what PyTorch gives for the whole text."""
    functional, hidden, heads, width = torch.nn.functional, 128, 4, 32
    with torch.device(device):
        q, k, v, o = (tm.quantize(torch.randn(rows, hidden) / 11, group_size=32) for rows in (128, 64, 64, 128))
        first, second = (torch.rand(hidden).bfloat16() + 0.5 for _ in range(2))
        gate, x = torch.randn(4, hidden).bfloat16() / 11, torch.randn(2, 12, hidden).bfloat16()
        experts = tm.nn.Experts.from_float(torch.randn(4, 256, hidden) / 11, torch.randn(4, hidden, 128) / 11)
        angles, lengths = torch.arange(12)[:, None] * torch.rand(16), torch.tensor([9, 9])
    project, join = tm.nn.FusedQKV([q, k, v], norm_weight=first), tm.nn.FusedLinear(o)
    attention = tm.nn.CachedAttention(2, 16, heads, 2, width, rotated=32, window=window, dtype=x.dtype, device=device)
    router = tm.nn.FusedRouter(gate, 4, norm_weight=second)
    tm.warm_up(torch.nn.ModuleList([project, join, attention, router, experts]), x.dtype, progress=False)

    def layer(x, attend, where):
        x = join(attend(*project(x), where, angles.cos(), angles.sin()), residual=x)
        return experts(*router(x.flatten(0, 1)), residual=x.flatten(0, 1)).view(x.shape)

    step = torch.compile(layer, fullgraph=True, backend="aot_eager")
    got = [
        layer(x[:, :9], attention.prefill, lengths),
        *(step(x[:, [9 + n]], attention, lengths + n) for n in range(3)),
    ]

    normed = functional.rms_norm(x.float(), [hidden], first.float())
    queries, keys, values = (
        (normed @ each.dequantize().T).view(2, 12, -1, width).transpose(1, 2) for each in (q, k, v)
    )
    turned = (
        torch.complex(*each.chunk(2, -1)) * torch.polar(torch.ones_like(angles), angles) for each in (queries, keys)
    )
    mask = torch.ones(12, 12, dtype=torch.bool, device=device).tril().triu(1 - (window or 12))
    queries, keys = (torch.cat((each.real, each.imag), -1) for each in turned)
    attended = functional.scaled_dot_product_attention(queries, keys, values, mask, enable_gqa=True)
    middle = x + attended.transpose(1, 2).flatten(2) @ o.dequantize().T
    moe = tm.nn.MoE(tm.nn.Router(gate, 4), experts)
    want = middle + moe(functional.rms_norm(middle, [hidden], second.float()).bfloat16())
    assert (torch.cat(got, 1) - want).norm() < 0.02 * want.norm()
