"""Experts in host memory."""

import copy
from functools import partial
from pathlib import Path

import pytest
import torch
from generating import PROMPTS, ours, packed
from models import tiny_model
from reference import Layer, Scheme, poison
from test_gradients import adapted, gradients, random_factors

import torch_marlin as tm
from torch_marlin import _offload
from torch_marlin._checkpoints.files import Entry
from torch_marlin._hf import budget
from torch_marlin._runtime import driver

CHECKPOINT = Path(__file__).parent / "data/checkpoints/qwen3moe-gptq-int4"


def places(model):
    return [module.down._is_in_host for module in model.modules() if isinstance(module, tm.nn.Experts)]


def in_host(layer):
    (block,) = _offload.pin({"": _offload.packed_bytes(layer)}, torch.device("cuda", 0)).values()
    _offload.move_to_host(layer, block)
    _offload.resize_cache(layer, 5)
    return layer


def test_as_many_layers_go_to_the_host_as_can_have_half_their_experts_held():
    layers = dict.fromkeys("abcd", 100)
    chosen = [_offload.layers_for_the_host(budget, 50, layers) for budget in (150, 250, 350, 400, 450)]
    held = [
        dict.fromkeys("abcd", 0),
        dict.fromkeys("abcd", 25),
        dict.fromkeys("abcd", 50),
        dict.fromkeys("bcd", 50),
        {},
    ]
    assert chosen == held
    with pytest.raises(ValueError, match="gpu_memory: must hold the 2 GB outside the experts and 0.3 GB .* got 2.2 GB"):
        _offload.layers_for_the_host(2.2e9, 2 * 10**9, {"a": 3 * 10**8, "b": 1})


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", [Scheme(), Scheme("int8", 32, zeros=True, orders=1)], ids=str)
def test_the_same_bits(scheme):
    expert_map = torch.tensor([2, -1, 0, 1, *range(3, 40)], device="cuda")
    layer = Layer("cuda", 40, scheme=scheme, bias=torch.float32, expert_map=expert_map)
    away = in_host(copy.deepcopy(layer.module))
    for module in (away, copy.deepcopy(away), torch.compile(away, fullgraph=True, backend="aot_eager")):
        for tokens in (0, 1, 3, 700):
            inputs = layer.inputs(tokens)
            poison("cuda")
            assert torch.equal(module(*inputs), layer.module(*inputs))
    inputs = layer.inputs(2)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = away(*inputs)
    torch._foreach_copy_(inputs, layer.inputs(2))
    graph.replay()
    assert torch.equal(y, layer.module(*inputs))
    torch.testing.assert_close(away.state_dict(), layer.module.state_dict(), rtol=0, atol=0)
    assert places(away.to("cuda").half()) == [True] and places(away.cpu()) == [False]


@pytest.mark.gpu
def test_training():
    layer = Layer("cuda", 40)
    inputs = *layer.inputs(9), *random_factors(layer, (4, 4))
    want = gradients(adapted(layer)[0], *inputs)
    in_host(layer.module)
    assert all(map(torch.equal, gradients(adapted(layer)[0], *inputs), want))


@pytest.mark.gpu
def test_a_loaded_model_takes_one_budget_after_another():
    model = packed("qwen3_moe", "cpu", num_hidden_layers=4)
    want, layer = (
        ours(copy.deepcopy(model).cuda(), PROMPTS, 6),
        _offload.packed_bytes(model.model.layers[0].mlp.experts),
    )
    whole = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    for missing, count in ((1, 3), (3 * layer, 4), (layer + 1, 4), (0, 0)):
        assert sum(places(tm.offload_experts(model, whole - missing))) == count
        slots = [each._expert_cache.slots for each in model.modules() if getattr(each, "_is_in_host", False)]
        experts = model.model.layers[0].mlp.experts.num_experts
        assert sum(slots) / 2 == max(0, (count - 1) * layer - missing) * experts // layer
        assert ours(model, PROMPTS, 6) == want


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"format": "int4", "group_size": 32}], ids=["packed", "floats"])
def test_loading(monkeypatch, tmp_path, options):
    monkeypatch.setattr(budget, "_PACKING_BYTES", 0)
    sizes = {"num_hidden_layers": 12}
    (tiny_model("qwen3_moe", **sizes).bfloat16() if options else packed("qwen3_moe", "cpu", **sizes)).save_pretrained(
        tmp_path
    )
    load = partial(tm.from_pretrained, tmp_path, progress=False, **options)
    whole, ids = load("cuda"), torch.arange(8, device="cuda")[None]
    size = sum(tensor.nbytes for tensor in (*whole.parameters(), *whole.buffers()))
    for gpu_memory, count in ((size - 4096, 3), (2 * size, 0)):
        model = load(gpu_memory=gpu_memory)
        assert sum(places(model)) == count and torch.equal(model(ids).logits, whole(ids).logits)

    def refuse(*args):
        raise RuntimeError("cuMemHostAlloc failed: CUDA_ERROR_OUT_OF_MEMORY")

    monkeypatch.setattr(driver, "allocate_pinned", refuse)
    monkeypatch.setattr(Entry, "read", None)
    with pytest.raises(MemoryError, match="gpu_memory: the experts of . layers, .* GB, must go into pinned host"):
        load(gpu_memory=size - 4096)
    with pytest.raises(ValueError, match="gpu_memory: must hold the .* GB outside the experts"):
        load(gpu_memory=1000)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gpu_memory": "8GB"}, "gpu_memory: must be a positive number of bytes, such as 7e9, got '8GB'"),
        ({"gpu_memory": 8e9, "device": "cpu"}, "device: must be a CUDA device for gpu_memory to apply, got cpu"),
    ],
)
def test_refusals(options, message):
    for call, first in ((tm.from_pretrained, CHECKPOINT), (tm.offload_experts, Layer("cpu").module)):
        with pytest.raises(ValueError, match=message):
            call(first, **options)


@pytest.mark.parametrize("device", ["cuda", 0])
def test_a_machine_without_a_gpu(device, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(ValueError, match=f"device: must be one that this torch can use, got {device!r} and no CUDA"):
        tm.offload_experts(Layer("cpu").module, 1e9, device)
