import copy

import pytest
import torch
from models import tiny_model
from reference import LIMITS, SCHEMES, Layer, Scheme, error, moe, poison, random_weight

import torch_marlin as tm
from torch_marlin._cuda import inner_backward
from torch_marlin._cuda.routing import count_pieces
from torch_marlin._cuda.tuning import rules
from torch_marlin._peft.experts import Factors, adapted_experts

# Both passes round to 16 bits, at twice as many places as the forward one alone.
GRADIENT_LIMITS = {dtype: 2 * limit for dtype, limit in LIMITS.items()}


def gradients(function, *inputs):
    inputs = [tensor.detach().requires_grad_(tensor.is_floating_point()) for tensor in inputs]
    output = function(*inputs)
    poison(output.device)
    direction = torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).bfloat16().to(output.device)
    return torch.autograd.grad((output * direction).sum(), [tensor for tensor in inputs if tensor.requires_grad])


def assert_same_gradients(ours, plain, *inputs):
    wide = [each.float() if each.is_floating_point() else each for each in inputs]
    got = gradients(ours, *inputs)
    for number, (found, want) in enumerate(zip(got, gradients(plain, *wide), strict=True)):
        assert error(found, want) < GRADIENT_LIMITS[inputs[0].dtype], number
    assert all(map(torch.equal, got, gradients(ours, *inputs)))


def dtype_for(device, turn=0):
    return torch.float32 if device == "cpu" else (torch.bfloat16, torch.float16)[turn % 2]


def awkward_layer(device, scheme, **options):
    """Off the tile grid where the groups allow it, with a skipped expert and one that gets no token."""
    width = 384 if scheme.group_size > 32 else 352
    expert_map = torch.tensor([2, -1, 0, 4, 3], device=device)
    return Layer(device, 5, width, width, scheme, torch.float32, expert_map=expert_map, **options)


def token_counts(device):
    return (9,) if device == "cpu" else (9, 60, 150, 700)  # one for each tile


@pytest.mark.parametrize(("turn", "scheme"), list(enumerate(SCHEMES)), ids=str)
def test_every_format(device, turn, scheme):
    layer, dtype = awkward_layer(device, scheme), dtype_for(device, turn)
    weight, matrix = random_weight((200, layer.module.hidden_size), scheme, device)
    for tokens in token_counts(device):
        x, ids, weights = layer.inputs(tokens, dtype=dtype)
        assert_same_gradients(layer.module, layer.want, x, ids, weights)
        assert_same_gradients(tm.nn.Linear(weight), lambda x: x @ matrix.T, x.repeat(20, 1, 1))


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_every_format_in_the_other_dtype(scheme):
    weight, matrix = random_weight((328, 256), scheme, "cuda")
    x = torch.randn(50, 256, device="cuda", dtype=dtype_for("cuda", SCHEMES.index(scheme) + 1))
    assert_same_gradients(tm.nn.Linear(weight), lambda x: x @ matrix.T, x)


@pytest.mark.parametrize("size", [1e-4, 50.0])
def test_small_and_large_weights(device, dtype, size):
    weight = tm.quantize(size * torch.randn(2, 256, 128, device=device)[0], "int4", 32)
    x = torch.randn(20, 128, device=device, dtype=dtype)
    assert_same_gradients(tm.nn.Linear(weight), lambda x: x @ weight.dequantize().T, x)


@pytest.mark.parametrize(
    "options",
    [{"activation": name} for name in ("silu", "gelu", "gelu_tanh", "relu2")]
    + [{"activation": name, "limit": 2.0} for name in ("swiglu_clamp", "swiglu_oai", "swiglu_step")]
    + [{"apply_router_weight_on_input": True}],
    ids=str,
)
def test_every_activation(device, options):
    layer = awkward_layer(device, Scheme(), **options)
    x, ids, weights = layer.inputs(30, dtype=dtype_for(device))
    ids[0], ids[1, 0] = 2, -1
    if "limit" in options:  # the slope jumps at the limit, so values lie well to either side of it
        layer.options["gate_up_bias"].copy_(4 * torch.randint(-1, 2, layer.module.gate_up_bias.shape))
        layer.module.gate_up_bias.copy_(layer.options["gate_up_bias"])
        x /= 4
    for module in (layer.module, torch.compile(layer.module, fullgraph=True, backend="aot_eager")):
        assert_same_gradients(module, layer.want, x, ids, weights)


def adapted(layer, rows_alternate=False):
    """Ours and a reference, as functions of the inputs and of PEFT's four tensors."""

    def ours(x, ids, weights, *factors):
        terms = [[Factors(*factors[at : at + 2], 0.5)] if factors[at].numel() else [] for at in (0, 2)]
        return adapted_experts(layer.module, x, ids, weights, *terms, rows_alternate)

    def plain(x, ids, weights, *factors):
        experts = len(layer.down)
        first, second = (
            0.5 * torch.einsum("nre,erk->enk", b.view(len(b), -1, experts), a.view(experts, -1, a.shape[1]))
            if a.numel()
            else 0
            for a, b in (factors[:2], factors[2:])
        )
        first = torch.cat((first[:, 0::2], first[:, 1::2]), 1) if rows_alternate else first
        return moe(x, ids, weights, layer.gate_up + first, layer.down + second, **layer.options)

    return ours, plain


def random_factors(layer, ranks, dtype=torch.float32):
    """A rank of 0 gives integers, which need no gradient."""
    factors = []
    for rank, (experts, rows, columns) in zip(ranks, (layer.gate_up.shape, layer.down.shape), strict=True):
        pair = (
            torch.randn(experts * rank, columns) / columns**0.5,
            torch.randn(rows, rank * experts) / (rank or 1) ** 0.5,
        )
        factors += [each.to(layer.device, dtype if rank else torch.int32) for each in pair]
    return factors


@pytest.mark.parametrize(
    ("scheme", "turn", "ranks", "options"),
    [
        (Scheme(), 0, (16, 16), {}),
        (Scheme(), 0, (0, 3), {}),
        (Scheme(), 0, (40, 0), {"rows_alternate": True}),
        (Scheme(), 0, (1, 17), {"activation": "relu2", "apply_router_weight_on_input": True}),
        (Scheme("int4", 128, zeros=True, orders=2), 0, (8, 8), {}),
        (Scheme("int8", 32, zeros=True, orders=1), 1, (8, 8), {}),
    ],
    ids=str,
)
def test_adapters(device, scheme, turn, ranks, options):
    layer = awkward_layer(device, scheme, **{key: options[key] for key in options.keys() - {"rows_alternate"}})
    ours, plain = adapted(layer, "rows_alternate" in options)
    dtype = dtype_for(device, turn)
    factors = random_factors(layer, ranks, dtype if scheme.orders else torch.float32)
    for tokens in token_counts(device):
        x, ids, weights = layer.inputs(tokens, dtype=dtype)
        want = plain(x, ids, weights, *(each.float() for each in factors))
        assert error(ours(x, ids, weights, *factors), want) < LIMITS[dtype]
        assert_same_gradients(ours, plain, x, ids, weights, *factors)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [(torch.bfloat16, {}), (torch.float16, {"activation": "relu2", "apply_router_weight_on_input": True})],
    ids=str,
)
def test_the_activations_step_at_the_edges_of_a_tile(kernels_on, dtype, options, monkeypatch):
    """The inner width ends within a warp's columns and leaves a slab empty, and the tokens end within a batch."""
    if kernels_on == "cpu":  # the emulator's widest tile then steps back too
        monkeypatch.setattr(inner_backward, "can_step_back", lambda tile, layout: tile.teams == 1)
    layer = Layer(kernels_on, 2, 64, 272, Scheme("int4", 16), torch.float32, **options)
    for tokens in (5, 53, 85, 333) if kernels_on == "cuda" else (5, 53):
        x, ids, weights = layer.inputs(tokens, dtype=dtype)
        ids[1, 0] = -1
        assert_same_gradients(layer.module.train(not options), layer.want, x, ids, weights)
    assert_same_gradients(*adapted(layer), x, ids, weights, *random_factors(layer, (0, 3)))


@pytest.mark.gpu
def test_a_batch_invariant_layer_has_such_gradients():
    layer = awkward_layer("cuda", Scheme(), batch_invariant=True)
    x, ids, weights = layer.inputs(700)

    def of_first(tokens):
        own_x, own_weights = (each[:tokens].clone().requires_grad_() for each in (x, weights))
        found = torch.autograd.grad(layer.module(own_x, ids[:tokens], own_weights), (own_x, own_weights), x[:tokens])
        return [each[:9] for each in found]

    assert all(map(torch.equal, of_first(9), of_first(700)))


def test_factors_are_read_again_in_each_call(device):
    """A write through `.data` leaves no trace on the tensor, so no converted copy may outlive its backward pass."""
    layer = awkward_layer(device, Scheme())
    ours, plain = adapted(layer)
    inputs, factors = layer.inputs(60, dtype=dtype_for(device)), random_factors(layer, (4, 4))
    for factor in factors:
        assert error(ours(*inputs, *factors), plain(*inputs, *factors)) < LIMITS[dtype_for(device)]
        factor.data.neg_()
    assert_same_gradients(ours, plain, *inputs, *factors)


@pytest.mark.parametrize("counts", [(1, 513, 0, 1600), (512, 1024, 1025, 511)], ids=str)
def test_adapters_on_popular_experts(device, counts):
    """On CUDA an expert's positions go in runs of 512."""
    layer = Layer(device, 4, 288, 288)
    x, _, weights = layer.inputs(sum(counts), dtype=dtype_for(device))
    ids = torch.arange(4).repeat_interleave(torch.tensor(counts))[torch.randperm(len(x)), None].to(device)
    assert_same_gradients(*adapted(layer), x, ids, weights[:, :1], *random_factors(layer, (18, 3)))


@pytest.mark.parametrize("options", [{}, {"apply_router_weight_on_input": True}], ids=str)
def test_kept_products_change_no_bit(device, options, monkeypatch):
    """In `eval` mode the backward pass computes them again."""
    monkeypatch.setattr(rules, "CHUNK_TOKENS", 700)
    layer = awkward_layer(device, Scheme(), **options)
    for tokens in (1, 33, *token_counts(device), 703):
        x, ids, weights = layer.inputs(tokens, dtype=dtype_for(device))
        with torch.no_grad():
            want = layer.module(x, ids, weights, residual=x)
        assert torch.equal(layer.module.train()(x.requires_grad_(), ids, weights, residual=x), want)
        kept, again = (gradients(layer.module.train(mode), x, ids, weights) for mode in (True, False))
        assert all(map(torch.equal, kept, again))


def test_only_training_mode_keeps_the_products():
    layer = Layer("cpu", 4, 128, 256)
    x, ids, weights = layer.inputs(50)

    def saved_bytes(module):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda each: sizes.append(each.nbytes), lambda _: None):
            module(x.requires_grad_(), ids, weights)
        return sum(sizes)

    assert saved_bytes(layer.module.train()) - saved_bytes(layer.module.eval()) == ids.numel() * 2 * 256 * 2
    program = torch.export.export(layer.module.train(), (x, ids, weights))
    assert [node.target for node in program.graph.nodes if node.op == "call_function"] == [
        torch.ops.marlin.fused_moe.default
    ]


def test_a_batch_in_pieces(device, monkeypatch):
    monkeypatch.setattr(rules, "CHUNK_TOKENS", 1500)
    layer = awkward_layer(device, Scheme())
    x, ids, weights = layer.inputs(3050, dtype=dtype_for(device))
    assert_same_gradients(*adapted(layer), x, ids, weights.to(x.dtype), *random_factors(layer, (4, 4)))


@pytest.mark.parametrize("trains", [False, True])
def test_routes_that_are_counted_piece_by_piece(kernels_on, trains, monkeypatch):
    """Most are skipped, which keeps the products small. The experts do not divide a block's threads."""
    monkeypatch.setattr(count_pieces, "_LEAST_PIECES", 2)
    layer = Layer(kernels_on, 3, 64, 64, Scheme("int4", 32))
    x, ids, weights = layer.inputs(1100)
    ids[torch.arange(1100) % 50 != 49] = -1
    layer.check(x, ids, weights)
    assert_same_gradients(layer.module.train(trains), layer.want, x, ids, weights)


def test_no_tokens(device):
    layer = awkward_layer(device, Scheme())
    found = gradients(adapted(layer)[0], *layer.inputs(0), *random_factors(layer, (4, 4)))
    assert len(found) == 6 and not any(each.any() for each in found)


@pytest.mark.gpu
def test_a_whole_step_is_compiled_and_captured():
    layer = awkward_layer("cuda", Scheme())
    weight, ours = layer.module.down.with_gating(False), adapted(layer)[0]
    linear = tm.nn.Linear(random_weight((352, 352), device="cuda")[0])

    def function(x, ids, gains, *factors):
        y = ours(layer.module(linear(x), ids, gains), ids, gains, *factors)
        tables = tm.ops.moe_align_block_size(ids, 16, 5)
        return tm.ops.moe_wna16_marlin_gemm(
            y, weight, *tables, 16, top_k=2, bias=layer.module.down_bias, topk_weights=gains
        )

    def step(function):
        y = function(*inputs)
        return torch.autograd.grad(y, [each for each in inputs if each.requires_grad], y.detach())

    inputs = [*layer.inputs(700), *random_factors(layer, (4, 4))]
    inputs = [each.requires_grad_(each.is_floating_point()) for each in inputs]
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        step(function)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        replayed = step(function)
    for held, new in zip(inputs, layer.inputs(700), strict=False):
        held.detach().copy_(new)
    graph.replay()
    want = step(function)
    assert all(map(torch.equal, replayed, want))
    assert all(map(torch.equal, step(torch.compile(function, fullgraph=True)), want))


@pytest.mark.parametrize("orders", [0, 2])
def test_grouped_product(device, orders):
    layer = Layer(device, scheme=Scheme(orders=orders), bias=torch.float32)
    x, ids, gains = layer.inputs(9, dtype=dtype_for(device))
    ids[1, 0] = -1
    weight, bias = layer.module.gate_up.with_gating(False), layer.module.gate_up_bias
    tables = tm.ops.moe_align_block_size(ids, 16, 4)

    def ours(x, gains):
        return tm.ops.moe_wna16_marlin_gemm(x, weight, *tables, 16, top_k=2, bias=bias, topk_weights=gains)

    def plain(x, gains):
        y = torch.einsum("tk,tsnk->tsn", x, weight.dequantize()[ids]) + bias[ids]
        return (y * (gains * (ids >= 0))[..., None]).flatten(0, 1)

    for function in (ours, torch.compile(ours, fullgraph=True, backend="aot_eager")):
        assert_same_gradients(function, plain, x, gains)


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
@pytest.mark.parametrize("renormalize", [False, True])
def test_router(device, scoring, renormalize):
    def plain(logits):
        best = (logits.sigmoid() if scoring == "sigmoid" else logits.softmax(-1)).topk(3).values
        return 2.5 * best / (best.sum(-1, keepdim=True) if renormalize else 1)

    logits, options = torch.randn(5, 8, device=device), {"scoring": scoring, "renormalize": renormalize, "scale": 2.5}
    torch.testing.assert_close(
        gradients(lambda x: tm.ops.topk_route(x, 3, **options)[1], logits), gradients(plain, logits)
    )


@pytest.mark.parametrize("compiled", [False, True])
def test_gradient_is_refused_not_lost(compiled):
    layer = Layer("cpu", bias=torch.float32)
    layer.module.down_bias.requires_grad_()
    module = torch.compile(layer.module, backend="aot_eager", fullgraph=True) if compiled else layer.module
    y = module(*layer.inputs(3))
    with pytest.raises(RuntimeError, match="fused_moe's down_bias has no gradient"):
        y.sum().backward()


class Lora(torch.nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base
        self.a = torch.nn.Parameter(torch.randn(base.in_features, 4) / 14)
        self.b = torch.nn.Parameter(torch.zeros(4, base.out_features))

    def forward(self, x):
        return self.base(x) + x @ self.a @ self.b


def test_lora_trains_and_matches_a_dense_model():
    dense, ids = tiny_model("qwen3_moe").requires_grad_(False), torch.randint(128, (2, 16))
    packed = tm.quantize_model(copy.deepcopy(dense), "int4", 32, linears=True, progress=False)
    for name, layer in packed.named_modules():
        if isinstance(layer, tm.nn.Linear):
            dense.get_submodule(name).weight.copy_(layer.weight.dequantize())
        if isinstance(layer, tm.nn.Experts):
            torch._foreach_copy_(list(dense.get_submodule(name).parameters()), layer.dequantize())
    adapters = []
    for model in (dense, packed):
        torch.manual_seed(1)
        attention = model.model.layers[0].self_attn
        adapters.append(Lora(attention.v_proj))
        attention.v_proj = adapters[-1]
        model(ids, labels=ids).loss.backward()
    assert error(adapters[1].b.grad, adapters[0].b.grad) < 1e-4

    optimizer, losses = torch.optim.Adam([adapters[1].a, adapters[1].b], 0.02), []
    for _ in range(25):
        optimizer.zero_grad()
        losses.append(packed(ids, labels=ids).loss)
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] - 0.5
