"""`decode_layers`: right against plain PyTorch, and in one launch the very bits of the ops in turn."""

import dataclasses

import pytest
import torch
from layer_stacks import LIKE_GPT_OSS, Stack
from reference import MORE_SCHEMES, SCHEMES, Scheme, assert_right, poison
from stand_in import standing_in
from torch.nn import functional

import torch_marlin as tm
from torch_marlin._runtime.chain import Chain
from torch_marlin.meta.layers import EXTRAS

QWEN = {"hidden": 2048, "heads": 32, "key_heads": 4, "width": 128, "rotated": 128, "inner": 768, "top_k": 8}
GPT_OSS = {"hidden": 2880, "heads": 64, "key_heads": 8, "inner": 2880, "top_k": 4, "norms_heads": False}


def plainly(stack, x, state):
    """One request, in float32."""

    def norm(values, weight):
        return values if weight is None else functional.rms_norm(values, weight.shape, weight, 1e-6)

    def turn(heads):
        low, high, rest = heads.tensor_split((stack.rotated // 2, stack.rotated), -1)
        return torch.cat((low * state.cos - high * state.sin, high * state.cos + low * state.sin, rest), -1)

    def product(layer, name, values, *expert):
        bias = getattr(layer, f"{name}_bias")
        return getattr(layer, name)[expert] @ values + (0 if bias is None else bias[expert])

    def activate(gate, up):
        if stack.options.get("activation") != "swiglu_oai":
            return functional.silu(gate) * up
        limit = stack.options["limit"]
        gate = gate.clamp(max=limit)
        return gate * (1.702 * gate).sigmoid() * (up.clamp(-limit, limit) + 1)

    gain = stack.options.get("branch_scale", 1.0)
    position = int(state.positions)
    x = x[0].float()
    for layer, (pages, table, _, window) in zip(stack.floats, stack.pools(state), strict=True):
        q, k, v = (product(layer, name, norm(x, layer.attention_norm)).view(-1, stack.width) for name in "qkv")
        oldest = max(0, position + 1 - window) if window else 0
        old = pages.float()[table[0].long()].permute(2, 1, 0, 3, 4).flatten(2, 3)[:, :, oldest:position]
        keys, values = (
            torch.cat((held, new[:, None]), 1) for held, new in zip(old, (turn(norm(k, layer.k_norm)), v), strict=True)
        )
        queries = turn(norm(q, layer.q_norm)).view(stack.key_heads, -1, stack.width)
        sinks = x.new_full((stack.heads,), -torch.inf) if layer.sinks is None else layer.sinks
        scores = torch.cat((queries @ keys.mT / stack.width**0.5, sinks.view(stack.key_heads, -1, 1)), -1)
        x = x + gain * product(layer, "out", (scores.softmax(-1)[..., :-1] @ values).flatten())
        normed = norm(x, layer.experts_norm)
        logits, experts = product(layer, "router", normed).topk(stack.top_k)
        for share, expert in zip(logits.softmax(0), experts, strict=True):
            inner = activate(*product(layer, "gate_up", normed, expert).chunk(2))
            x = x + gain * share * product(layer, "down", inner, expert)
    return x[None]


KINDS = pytest.mark.parametrize("kind", [{"options": {"branch_scale": 0.5}}, LIKE_GPT_OSS], ids=["plain", "gpt-oss"])


@KINDS
def test_against_plain_pytorch_on_the_cpu(kind):
    stack = Stack("cpu", rotated=32, dtype=torch.float32, **kind)
    x, state = stack.inputs([70])
    want = plainly(stack, x, state)
    assert_right(stack.at_once(x, state), want, limit=1e-4)  # float32 sums in another order


@KINDS
@pytest.mark.parametrize(("position", "columns"), [(70, None), (300, 20)])
def test_one_launch_against_plain_pytorch(one_launch, kind, position, columns):
    """Every expert is chosen, so that no rounding changes the choice."""
    stack = Stack(one_launch, experts=4, top_k=4, **kind)
    x, state = stack.inputs([position], columns)
    want = plainly(stack, x, state)
    assert_right(stack.at_once(x, state), want)


@pytest.mark.parametrize("positions", [[5, 40, -1], [9]])
def test_the_ops_in_turn_where_there_is_no_kernel(device, positions):
    stack = Stack(device, dtype=torch.float16, attention=Scheme("int4", 32, orders=1), options={"window": 8})
    stack.assert_same_bits(*stack.inputs(positions))


@pytest.mark.parametrize("columns", [16, 40], ids=["unsplit", "split"])
def test_the_same_bits_at_the_ends_of_tiles_stages_and_passes(one_launch, columns):
    stack = Stack(one_launch, layers=1)
    for position in (0, 1, 16, 128, 129, 256, 257, 32 * columns - 1):
        poison(one_launch)
        assert stack.assert_same_bits(*stack.inputs([position], columns)).isfinite().all()


CASES = {
    "eight queries a key": {"heads": 8, "key_heads": 1, "width": 128, "rotated": 128, "layers": 3},
    "one query a key": {"heads": 2, "width": 32, "rotated": 0, "norms_heads": False, "page_tokens": 16},
    "odd sizes": {"hidden": 352, "heads": 6, "width": 96, "rotated": 32, "inner": 80, "experts": 37, "top_k": 5},
    "long rows": {"hidden": 2304, "inner": 32, "layers": 1},
    "several rounds of long down rows": {"hidden": 1024, "inner": 2592, "experts": 4, "top_k": 4, "layers": 1},
    "options": {"options": {"eps": 0.1, "window": 50, "scale": 0.3, "activation": "gelu_tanh", "branch_scale": 0.2}},
    "gpt-oss": LIKE_GPT_OSS,
    "two windows that both split": {"layers": 3, "options": {"window": 600, "global_layers": [0, 2]}},
    "biases of quantized products": {
        "extras": EXTRAS,
        "heads": 6,
        "options": {"activation": "swiglu_step", "limit": 1},
    },
    "some biases": {"unquantized": ("out",), "extras": ("k_bias", "down_bias")},
    "unquantized odd sizes": {"attention": None, "hidden": 352, "heads": 6, "width": 96, "rotated": 32},
    "unquantized long rows": {"unquantized": ("q", "k", "v"), "hidden": 2336, "inner": 32, "layers": 1},
}


@pytest.mark.parametrize("case", CASES)
def test_the_same_bits_in_other_shapes(one_launch, case):
    stack = Stack(one_launch, **{"attention": Scheme("int4", 32), "scheme": Scheme("int4", 16)} | CASES[case])
    for position, reach in ((150, 512), (700, 1024)):
        assert stack.assert_same_bits(*stack.inputs([position], reach // stack.page_tokens)).isfinite().all()


@pytest.mark.parametrize("blocks", [1, 5])
def test_the_same_bits_from_fewer_blocks_than_were_planned(one_launch, blocks, monkeypatch):
    """As beside a busy stream."""
    launch = Chain.launch

    def launch_fewer(chain, spec, params, grid, *rest, **options):
        grid = (blocks, 1, 1) if spec.name == "decode_layers" else grid
        return launch(chain, spec, params, grid, *rest, **options)

    monkeypatch.setattr(Chain, "launch", launch_fewer)
    stack = Stack(one_launch, **LIKE_GPT_OSS)
    for position, columns in ((150, 16), (700, 32)):
        assert stack.assert_same_bits(*stack.inputs([position], columns)).isfinite().all()


# The largest tiles do not fit its rings, and it takes no activation order.
ONE_LAUNCH_SCHEMES = [
    scheme
    for scheme in SCHEMES + MORE_SCHEMES
    if not scheme.orders and (scheme.format, scheme.group_size) not in (("int8", 16), ("affine8", 16))
]


@pytest.mark.parametrize("index", range(len(ONE_LAUNCH_SCHEMES) // 2 + 1))
def test_the_same_bits_in_every_format(one_launch, index):
    stack = Stack(one_launch, inner=256, attention=ONE_LAUNCH_SCHEMES[index], scheme=ONE_LAUNCH_SCHEMES[~index])
    assert stack.assert_same_bits(*stack.inputs([40])).isfinite().all()


@pytest.mark.parametrize("columns", [2, 40], ids=["unsplit", "split"])
def test_padding_lost_pages_and_any_bits_in_x(one_launch, columns):
    """All bits set is what the blocks take for a value that has not arrived."""
    stack = Stack(one_launch)
    assert stack.assert_same_bits(*stack.inputs([-1], columns)).isfinite().all()
    assert stack.assert_same_bits(*stack.inputs([32 * columns], columns)).isnan().all()
    for column in (0, 1):
        x, state = stack.inputs([40], columns)
        state.table[0, column] = 99
        assert stack.assert_same_bits(x, state).isnan().all()
    x, state = stack.inputs([40], columns)
    state.pages.view(torch.int16).fill_(-1)
    assert stack.assert_same_bits(x.view(torch.int16).fill_(-1).view(x.dtype), state).isnan().all()


@pytest.mark.gpu
@pytest.mark.parametrize("one_launch", ["cuda"], indirect=True)
@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize(
    "kind",
    [QWEN | {"experts": 128}, QWEN | {"experts": 16, "attention": None}, GPT_OSS | LIKE_GPT_OSS],
    ids=["qwen", "unquantized attention", "gpt-oss"],
)
def test_the_same_bits_at_a_real_size(one_launch, kind, fp8):
    stack = Stack("cuda", **kind | {"fp8": fp8, "layers": 3})
    for position, columns in ((200, 16), (511, 16), (1000, 64), (8300, 1024), (150_000, 8192)):
        assert stack.assert_same_bits(*stack.inputs([position], columns)).isfinite().all()


@pytest.mark.gpu
@pytest.mark.parametrize("one_launch", ["cuda"], indirect=True)
@pytest.mark.parametrize("kind", [QWEN | {"experts": 16, "layers": 4}, GPT_OSS | LIKE_GPT_OSS], ids=["qwen", "gpt-oss"])
def test_beside_other_work_and_on_a_part_of_the_card(one_launch, kind):
    stack = Stack("cuda", **kind)
    inputs = [stack.inputs([200], 16), stack.inputs([3000], 256)]
    want = [stack.in_turn(*each) for each in inputs]
    large = torch.randn(8192, 8192, device="cuda").bfloat16()
    streams = [torch.cuda.Stream() for _ in range(3)]
    torch.cuda.synchronize()
    results = []
    for _ in range(100):
        with torch.cuda.stream(streams[2]):
            large[:2048] @ large
        for stream, each in zip(streams, inputs, strict=False):
            with torch.cuda.stream(stream):
                results.append(stack.at_once(*each))
    torch.cuda.synchronize()
    context = torch.cuda.green_contexts.GreenContext.create(num_sms=16, device_id=0)
    context.set_context()
    try:
        results += [stack.at_once(*each) for each in inputs]
        torch.cuda.current_stream().synchronize()
    finally:
        context.pop_context()
    assert all(torch.equal(result, want[index % 2]) for index, result in enumerate(results))


def launches_on(card, stack, positions=(9,)):
    inputs = stack.inputs(list(positions))
    with standing_in(card) as stand_in:
        stack.at_once(*inputs)
        return [launch.spec.name for launch in stand_in.take()]


def test_which_calls_are_one_launch():
    stack = Stack("cpu", layers=1)
    assert launches_on("H100", stack) == ["decode_layers"]
    assert "decode_layers" not in launches_on("H100", stack, (9, 9)) + launches_on("B200", stack)
    for change in ({"dtype": torch.float16}, {"heads": 18}, {"width": 48, "rotated": 48}, {"scheme": SCHEMES[7]}):
        assert "decode_layers" not in launches_on("H100", dataclasses.replace(stack, **change))


def test_the_op_compiles_with_dynamic_global_layers():
    stack = Stack("cpu", **LIKE_GPT_OSS)
    x, state = stack.inputs([70])
    pool = {"global_pages": state.global_pages, "global_table": state.global_table}

    def step(window, indices):
        return tm.ops.decode_layers(x, stack.weights, 2, *state[:5], window=window, global_layers=indices, **pool)

    assert torch.equal(torch.compile(step, fullgraph=True, dynamic=True, backend="aot_eager")(50, [2]), step(50, [2]))


def test_bad_layers_are_refused_before_any_page_changes(device):
    stack = Stack(device)
    x, state = stack.inputs([9])
    before = state.pages.clone()
    first, second = stack.weights
    other = Stack(device, scheme=Scheme("int8", 128)).weights[0]
    for layers, error, message in (
        ([], TypeError, "layers: must be a list of one or more LayerWeights"),
        ([first], ValueError, r"pages: shape must be \[1, "),
        ([first, other], ValueError, r"layers\[1\].gate_up: must be packed as the first layer's is, .*int4.*int8"),
        (
            [first, second._replace(q_norm=None)],
            TypeError,
            r"layers\[1\].q_norm: must be a tensor in all layers or in none",
        ),
        ([first, second._replace(router=second.router[:3])], ValueError, r"router\[1\]: shape must be \[6, 256\]"),
        ([first, second._replace(k_norm=second.k_norm.double())], ValueError, r"k_norm\[1\]: dtype must be"),
        ([first, second._replace(down=Stack(device, experts=5).weights[0].down)], ValueError, "must hold 6 matrices"),
        ([each._replace(v=each.q) for each in stack.weights], ValueError, r"v: matrices must be \[128, 256\]"),
    ):
        with pytest.raises(error, match=message):
            tm.ops.decode_layers(x, layers, stack.top_k, *state[:5])
    for options, message in (({"top_k": 7}, "top_k: "), ({"top_k": 2, "activation": "relu2"}, "activation: must be")):
        with pytest.raises(ValueError, match=message):
            tm.ops.decode_layers(
                x, stack.weights, pages=state.pages, page_table=state.table, positions=state.positions, **options
            )
    for wrong in (x[:, :128], x.half()):
        with pytest.raises(ValueError, match="x: (shape|dtype) must be"):
            stack.at_once(wrong, state)
    with pytest.raises(ValueError, match=r"cos: must have rows of 1..32 angles, got \[1, 64\]"):
        stack.at_once(x, state._replace(cos=state.cos.repeat(1, 2)))
    assert torch.equal(state.pages, before)


def test_bad_pools_and_extras_are_refused_before_any_page_changes(device):
    stack = Stack(device, fp8=True, **LIKE_GPT_OSS)
    x, state = stack.inputs([9])
    before = state.clone()
    options, weights = stack.options, stack.weights
    for change, message in (
        ({"global_layers": [1, 0]}, r"global_layers: must be some but not all of 0..2, rising, got \[1, 0\]"),
        ({"global_layers": [0, 1, 2]}, "global_layers: must be some but not all"),
        ({"global_layers": [-1]}, "global_layers: must be some but not all"),
        ({"window": None}, "global_layers: needs a window for the other layers"),
        ({"global_layers": [0, 1]}, r"pages: shape must be \[1, "),
    ):
        stack.options = options | change
        with pytest.raises(ValueError, match=message):
            stack.at_once(x, state)
    stack.options = options
    for change, message in (
        ({"global_table": None}, "global_table: is needed beside global_layers and page_table, got None"),
        ({"global_table": state.table[:, :0]}, "global_table: must have a page"),
        ({"global_scales": None}, "global_scales: is needed beside global_layers and page_scales"),
        ({"global_table": state.table.long()}, "global_table: dtype must be"),
        ({"global_pages": state.global_pages.bfloat16()}, "global_pages: dtype must be"),
        ({"global_pages": state.pages[1:], "global_scales": state.scales[1:]}, "must not overlap global_pages"),
    ):
        with pytest.raises(ValueError, match=message):
            stack.at_once(x, state._replace(**change))
    last = weights[-1]
    for change, error, message in (
        ({"sinks": None}, TypeError, r"layers\[2\].sinks: must be a tensor in all layers or in none, got None"),
        ({"down_bias": last.down_bias[0]}, ValueError, r"down_bias\[2\]: shape must be \[6, 256\]"),
        ({"k_bias": last.k_bias.float()}, ValueError, r"k_bias\[2\]: dtype must be"),
        ({"out": last.out[:128]}, ValueError, r"out\[2\]: shape must be \[256, 256\]"),
        ({"q": tm.quantize(last.q)}, TypeError, r"layers\[2\].q: must be a tensor"),
    ):
        stack.weights = (*weights[:-1], last._replace(**change))
        with pytest.raises(error, match=message):
            stack.at_once(x, state)
    for name in ("pages", "global_pages"):
        assert torch.equal(getattr(state, name).view(torch.uint8), getattr(before, name).view(torch.uint8))


def test_a_weight_that_needs_a_gradient_is_refused():
    stack = Stack("cpu")
    stack.weights[1].router.requires_grad_()
    with pytest.raises(RuntimeError, match="decode_layers's router has no gradient"):
        stack.at_once(*stack.inputs([9]))
