"""Heads above 128 columns and latent attention, against attention over a whole text in float32."""

import pytest
import torch
from reference import LIMITS, assert_right, poison
from torch.nn.functional import rms_norm

import torch_marlin as tm

LENGTH, PAGES = 200, 40


def rotated(heads, angles, interleaved=False):
    """heads: [requests, tokens, heads, width]; angles: [tokens, angles]."""
    count = angles.shape[1]
    low = 2 * torch.arange(count) if interleaved else torch.arange(count)
    high = low + (1 if interleaved else count)
    turned = torch.complex(heads[..., low], heads[..., high]) * torch.polar(torch.ones(1), angles)[:, None]
    heads = heads.clone()
    heads[..., low], heads[..., high] = turned.real, turned.imag
    return heads


def attention(q, k, v, scale, window=LENGTH, sinks=None, bias=None):
    k, v = (each.repeat_interleave(q.shape[2] // each.shape[2], 2) for each in (k, v))
    behind = torch.arange(LENGTH)[:, None] - torch.arange(LENGTH)
    scores = torch.einsum("bqhw,bkhw->bhqk", q, k).mul(scale).masked_fill((behind < 0) | (behind >= window), -torch.inf)
    for distance in range(0 if bias is None else bias.shape[3]):
        scores.diagonal(-distance, 2, 3).add_(bias[:, distance:, :, distance].mT)
    extra = torch.full((q.shape[2],), -torch.inf) if sinks is None else sinks
    weights = torch.cat((scores, extra.view(-1, 1, 1).expand(3, -1, LENGTH, 1)), 3).softmax(3)[..., :-1]
    return torch.einsum("bhqk,bkhw->bqhw", weights, v).flatten(2)


def check(prefill, inputs, angles, want):
    """Passes of many tokens and of few, through tables that are short or so long that the keys are split."""
    device = inputs[0].device
    table = torch.randperm(PAGES)[:39].int().view(3, 13)
    long_table = torch.cat((table, torch.full((3, 60), -1, dtype=torch.int32)), 1)

    def run(runs, table):
        places = [(request, position) for request, start, end in runs for position in range(start, end)]
        requests, positions = torch.tensor(places).T
        own = [table, requests, positions, *((angles[positions].cos(), angles[positions].sin()) * bool(angles.numel()))]
        poison(device.type)
        got = prefill(*(each[requests, positions] for each in inputs), *(each.to(device) for each in own))
        return got, want[requests, positions].to(device), positions.to(device) >= 0

    for runs, own_table in (
        ([(0, 0, 190), (1, -2, 0), (1, 0, 3), (2, 0, 150)], table),
        ([(2, 150, 151), (1, -1, 0), (1, 3, 4), (0, 190, 191)], long_table),
        ([(1, 4, 23), (0, 191, 200)], table),
        ([(0, 196, 200), (1, 19, 23), (2, 147, 151)], long_table),
    ):
        got, right, is_real = run(runs, own_table)
        assert_right(got[is_real], right[is_real], 3 * LIMITS[got.dtype])  # queries and keys are rounded on the way
        assert not got[~is_real].any()
    for own_table in (table, long_table):
        own_table[0, 11] = -1
        got, right, _ = run([(0, 199, 200), (1, 22, 23)], own_table)
        assert got[0].isnan().all()
        assert_right(got[1:], right[1:], 3 * LIMITS[got.dtype])


@pytest.mark.parametrize(
    ("heads", "key_heads", "width", "angle_count", "dtype", "window"),
    [(6, 2, 256, 32, torch.bfloat16, None), (8, 1, 512, 256, torch.bfloat16, None), (2, 1, 144, 0, torch.float16, 40)],
    ids=["qwen3.5", "gemma-4", "odd"],
)
def test_wide_heads(kernels_on, heads, key_heads, width, angle_count, dtype, window):
    q, k, v = (torch.randn(3, LENGTH, count, width).to(dtype) for count in (heads, key_heads, key_heads))
    norms = (torch.rand(2, width) + 0.5).to(dtype)
    angles = 3 * torch.randn(LENGTH, angle_count)
    sinks = torch.randn(heads) + 2 if window else None
    options = {"q_norm": norms[0], "k_norm": norms[1], "window": window, "sinks": sinks, "dtype": dtype}
    layer = tm.nn.PagedAttention(PAGES, 16, heads, key_heads, width, rotated=2 * angle_count, **options).to(kernels_on)
    layer.pages.fill_(torch.nan)
    normed = (rms_norm(each.float(), (width,), norm.float(), 1e-6) for each, norm in zip((q, k), norms, strict=True))
    want = attention(*(rotated(each, angles) for each in normed), v.float(), width**-0.5, window or LENGTH, sinks)
    inputs = [each.flatten(2).to(kernels_on) for each in (q, k, v)]
    check(layer.prefill, inputs, angles, want)

    table = torch.arange(3, dtype=torch.int32, device=kernels_on)[:, None]
    tables = [each[:4].expand(3, -1, -1).to(kernels_on) for each in (angles.cos(), angles.sin()) if angle_count]
    got = layer(*(each[:, :4] for each in inputs), table, torch.tensor([0, -1, 0], device=kernels_on), *tables)
    assert_right(got[::2], want[::2, :4].to(kernels_on), 3 * LIMITS[dtype])
    assert not got[1].any()


@pytest.mark.parametrize(
    ("heads", "rank", "turning", "interleaved", "dtype"),
    [(5, 512, 64, True, torch.bfloat16), (35, 48, 16, False, torch.float16), (2, 32, 16, None, torch.bfloat16)],
    ids=["glm", "many heads", "no rotation"],
)
def test_latents(kernels_on, heads, rank, turning, interleaved, dtype):
    q, kv = torch.randn(3, LENGTH, heads, 24 + turning).to(dtype), torch.randn(3, LENGTH, rank + turning).to(dtype)
    expansion, norm = (torch.randn(heads * (24 + 40), rank) / rank**0.5).to(dtype), (torch.rand(rank) + 0.5).to(dtype)
    angles = 3 * torch.randn(LENGTH, 0 if interleaved is None else turning // 2)
    layer = tm.nn.LatentAttention(PAGES, 16, heads, 24, turning, expansion, norm, interleaved=bool(interleaved))
    layer.to(kernels_on).pages.fill_(torch.nan)
    expanded = rms_norm(kv[..., :rank].float(), (rank,), norm.float(), 1e-6) @ expansion.float().T
    k, v = expanded.unflatten(2, (heads, -1)).split((24, 40), 3)
    shared = rotated(kv[:, :, None, rank:].float(), angles, interleaved).expand(-1, -1, heads, -1)
    queries = torch.cat((q[..., :24].float(), rotated(q[..., 24:].float(), angles, interleaved)), 3)
    want = attention(queries, torch.cat((k, shared), 3), v, (24 + turning) ** -0.5)
    check(layer, [q.flatten(2).to(kernels_on), kv.to(kernels_on)], angles, want)


@pytest.mark.parametrize(("width", "distances", "window"), [(128, 37, None), (32, 64, 40)])
def test_a_bias_by_distance(kernels_on, width, distances, window):
    q, k, v, bias = (
        torch.randn(3, LENGTH, *shape).bfloat16() for shape in ((4, width), *2 * [(2, width)], (4, distances))
    )
    layer = tm.nn.PagedAttention(PAGES, 16, 4, 2, width, window=window, dtype=torch.bfloat16).to(kernels_on)
    layer.pages.fill_(torch.nan)
    want = attention(q.float(), k.float(), v.float(), width**-0.5, window or LENGTH, bias=bias.float())

    def prefill(q, k, v, bias, *places):
        return layer.prefill(q, k, v, *places, distance_bias=bias)

    inputs = [each.to(kernels_on) for each in (q.flatten(2), k.flatten(2), v.flatten(2), bias)]
    check(prefill, inputs, torch.zeros(LENGTH, 0), want)
