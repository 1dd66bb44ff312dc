"""The dense product for small matrices, at each of its tiles."""

import pytest
import torch
from reference import MORE_SCHEMES, SCHEMES, Scheme, assert_right, poison, random_weight
from stand_in import CARDS, standing_in
from test_decoder_ops import EPS, check_linear, normalized, tokens_of
from test_launches import blank_weight

import torch_marlin as tm
from torch_marlin._cuda.tuning import rules
from torch_marlin._cuda.tuning.tables import TABLES, table_for
from torch_marlin._runtime import driver

TILES = range(max(len(table.small) for table in TABLES.values()))


@pytest.fixture
def take_tile(monkeypatch):
    def take(index):
        monkeypatch.setattr(rules, "pick_small", lambda *sizes: index % len(table_for(sizes[-1]).small))
        driver.forget()

    yield take
    driver.forget()


@pytest.mark.parametrize("index", TILES)
def test_every_tile_with_rows_tokens_and_columns_that_end_within_it(kernels_on, take_tile, index):
    take_tile(index)
    dtype = (torch.bfloat16, torch.float16)[index % 3 == 2]
    columns = 9248 if kernels_on == "cuda" else 1120
    check_linear(
        kernels_on, dtype, Scheme("int4", 32), 101 if kernels_on == "cuda" else 35, 168, columns, index % 2 == 0
    )


@pytest.mark.parametrize("index", TILES)
def test_three_matrices_with_fewer_k_tiles_than_teams(kernels_on, take_tile, index):
    take_tile(index)
    sizes = (136, 8, 72)
    weights, values = zip(*(random_weight((rows, 128), Scheme("int4", 32), kernels_on) for rows in sizes), strict=True)
    biases = [None, torch.randn(8, device=kernels_on), None]
    x = tokens_of(19, 128, torch.bfloat16, kernels_on)
    norm = torch.randn_like(x[0])
    poison(kernels_on)
    outs = tm.ops.fused_qkv(x, weights, biases, norm_weight=norm, eps=EPS)
    for got, matrix, bias in zip(outs, values, biases, strict=True):
        assert_right(got, normalized(x, norm) @ matrix.T + (0 if bias is None else bias))


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", SCHEMES + MORE_SCHEMES, ids=str)
def test_every_format_at_every_tile(take_tile, scheme):
    dtype = (torch.bfloat16, torch.float16)[(SCHEMES + MORE_SCHEMES).index(scheme) % 2]
    weight, values = random_weight((136, 2304), scheme, "cuda")
    x = tokens_of(99, 2304, dtype, "cuda")
    for index in TILES:
        take_tile(index)
        poison("cuda")
        assert_right(tm.ops.marlin_gemm(x, weight), x.float() @ values.T)


@pytest.mark.parametrize("card", CARDS)
def test_blocks_cannot_crowd(card):
    weights = [blank_weight(rows, 2048) for rows in (4096, 512, 512)]
    with standing_in(card) as stand_in:
        for tokens in (8, 16, 32):
            tm.ops.fused_qkv(torch.empty(tokens, 2048, dtype=torch.bfloat16), weights)
    launches = [launch for launch in stand_in.take() if launch.spec.name == "small_gemm"]
    assert launches
    for launch in launches:
        fitting = (CARDS[card].shared_memory_per_block_optin + 1024) // (launch.shared_bytes + 1024)
        assert (fitting - 1) * CARDS[card].multi_processor_count < launch.grid[0] * launch.grid[1]
