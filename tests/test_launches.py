"""What is launched on each GPU, without one: tiles, parameters, order and repeats."""

import pytest
import torch
from generating import packed, with_lora
from models import drafter_config
from reference import MORE_SCHEMES, SCHEMES, Layer, Scheme
from samples import SAMPLES
from stand_in import CARDS, PRIMARY, standing_in
from test_gradients import adapted, gradients, random_factors

import torch_marlin as tm
from torch_marlin._cuda.gemm.reorder_columns import ReorderColumns
from torch_marlin._cuda.gemm.sum_routes import sum_routes
from torch_marlin._cuda.routing.routing import RoutingParams
from torch_marlin._cuda.routing.sort_routes import sort_routes
from torch_marlin._decoder.cache import PagedCache
from torch_marlin._decoder.decoder import Screen
from torch_marlin._decoder.passes import Chunks, Pass, Steps
from torch_marlin._engine.drafters import Anchors, Seen
from torch_marlin._engine.workspace import Buffers
from torch_marlin._generation.kernels import fused_kernels
from torch_marlin._hf.drafter.pairing import Pairing
from torch_marlin._hf.families import describe
from torch_marlin._hf.families.parts import Parts
from torch_marlin._hf.own_code.session import new_drafter_cache
from torch_marlin._runtime.chain import Chain
from torch_marlin._runtime.spec import Order
from torch_marlin._runtime.target import target_of
from torch_marlin._weights.layout import parse_layout

each_card = pytest.mark.parametrize("card", CARDS)


def blank_weight(*shape, gated=False):
    """Its memory is never touched, so it may be as large as a real model's."""
    layout = tm.quantize(torch.empty(shape[-2:], device="meta"), gated=gated).layout
    packed = torch.empty(torch.Size(shape[:-2]).numel(), parse_layout(layout).expert_bytes, dtype=torch.uint8)
    return tm.QuantizedWeight(packed, layout, torch.Size(shape))


def qwen_layer(**options):
    return tm.nn.Experts(blank_weight(128, 1536, 2048, gated=True), blank_weight(128, 2048, 768), **options)


def inputs(tokens, hidden=2048, top_k=8):
    return (
        torch.empty(tokens, hidden, dtype=torch.bfloat16),
        torch.empty(tokens, top_k).int(),
        torch.empty(tokens, top_k),
    )


def tile_of(launches):
    """The first product's kernel and the tokens that its tile holds."""
    spec = next(launch.spec for launch in launches if hasattr(launch.spec, "tile"))
    return f"{spec.name.partition('_')[0]} {spec.tile.max_tokens}" + " wgmma" * bool(
        getattr(spec.tile, "wgmma_steps", 0)
    )


PORTABLE = ["few 1", "few 4", "grouped 16", "grouped 48", "grouped 48", "grouped 48"]
HOPPER = ["few 1", "few 4", "grouped 16", "grouped 48 wgmma", "grouped 96 wgmma", "grouped 160 wgmma"]
FP8_TILES = {
    "4090": ["few 1", "grouped 16", "grouped 32"],
    "H100": ["few 1", "grouped 32 wgmma", "grouped 144 wgmma"],
    "B200": ["few 1", "grouped 16", "grouped 16"],
    "5090": ["few 1", "grouped 16", "grouped 32"],
}


def tiles_for(card, call, token_counts):
    with standing_in(card) as stand_in:
        return [(call(tokens), tile_of(stand_in.take()))[1] for tokens in token_counts]


@each_card
def test_expert_tiles(card):
    layer = qwen_layer()
    got = tiles_for(card, lambda tokens: layer(*inputs(tokens)), (1, 8, 9, 256, 1024, 4096))
    assert got == (HOPPER if card == "H100" else PORTABLE)


@pytest.mark.parametrize("card", FP8_TILES)
def test_fp8_tiles(card):
    layer = qwen_layer(activation_format="fp8")
    assert tiles_for(card, lambda tokens: layer(*inputs(tokens)), (1, 64, 4096)) == FP8_TILES[card]


@pytest.mark.parametrize("groups", [(32, 128), (128, 32)])
def test_short_groups_in_one_matrix_narrow_both_fp8_tiles(groups):
    gate_up = tm.quantize(torch.zeros(8, 256, 128), "int4", groups[0], gated=True)
    down = tm.quantize(torch.zeros(8, 128, 128), "int4", groups[1])
    with standing_in("H100") as stand_in:
        tm.nn.Experts(gate_up, down, activation_format="fp8")(*inputs(512, 128))
    products = [launch.spec for launch in stand_in.launches if launch.spec.name == "grouped_gemm"]
    assert [spec.tile.max_tokens for spec in products] == [96, 96]


def test_fp8_takes_the_narrowest_tile_that_needs_the_fewest_pieces():
    layer = qwen_layer(activation_format="fp8")
    tiles = tiles_for("H100", lambda tokens: layer(*inputs(tokens)), (256, 1024, 2048, 2560, 4096))
    assert tiles == [f"grouped {tokens} wgmma" for tokens in (32, 96, 144, 96, 144)]


@each_card
def test_backward_passes(card):
    layer = Layer("cpu", 8, 128, 128, Scheme(orders=2), bias=torch.float32)
    (x, ids, gains), factors = layer.inputs(300), random_factors(layer, (4, 20))
    weight, tables = layer.module.down, tm.ops.moe_align_block_size(ids, 16, 8)
    dense = blank_weight(128, 128)

    def step(x, gains, *factors):
        y = tm.ops.marlin_gemm(adapted(layer)[0](x, ids, gains, *factors), dense)
        return tm.ops.moe_wna16_marlin_gemm(
            y, weight, *tables, 16, top_k=2, bias=layer.module.down_bias, topk_weights=gains
        )

    with standing_in(card) as stand_in:
        gradients(step, x, gains, *factors)
    names = [launch.spec.name for launch in stand_in.launches]
    transposed = [each.spec.variant.transposed for each in stand_in.launches if each.spec.name == "grouped_gemm"]
    assert transposed == [False] * 3 + [True] * 4
    assert (names.count("factor_products"), names.count("transpose_factor")) == (6, 4)


def test_no_fp8_on_an_a100():
    with standing_in("A100"), pytest.raises(RuntimeError, match="FP8 needs compute capability 8.9"):
        qwen_layer(activation_format="fp8")(*inputs(1))


@each_card
def test_dense_tiles(card):
    layer = tm.nn.Linear(blank_weight(8192, 8192))
    got = tiles_for(card, lambda tokens: layer(inputs(tokens, 8192)[0]), (1, 16, 32, 4096))
    larger = ["grouped 128 wgmma", "grouped 160 wgmma"] if card == "H100" else ["few 32", "grouped 48"]
    assert got == ["few 4", "few 16", *larger]


@pytest.mark.parametrize(("rows", "columns"), [(8192, 8192), (1024, 16512), (4096, 14336), (264, 49024)])
def test_no_share_or_token_tile_of_a_split_is_empty(rows, columns):
    layer, k_tiles, splits = tm.nn.Linear(blank_weight(rows, columns)), -(-columns // 128) * 2, 0
    with standing_in("H100") as stand_in:
        for tokens in range(17, 600, 7):
            layer(inputs(tokens, columns)[0])
            first, *others = stand_in.take()
            if others:
                (shares, token_tiles, blocks), splits = first.grid, splits + 1
                share, tile = -(-k_tiles // (2 * shares)) * 2, -(-tokens // (8 * token_tiles)) * 8
                assert (shares - 1) * share < k_tiles and (token_tiles - 1) * tile < tokens and tile <= 128
                assert shares * token_tiles * blocks <= 132 and others[0].params["share_count"] == shares
    assert splits > 20


@each_card
def test_more_rows_than_a_grid_holds(card):
    layer = tm.nn.Linear(blank_weight(1 << 21, 128))
    assert all(tile.startswith("grouped") for tile in tiles_for(card, lambda n: layer(inputs(n, 128)[0]), (1, 4)))


@each_card
def test_every_op_and_format_stays_within_the_limits(card):
    layers = [Layer("cpu", 64, 128, 128, scheme, bias=torch.float32) for scheme in SCHEMES + MORE_SCHEMES]
    with standing_in(card) as stand_in:
        for layer in layers:
            for tokens, top_k in ((1, 1), (1, 16), (4, 8), (300, 2)):
                layer.module(*layer.inputs(tokens, top_k))
                assert len(stand_in.take()) >= 2
        for name, sample in SAMPLES.items():
            call, make = sample("cpu")
            try:
                call(*make(5))
            except RuntimeError as error:
                assert card == "A100" and "FP8 needs" in str(error)
            else:
                assert stand_in.take(), name


@each_card
def test_each_kernel_reads_what_the_one_before_wrote(card):
    layer, (x, ids, weights) = qwen_layer(activation="swiglu_oai", limit=5.0), inputs(100)
    with standing_in(card) as stand_in:
        y = layer(x, ids, weights)
    sort, up, down, total = (launch.params for launch in stand_in.take())
    assert (sort["routing.ids"], sort["routing.weights"], sort["routing.routes"]) == (
        ids.data_ptr(),
        weights.data_ptr(),
        800,
    )
    assert (up["x.data"], up["x.row_bytes"], up["weights.data"]) == (
        x.data_ptr(),
        4096,
        layer.gate_up.packed.data_ptr(),
    )
    assert (up["weights.rows"], up["weights.k_tiles"], up["output.width"], up["output.limit"]) == (1536, 32, 768, 5.0)
    assert up["tiles"] == down["tiles"] == sort["table.tiles"] and up["sources"] == sort["sources"]
    assert (up["next_item"], down["next_item"]) == (sort["table.item_counters"], sort["table.item_counters"] + 4)
    assert (up["tiles_are_settled"], down["tiles_are_settled"]) == (0, 1)
    assert (down["x.data"], up["gains"], down["gains"]) == (up["output.data"], 0, sort["gains"])
    assert (total["routes"], total["positions"], total["out"]) == (down["output.data"], sort["positions"], y.data_ptr())


@each_card
@pytest.mark.parametrize("fp8", [False, True])
def test_repeats_change_only_the_addresses(card, fp8, monkeypatch):
    fp8 &= CARDS[card].major >= 9
    layer, (first, second) = qwen_layer(activation_format="fp8" if fp8 else None), (inputs(1), inputs(1))
    with standing_in(card) as stand_in:
        kept = layer(*first)
        planned = stand_in.take()
        monkeypatch.setattr(Chain, "launch", None)
        stand_in.stream = 7
        y = layer(*second)
        repeated = stand_in.take()
    moved = {old.data_ptr(): new.data_ptr() for old, new in zip((*first, kept), (*second, y), strict=True)}
    for before, after in zip(planned, repeated, strict=True):
        assert (after.spec, after.grid, after.block, after.stream) == (before.spec, before.grid, before.block, 7)
        for path, value in before.params.items():
            is_scratch = value not in moved and path.endswith(("x.data", "raw.data", "output.data", "codes", "scales"))
            assert is_scratch or after.params[path] == moved.get(value, value), path
    assert repeated[-1].params["x.data"] == repeated[-2].params["output.data"]


def test_a_repeat_lets_pytorch_take_its_turns(monkeypatch):
    """cuBLAS multiplies so many tokens. Each product must get this call's tensors, and the next kernel its result."""
    layer = Layer("cpu", 8, 128, 128)
    calls = [(layer.inputs(40), torch.randn(3, 128, 128).bfloat16()) for _ in range(2)]
    products = []
    monkeypatch.setattr(torch, "mm", lambda x, weight, out: products.append([t.data_ptr() for t in (x, weight, out)]))
    with standing_in("H100") as stand_in:
        for (x, *routing), weights in calls:
            products.clear()
            y = tm.ops.shared_moe(x, *routing, layer.module.gate_up, layer.module.down, tuple(weights))
            last = {each.spec.name: each.params for each in stand_in.take()}
            gate, up, down = products
            assert [gate[:2], up[:2]] == [[x.data_ptr(), each.data_ptr()] for each in weights[:2]]
            assert {gate[2], up[2], down[0]} <= set(last["activate"].values()) and down[1] == weights[2].data_ptr()
            assert {down[2], y.data_ptr()} <= set(last["sum_routes"].values())
            monkeypatch.setattr(Chain, "launch", None)


def test_a_repeated_backward_pass_keeps_its_scratch_apart(monkeypatch):
    layer = Layer("cpu", 8, 128, 128)
    calls = [(*layer.inputs(300), *random_factors(layer, (4, 20), torch.bfloat16)) for _ in range(2)]
    with standing_in("H100") as stand_in:
        gradients(adapted(layer)[0], *calls[0])
        planned = stand_in.take()
        monkeypatch.setattr(Chain, "launch", None)
        gradients(adapted(layer)[0], *calls[1])
    for launches in (planned, stand_in.launches):
        up, _, down_back, up_back = (each.params for each in launches if each.spec.name == "grouped_gemm")
        last = {each.spec.name: each.params for each in launches}
        of_products, gain_parts = down_back["first.of_products"], down_back["gain_parts"]
        assert len({down_back["output.data"], of_products, gain_parts, up_back["output.data"]}) == 4
        assert up_back["x.data"] == of_products and down_back["first.products"] == up["kept"] != 0
        assert last["sum_gain_parts"]["parts"] == gain_parts
        assert last["sort_routes"]["positions"] - last["sort_routes"]["gains"] == 4 * 600
        assert last["sum_routes"]["positions"] == last["sort_routes"]["positions"]


def test_a_call_that_launches_nothing_can_come_again():
    x, weight = torch.empty(0, 256).bfloat16(), torch.empty(8, 256).bfloat16()
    with standing_in("H100") as stand_in:
        for _ in range(2):
            assert tm.ops.fused_router(x, weight, 2)[0].shape == (0, 2)
    assert not stand_in.launches


def test_a_call_that_copies_its_input_is_not_repeated():
    layer = Layer("cpu", scheme=Scheme())
    x, *routing = layer.inputs(1)
    with standing_in("H100") as stand_in:
        for _ in range(2):
            strided = torch.stack((x, x), -1)[..., 0]
            layer.module(strided, *routing)
            assert stand_in.take()[0].params["x.data"] != strided.data_ptr()


def test_an_early_read_of_unsettled_memory_is_refused(monkeypatch):
    x, ids, weights = inputs(4)
    routes = torch.empty(32, 2048, dtype=x.dtype)
    with standing_in("H100") as stand_in:
        with pytest.raises(RuntimeError, match="sum_routes would read before its wait .* after another op's kernel"):
            sum_routes(Chain(-1), x, routes, ids, None)
        tables = sort_routes(chain := Chain(-1), RoutingParams.of(ids, weights, None, 128), 16, x)
        with pytest.raises(RuntimeError, match="sum_routes would read before its wait .* after sort_routes"):
            sum_routes(chain, x, routes, tables.positions, None)
        assert [launch.spec.name for launch in stand_in.take()] == ["sort_routes"]

        # A kernel that releases the next before it waits settles nothing.
        monkeypatch.setattr(ReorderColumns, "order", lambda self, params: Order(releases_first=True))
        ordered = Layer("cpu", 8, scheme=Scheme(orders=1))
        with pytest.raises(RuntimeError, match="few_tokens would read before its wait .* after reorder_columns"):
            ordered.module(*ordered.inputs(1))


@pytest.mark.parametrize(("current", "used"), [((7, -1), 7), ((7, 3), PRIMARY), ((None, -1), PRIMARY)])
def test_the_callers_context_is_used_if_it_is_on_the_device(current, used):
    layer = qwen_layer()
    with standing_in("H100") as stand_in:
        stand_in.contexts = [current]
        for _ in range(2):
            layer(*inputs(1))
    assert {launch.context for launch in stand_in.launches} == {used} and stand_in.contexts == [current]


def test_a_partition_without_room_for_clusters_takes_other_kernels():
    x, router = torch.empty(1, 2048).bfloat16(), torch.empty(128, 2048).bfloat16()
    names = []
    with standing_in("H100") as stand_in:
        for context, stand_in.max_cluster in ((PRIMARY, 8), (7, 2)):
            stand_in.contexts = [(context, -1)]
            tm.ops.fused_router(x, router, 8)
            names.append([launch.spec.name for launch in stand_in.take()])
    assert names == [["fused_router"], ["topk_route"]]


def test_an_fp8_token_too_long_for_shared_memory_takes_the_grouped_product():
    layer = tm.nn.Experts(blank_weight(2, 256, 98304, gated=True), blank_weight(2, 98304, 128), activation_format="fp8")
    assert tiles_for("4090", lambda tokens: layer(*inputs(tokens, 98304, 1)), [1]) == ["grouped 16"]


def test_aligning_launches_at_most_a_block_for_each_sm():
    with standing_in("H100") as stand_in:
        tm.ops.moe_align_block_size(torch.empty(1_600_000, 8, dtype=torch.int32), 16, 128)
    (launch,) = stand_in.take()
    assert launch.grid[0] <= 132 and launch.grid[0] * launch.params["block_pieces"] * launch.block[0] >= 12_800_000


@pytest.mark.parametrize("card", ["A100", "H100"])
@pytest.mark.parametrize(("family", "linears"), [("qwen3_moe", True), ("gpt_oss", False), ("glm4_moe", True)])
@pytest.mark.parametrize("adapted", [False, True])
@torch.no_grad()
def test_generation_launches_only_what_it_has_listed(card, family, linears, adapted, monkeypatch):
    monkeypatch.setattr("torch_marlin._engine.screening.LEAST_VALUES", 0)
    model = packed(family, "cpu", linears=linears, head_dim=64)
    if adapted:
        with_lora(model)
    drafter = tm.Drafter(drafter_config("dspark")).bfloat16()._describe(Pairing(model, "it is not asked for"))
    decoder = describe(model, Parts(torch.bfloat16, new_tensor=Buffers().handing_out()))
    screen = Screen(model.lm_head.weight, tm.sketch(model.lm_head.weight), 1, 50)
    angles = 16 if family == "glm4_moe" else 32
    for rows, columns in ((1, 16), (40, 64)):
        own = new_drafter_cache(drafter, rows, 32 * columns, torch.bfloat16, model.device)
        tables = {state.window: own.tables[None] for state in decoder.states}
        cache = PagedCache(decoder.states, dict.fromkeys(tables, 1), torch.bfloat16, model.device)
        ids = torch.ones(5 * rows + 70, dtype=torch.int64)
        steps, chunks = Steps(ids[:rows], 5), Chunks(ids[:70], ids[:70])
        with standing_in(card) as stand_in:
            listed = fused_kernels(decoder, drafter, angles, torch.bfloat16, target_of(-1))
            for count, parts in ((5 * rows, (steps, None)), (len(ids), (steps, chunks))):
                tokens = Pass(cache, tables, torch.zeros(2, count, angles), *parts)
                _, tapped = decoder.run(decoder.embed(ids[:count]), tokens, taps=drafter.taps)
            for count in (1, 8):
                decoder.logits(decoder.embed(ids[:count]), screen)
            drafter.observe(own, Seen(steps, chunks, tapped), Anchors(ids[:rows], ids[:rows]))
            drafter.hidden(own, Anchors(ids[:rows], ids[:rows]))
        assert {launch.spec for launch in stand_in.take()} <= set(listed)
