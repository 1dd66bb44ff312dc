"""`nn.DecoderLayers`: its prompts and steps, its state and its options."""

import copy

import pytest
import torch
from layer_stacks import LIKE_GPT_OSS, Stack
from reference import assert_right

import torch_marlin as tm


def module_of(stack, **options):
    sizes = (stack.top_k, 8, stack.page_tokens, stack.width)
    return tm.nn.DecoderLayers(stack.weights, *sizes, rotated=stack.rotated, **stack.options | options)


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("kind", [{}, LIKE_GPT_OSS], ids=["plain", "gpt-oss"])
def test_a_module_s_prompt_and_steps_agree(device, kind, fp8):
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    stack = Stack(device, experts=2, dtype=dtype, **kind)
    stack.options = stack.options | {"window": 30, "branch_scale": 0.5}
    prompted, stepped = module_of(stack, fp8=fp8), module_of(stack, fp8=fp8)
    x, angles = torch.randn(40, stack.hidden, device=device).to(dtype), torch.randn(40, 32, device=device)
    table, positions = torch.tensor([[5, 2]], dtype=torch.int32, device=device), torch.arange(40, device=device)
    tokens = (x, positions, angles.cos(), angles.sin())
    want = torch.cat(
        [stepped(own, table, *rest) for own, *rest in zip(*(each.split(1) for each in tokens), strict=True)]
    )
    got = prompted.prefill(x, table, torch.zeros_like(positions), *tokens[1:])
    assert_right(got, want.float(), limit=2e-2 if fp8 or device == "cuda" else 1e-4)  # roundings add up over the layers


def test_a_module_is_saved_without_its_pages():
    first, second = (module_of(Stack("cpu")) for _ in range(2))
    assert not any("pages" in key for key in first.state_dict())
    second.load_state_dict(first.state_dict())
    x, state = Stack("cpu").inputs([0])
    assert torch.equal(first(x, *state[1:5]), second(x, *state[1:5]))


@pytest.mark.parametrize("before", [("meta",), ("meta", torch.float16), (torch.float16,)], ids=str)
def test_caches_follow_the_weights_that_are_assigned(before):
    ones = torch.ones(32)
    for module in (
        module_of(Stack("cpu", **LIKE_GPT_OSS), fp8=True),
        tm.nn.PagedAttention(2, 16, 1, 1, 32, q_norm=ones),
        tm.nn.CachedAttention(1, 16, 1, 1, 32, k_norm=ones),
        tm.nn.LatentAttention(2, 16, 1, 16, 16, torch.ones(32, 32), ones),
        tm.nn.CausalConv(2, torch.ones(32, 4)),
        tm.nn.GatedRecurrence(2, 16, 16, ones, ones),
    ):
        model = torch.nn.Sequential(module)
        empty = copy.deepcopy(model).to(*before)
        empty.load_state_dict(model.state_dict(), assign=True)
        want, got = (
            {name: (t.shape, t.dtype, t.device) for name, t in each.named_buffers()} for each in (model, empty)
        )
        assert got == want


def test_a_module_shares_no_weight():
    stack = Stack("cpu")
    stack.weights = stack.weights[:1] * 2
    x, state = stack.inputs([0])
    loaded, untouched, other = module_of(stack), module_of(stack), module_of(Stack("cpu"))
    before = untouched(x, *state[1:5])
    loaded.load_state_dict(other.state_dict())
    assert torch.equal(loaded(x, *state[1:5]), other(x, *state[1:5]))
    assert torch.equal(untouched(x, *state[1:5]), before) and torch.equal(stack.at_once(x, state), before)
    assert "layers.*    2 x" in tm.summary(loaded)


@pytest.mark.parametrize(
    "option",
    [
        {"window": 0},
        {"eps": -1},
        {"eps": "1"},
        {"activation": "relu2"},
        {"branch_scale": torch.nan},
        {"branch_scale": None},
    ],
)
def test_a_module_checks_its_options_at_once(option):
    with pytest.raises(ValueError, match=f"{next(iter(option))}: must be"):
        module_of(Stack("cpu"), **option)


@pytest.mark.parametrize(
    "option",
    [
        {"window": 2.5},
        {"window": True},
        {"global_layers": [1.0]},
        {"global_layers": [False, True]},
        {"global_layers": 1},
    ],
)
def test_a_module_takes_only_integers_for_its_windows(option):
    with pytest.raises(TypeError, match=f"{next(iter(option))}.*: must be"):
        module_of(Stack("cpu", **LIKE_GPT_OSS), **option)


@pytest.mark.parametrize("kind", ["DecoderLayers", "PagedAttention", "CachedAttention", "LatentAttention"])
def test_attention_names_a_size_that_is_no_integer(kind):
    pool, heads = {"pages": 2, "page_tokens": 16}, {"heads": 1, "key_heads": 1, "width": 32}
    sizes, others = {
        "DecoderLayers": (pool | {"width": 64}, {"layers": Stack("cpu").weights, "top_k": 2}),
        "PagedAttention": (pool | heads, {}),
        "CachedAttention": (heads | {"requests": 1, "capacity": 16}, {}),
        "LatentAttention": (
            pool | {"heads": 1, "key_width": 16},
            {"expansion": torch.ones(32, 32), "norm_weight": torch.ones(32)},
        ),
    }[kind]
    sizes |= {"rotated": 16}
    for name, size in sizes.items():
        with pytest.raises(TypeError, match=f"{name}: must be an integer, got {size}.0"):
            getattr(tm.nn, kind)(**sizes | {name: float(size)}, **others)


def test_a_module_keeps_plain_integers_of_a_tensor():
    indices = torch.tensor([1, 50])
    module = module_of(Stack("cpu", **LIKE_GPT_OSS), global_layers=indices[:1], window=indices[1])
    indices.zero_()
    assert repr((module.global_layers, module.window)) == "((1,), 50)"


def test_a_module_s_prefill_compiles(device):
    stack = Stack(device, rotated=0)
    module = module_of(stack)
    positions = torch.arange(5, device=device)
    table = torch.tensor([[3]], dtype=torch.int32, device=device)
    inputs = (torch.randn(5, stack.hidden, device=device).bfloat16(), table, torch.zeros_like(positions), positions)
    got = torch.compile(module.prefill, fullgraph=True)(*inputs)
    pages = module.pages[:, 3, :, :, :5].clone()
    assert torch.equal(got, module.prefill(*inputs)) and torch.equal(pages, module.pages[:, 3, :, :, :5])
