"""How a dense product's tokens are cut into tiles."""

from itertools import product

import pytest
import torch
from reference import LIMITS, Scheme, assert_right, poison, random_weight

import torch_marlin as tm
from torch_marlin._cuda.tuning import dense, rules
from torch_marlin._cuda.tuning.tables import table_for
from torch_marlin._runtime import repeats
from torch_marlin._runtime.target import Target
from torch_marlin._weights.formats import ceil_div

H100 = Target("sm_90a", 132, 232448)
A100 = Target("sm_80", 108, 166912)


def cut(tokens, rows, target):
    tiles = table_for(target).grouped
    tile = tiles[dense.pick_dense_tile(tiles, tokens, rows, target)]
    return tile, dense.token_tiles(tile, tokens, tile.row_blocks(rows), target)


@pytest.mark.parametrize(
    ("tokens", "rows", "max_tokens", "count"),
    [(4096, 8192, 160, 28), (2048, 4096, 160, 16), (1536, 4096, 96, 16), (2048, 512, 48, 43), (128, 151936, 160, 1)],
)
def test_tiles_fill_the_last_round(tokens, rows, max_tokens, count):
    tile, found = cut(tokens, rows, H100)
    assert (tile.max_tokens, found) == (max_tokens, count)


@pytest.mark.parametrize("target", [H100, A100], ids=lambda target: target.arch)
def test_no_tile_is_empty_or_too_wide_and_no_round_is_added(target):
    tiles = table_for(target).grouped
    for tokens, rows in product([*range(1, 700, 7), *range(700, 40000, 397)], range(8, 40000, 1016)):
        tile, count = cut(tokens, rows, target)
        assert ceil_div(tokens, tile.max_tokens) <= count <= ceil_div(tokens, tile.token_step)
        widest = tiles[rules.pick_dense_grouped(tiles, tokens, rows, target)]
        fewest_items = ceil_div(tokens, widest.max_tokens) * widest.row_blocks(rows)
        assert ceil_div(count * tile.row_blocks(rows), target.sm_count) == ceil_div(fewest_items, target.sm_count)


def test_any_number_of_tiles_gives_the_same_bits(kernels_on, monkeypatch):
    """The last tile ends within a step, the last band has one tile or three, and tiles differ in width."""
    weight, values = random_weight((264, 64), Scheme("int4", 32), kernels_on)
    x = torch.randn(170, 64, device=kernels_on).bfloat16().requires_grad_()
    direction = torch.randn(170, 264, device=kernels_on).bfloat16()
    monkeypatch.setattr(rules, "pick_dense_grouped", lambda tiles, *_: len(tiles) - 1)
    results = []
    for count in (4, 9, 11):
        monkeypatch.setattr(dense, "token_tiles", lambda *_, count=count: count)
        repeats._kept.repeats.clear()
        poison(kernels_on)
        y = tm.ops.marlin_gemm(x, weight, batch_invariant=True)
        results.append((y.detach(), *torch.autograd.grad(y, x, direction)))
    repeats._kept.repeats.clear()
    assert_right(results[0][0], x.detach().float() @ values.T)
    assert_right(results[0][1], direction.float() @ values, 2 * LIMITS[x.dtype])
    assert all(all(map(torch.equal, results[0], other)) for other in results[1:])


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "rows"), [(4091, 8192), (1530, 4096), (2000, 2056)])
def test_several_rounds(tokens, rows):
    weight, values = random_weight((rows, 256), Scheme(), "cuda")
    x = torch.randn(tokens, 256, device="cuda").bfloat16()
    poison("cuda")
    assert_right(tm.ops.marlin_gemm(x, weight), x.float() @ values.T)
