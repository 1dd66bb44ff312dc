"""The cache of experts. Any memory stands in for the host's here; test_offload.py pins it."""

import copy
import json
from pathlib import Path

import pytest
import torch
from generating import PROMPTS, ours, packed
from reference import Layer, Scheme, poison
from stand_in import CARDS, standing_in
from test_gradients import adapted, gradients, random_factors

import torch_marlin as tm
from torch_marlin import _offload
from torch_marlin._cpu import expert_cache
from torch_marlin._cuda import fused_moe
from torch_marlin._runtime import driver
from torch_marlin.meta.expert_cache import Fetch, Slots

ROUTES = Path(__file__).parent / "data/granite_routes.json"


def cached(module, slots):
    module = copy.deepcopy(module)
    block = module.down.packed.new_empty(_offload.packed_bytes(module) + 512)
    _offload.move_to_host(module, block)
    _offload.resize_cache(module, slots)
    return module


def cache_of(module):
    return Slots(*module.down._expert_cache.tensors)


def empty_cache(experts, slots, device="cpu", width=32):
    weights = [torch.randint(256, (experts, width), dtype=torch.uint8, device=device) for _ in range(2)]
    counts = torch.zeros(experts, dtype=torch.int32, device=device)
    cache = Slots(
        *(each.new_zeros(slots, width) for each in weights), counts.new_full((slots,), -1), counts, counts[:1] * 0
    )
    return cache, weights


def call_with(cache, weights, ids):
    torch.ops.marlin._fetch_experts(*cache, *weights, torch.as_tensor(ids))
    return set(cache.holders.tolist())


@pytest.mark.parametrize(("experts", "slots", "width"), [(12, 0, 32), (12, 5, 48), (12, 12, 16), (70, 40, 16 * 1500)])
def test_the_kernels_follow_the_policy(kernels_on, monkeypatch, experts, slots, width):
    monkeypatch.setattr("torch_marlin._cuda.fetch_experts._BLOCKS", 4)
    cache, weights = empty_cache(experts, slots, kernels_on, width)
    model = Slots(*(each.cpu().clone() for each in cache))
    expert_map = torch.cat((torch.randperm(experts), torch.tensor([-1, experts])))
    for tokens in (1, 1, 3, 0, 40, 2, 1, 9, 1, 1):
        ids = torch.randint(-1, experts + 3, (tokens, 4))
        copies = torch.ops.marlin._fetch_experts(*cache, *weights, ids.to(kernels_on), expert_map.to(kernels_on))
        on_cpu = [each.cpu() for each in weights]
        expert_cache._fetch_experts([each.clone() for each in on_cpu], Fetch(model, *on_cpu, ids, expert_map))
        assert all(torch.equal(got.cpu(), want) for got, want in zip(cache, model, strict=True))
        used = [each for each in expert_map[ids[(ids >= 0) & (ids < experts + 2)]].tolist() if 0 <= each < experts]
        assert all(torch.equal(got[used], want[used]) for got, want in zip(copies, weights, strict=True))


def test_a_count_halves_in_16_calls():
    cache, weights = empty_cache(2, 1)
    call_with(cache, weights, [[0]])
    first = cache.counts[0].item()
    for _ in range(16):
        call_with(cache, weights, [[1]])
    assert cache.counts[0] / first == pytest.approx(0.5, abs=0.01)


def test_a_long_prompt_does_not_empty_it():
    cache, weights = empty_cache(32, 4)
    for _ in range(8):
        call_with(cache, weights, [[0, 1, 2, 3]])
    for _ in range(8):  # its chunks, which use all the others
        assert call_with(cache, weights, torch.randint(4, 32, (4096, 4))) == {0, 1, 2, 3}


@pytest.mark.parametrize(("slots", "needed"), [(8, 0.48), (16, 0.74)])
def test_hits_on_real_routes(slots, needed):
    hits = []
    for layer in json.loads(ROUTES.read_text())["layers"]:
        cache, weights = empty_cache(32, slots)
        held = set()
        for mask in layer:
            ids = [expert for expert in range(32) if mask >> expert & 1]
            hits += [expert in held for expert in ids]
            held = call_with(cache, weights, [ids])
    assert sum(hits) / len(hits) >= needed


@pytest.mark.parametrize(
    "scheme", [Scheme(), Scheme("int8", 32, zeros=True, orders=1), Scheme("fp8", -1)], ids=["int4", "ordered", "fp8"]
)
def test_the_same_bits(kernels_on, monkeypatch, scheme):
    monkeypatch.setattr("torch_marlin._cuda.fetch_experts._BLOCKS", 2)
    expert_map = torch.tensor([2, -1, 0, 1, *range(3, 24)], device=kernels_on)
    layer = Layer(kernels_on, 24, 128, 64, scheme, bias=torch.float32, expert_map=expert_map)
    away = cached(layer.module, 5)
    for tokens in (1, 0, 3, 30, 1):
        inputs = layer.inputs(tokens, top_k=3)
        want = layer.module(*inputs, residual=inputs[0])
        for _ in range(2):  # with misses, and then with hits
            poison(kernels_on)
            assert torch.equal(away(*inputs, residual=inputs[0]), want)
    assert (cache_of(away).holders >= 0).all() and not cache_of(away).lock.item()


@pytest.mark.parametrize("tokens", [1, 30])
def test_held_experts_are_not_read_from_the_host(kernels_on, monkeypatch, tokens):
    monkeypatch.setattr("torch_marlin._cuda.fetch_experts._BLOCKS", 2)
    layer = Layer(kernels_on, 24, 128, 64)
    away = cached(layer.module, 5)
    inputs = layer.inputs(tokens)
    want = away(*inputs)
    holders = cache_of(away).holders
    for weight in (away.gate_up, away.down):
        weight.packed.data[holders[holders >= 0]] = 0
    assert torch.equal(away(*inputs), want)

    cache_of(away).lock.fill_(1)  # another call's
    before = [each.clone() for each in cache_of(away)]
    assert not torch.equal(away(*inputs), want)
    assert all(map(torch.equal, cache_of(away), before))


@pytest.mark.parametrize("card", CARDS)
def test_the_launches(card):
    layer = Layer("cpu", 24)
    away = cached(layer.module, 5)
    with standing_in(card) as driver:
        for _ in range(2):  # the second is a repeat
            away(*layer.inputs(1))
            few = [each.spec.name for each in driver.take()]
            assert few == ["claim_slots", "fetch_experts", "few_tokens", "few_tokens", "release_slots"]
        away(*layer.inputs(4000))
        launches = driver.take()
    overlaps = CARDS[card].major >= 9
    middle = ["grouped_gemm", *["fetch_experts"] * overlaps, "grouped_gemm"]
    names = ["claim_slots", "fetch_experts", "sort_routes", *middle, "sum_routes", "release_slots"]
    assert [each.spec.name for each in launches] == names
    if overlaps:
        assert launches[4].params["early"] and not launches[5].params["overlap.awaited"]
        assert launches[3].grid[0] + launches[4].grid[0] <= CARDS[card].multi_processor_count


def test_a_call_that_fails_leaves_the_cache_empty_and_free(kernels_on, monkeypatch, request):
    if request.node.callspec.id == "cpu":
        pytest.skip("only the kernels fill a slot after they have claimed it")
    monkeypatch.setattr("torch_marlin._cuda.fetch_experts._BLOCKS", 2)
    layer = Layer(kernels_on, 24, 128, 64)
    away = cached(layer.module, 5)

    def run_out(*args, **kwargs):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(fused_moe, "sort_routes", run_out)
    driver.forget()  # or the call would repeat another test's launches
    with pytest.raises(torch.OutOfMemoryError):
        away(*layer.inputs(30))
    assert cache_of(away).holders.tolist() == [-1] * 5 and not cache_of(away).lock.item()


@pytest.mark.parametrize("way", ["state dict", "in place", "assigned"])
def test_new_weights_empty_it(device, way):
    layer, other = (Layer(device, 8) for _ in range(2))
    away = cached(layer.module, 8)
    inputs = layer.inputs(9)
    away(*inputs)
    for name in ("gate_up", "down"):
        ours, theirs = getattr(away, name), getattr(other.module, name)
        if way == "state dict":
            ours.load_state_dict(theirs.state_dict())
            assert (cache_of(away).holders < 0).all()  # at once, for a captured graph
        elif way == "in place":
            ours.packed.copy_(theirs.packed)
        else:
            ours.packed = theirs.packed
    assert torch.equal(away(*inputs), other.module(*inputs))


def test_every_way_to_call_it(device):
    layer = Layer(device, 8)
    away = cached(layer.module, 3)
    factors = [[torch.randn(8, 2, size, device=device).bfloat16() for size in (256, n)] for n in (512, 256)]

    def narrowed(module, x, *routes):
        with torch.autocast(device, torch.bfloat16):
            return module(x.float(), *routes)

    ways = (
        lambda module, *inputs: tm.ops.fused_moe(*inputs, module.gate_up, module.down),
        lambda module, *inputs: tm.nn.LowRankExperts(module, *factors)(*inputs),
        torch.inference_mode()(lambda module, *inputs: module(*inputs)),
        narrowed,
    )
    for way in ways:
        inputs = layer.inputs(3)
        counts = cache_of(away).counts.clone()
        assert torch.equal(way(away, *inputs), way(layer.module, *inputs))
        assert not torch.equal(cache_of(away).counts, counts)
    mixed = tm.ops.fused_moe(*inputs, away.gate_up, cached(layer.module, 3).down)
    assert torch.equal(mixed, layer.module(*inputs))
    assert torch.equal(torch.export.export(away, inputs).module()(*inputs), mixed)


def test_compiled(device):
    layer = Layer(device, 8)
    away = cached(layer.module, 3)
    compiled = torch.compile(away, fullgraph=True)
    for _ in range(3):
        inputs = layer.inputs(3)
        with torch.no_grad():
            assert torch.equal(compiled(*inputs), layer.module(*inputs))
    assert (cache_of(away).holders >= 0).all()
    weights = away._arguments()
    torch.library.opcheck(
        torch.ops.marlin._cached_moe, (*cache_of(away), *inputs, *weights), test_utils="test_faketensor"
    )


def test_training(device):
    layer = Layer(device, 8)
    inputs = *layer.inputs(9), *random_factors(layer, (4, 4))
    want = gradients(adapted(layer)[0], *inputs), gradients(layer.module, *inputs[:3])
    layer.module = cached(layer.module, 3)
    got = gradients(adapted(layer)[0], *inputs), gradients(layer.module, *inputs[:3])
    torch.testing.assert_close(got, want, rtol=0, atol=0)
    assert (cache_of(layer.module).holders >= 0).all()


def test_generation(device):
    model = packed("qwen3_moe", device)
    want = ours(model, PROMPTS, 6)
    for layer in model.model.layers:
        layer.mlp.experts = cached(layer.mlp.experts, 2)
    assert ours(model, PROMPTS, 6) == want
    assert (cache_of(layer.mlp.experts).holders >= 0).all()


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 40])
def test_two_streams_share_a_layer(tokens):
    layer = Layer("cuda", 24, hidden=2048)
    away = cached(layer.module, 4)
    inputs = [layer.inputs(tokens) for _ in range(400)]
    want = [layer.module(*each) for each in inputs]
    streams = [torch.cuda.Stream() for _ in range(2)]
    got = []
    torch.cuda.synchronize()
    for turn, each in enumerate(inputs):
        with torch.cuda.stream(streams[turn % 2]):
            got.append(away(*each))
    torch.cuda.synchronize()
    assert all(map(torch.equal, got, want))
